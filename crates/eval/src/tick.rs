//! What a `tick` answers. It waits for nothing but its turn.

use std::time::Instant;

use crate::outcome::Outcome;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tick {
    /// It has done a piece of work, and there may be more.
    Again,
    /// There is nothing to do before this time, unless the directory changes. An earlier tick does no harm.
    At(Instant),
    Done(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Outcome(Outcome),
    /// The folder is no run, but has runs below it.
    RunsBelow,
    /// This and the next are for a run of a sweep. It has an evaluator already.
    Elsewhere,
    /// Nothing in the folder can be scored, and no trainer is at work there.
    NothingToScore,
}

/// Ends a tick that would have to wait for a claim. A later tick takes the work up again.
#[derive(Debug, thiserror::Error)]
#[error("another evaluator is writing the outputs")]
pub struct WouldBlock {
    pub retry_at: Instant,
}

/// Ends the work on a run, after which the directory is searched again.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum StartOver {
    #[error("the run or its scores are gone")]
    RunIsGone,
    #[error("a newer run has begun")]
    NewerRun,
    #[error("another evaluator has matched the run's preprocessing")]
    Matched,
}

//! How far a run has come.

use std::fmt;

use dawnwatch_core::run::score::{Score, Status};
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TrainerStatus {
    Running,
    Finished,
    /// Ended before its last step; it may resume.
    Dead,
    /// Another trainer, which has left no `DONE` and no other sign of its end.
    #[default]
    Unknown,
}

/// The trainer, and how many checkpoints are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct RunState {
    #[serde(skip)]
    pub trainer: TrainerStatus,
    pub scored: usize,
    pub pending: usize,
    pub unconfirmed: usize,
    pub corrupt: usize,
    pub vanished: usize,
    pub skipped: usize,
    pub abandoned: usize,
    /// Scored on some of the images only, and so left out.
    pub partial: usize,
}

impl RunState {
    pub(super) fn count(&mut self, score: &Score) {
        match score.status {
            Status::Scored if score.tally.partial => self.partial += 1,
            Status::Scored => self.scored += 1,
            Status::Unconfirmed => self.unconfirmed += 1,
            Status::Corrupt => self.corrupt += 1,
            Status::Vanished => self.vanished += 1,
            Status::Skipped => self.skipped += 1,
            Status::Abandoned => self.abandoned += 1,
        }
    }
}

impl fmt::Display for RunState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { trainer, scored, pending, unconfirmed, corrupt, vanished, skipped, abandoned, partial } = self;
        match trainer {
            TrainerStatus::Running => write!(f, "running; {scored} scored, {pending} pending")?,
            TrainerStatus::Finished => write!(f, "finished; {scored} scored, {pending} pending")?,
            TrainerStatus::Dead => {
                write!(f, "dead (not running, and not finished); {scored} scored, {pending} pending")?
            }
            TrainerStatus::Unknown => write!(f, "another trainer's, without DONE; {scored} scored")?,
        }
        write!(f, ", {corrupt} corrupt")?;
        for (&count, words) in [
            (unconfirmed, "unconfirmed and left out"),
            (vanished, "vanished"),
            (skipped, "skipped"),
            (abandoned, "abandoned after a rollback"),
            (partial, "scored in part and left out"),
        ] {
            if count > 0 {
                write!(f, ", {count} {words}")?;
            }
        }
        Ok(())
    }
}

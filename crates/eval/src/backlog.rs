//! Deciding what the evaluator does next. It does no I/O and reads no clock, so tests can simulate a whole run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;

/// How long a missing checkpoint gets to reappear, as one that is being replaced does.
const LONGEST_ABSENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// How long a damaged checkpoint must stay unchanged to count as corrupt.
    pub settle_time: Duration,
    /// Whether only the newest of the waiting checkpoints is scored.
    pub latest_only: bool,
    /// The least time from the start of one evaluation to the start of the next.
    pub throttle: Duration,
}

/// What the stored score says of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepOutcome {
    pub status: Status,
    /// The version of the checkpoint's file that it is valid for. With `None`, the file has to be read again.
    pub version: Option<u64>,
}

impl StepOutcome {
    pub fn of(score: &Score) -> Self {
        Self { status: score.status, version: score.file_version }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Score(Step),
    /// Record that the step gets no row, for this reason.
    GiveUp(Step, Status),
    /// There is work, but none can be done before this time.
    WaitUntil(Instant),
    /// Every known checkpoint has an outcome.
    Idle,
}

/// Why a step that needs an outcome cannot be scored now.
#[derive(Clone, Copy, Debug)]
struct Delay {
    cause: Cause,
    until: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    /// This version could not be read. It is corrupt if it is still there when the delay ends.
    Damaged { version: u64 },
    /// It is not in the listing. It has vanished if that is still so when the delay ends.
    Missing,
    /// It could not be read, but that may pass without a change in the file.
    Retry,
    /// Its download stalled. The next try may take as long, so it comes after all other work.
    Stalled,
    /// Another evaluator is working on it.
    Claimed,
}

#[derive(Default)]
pub struct Backlog {
    policy: Policy,
    /// The version of each checkpoint in the last listing.
    files: BTreeMap<Step, u64>,
    /// When the last listing began. Only a listing can confirm that a file is still damaged or missing.
    listed_at: Option<Instant>,
    outcomes: BTreeMap<Step, StepOutcome>,
    /// Steps that are known to have been saved, and have no outcome yet.
    undecided: BTreeSet<Step>,
    ready: BTreeSet<Step>,
    delayed: BTreeMap<Step, Delay>,
    last_scoring_began: Option<Instant>,
}

impl Backlog {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// Notes that a checkpoint was saved. Call it before the listing that should show it.
    pub fn note_saved(&mut self, step: Step) {
        if !self.outcomes.contains_key(&step) {
            self.undecided.insert(step);
        }
    }

    /// Takes in a complete listing: each checkpoint's step and version.
    pub fn observe(&mut self, files: BTreeMap<Step, u64>, listed_at: Instant) {
        let earlier_delays = std::mem::take(&mut self.delayed);
        self.ready.clear();
        for (&step, &version) in &files {
            self.note_saved(step);
            if self.is_up_to_date(step, version) {
                continue;
            }
            if let Some(&delay) = earlier_delays.get(&step).filter(|delay| delay.still_applies(version, listed_at)) {
                self.delayed.insert(step, delay);
            } else {
                self.ready.insert(step);
            }
        }
        for &step in self.undecided.iter().filter(|step| !files.contains_key(step)) {
            let until = match earlier_delays.get(&step) {
                Some(&Delay { cause: Cause::Missing, until }) => until,
                _ => listed_at + self.policy.settle_time.min(LONGEST_ABSENCE),
            };
            self.delayed.insert(step, Delay { cause: Cause::Missing, until });
        }
        let stalled =
            self.delayed.iter().filter(|(_, delay)| delay.cause == Cause::Stalled && delay.until <= listed_at);
        if self.ready.is_empty()
            && let Some((&step, _)) = stalled.min_by_key(|(_, delay)| delay.until)
        {
            self.delayed.remove(&step);
            self.ready.insert(step);
        }
        self.files = files;
        self.listed_at = Some(listed_at);
    }

    fn is_up_to_date(&self, step: Step, version: u64) -> bool {
        let Some(outcome) = self.outcome(step) else { return false };
        outcome.version == Some(version) && (outcome.status != Status::Skipped || self.policy.latest_only)
    }

    /// The throttle does not apply to an evaluator that is about to exit.
    pub fn next(&self, now: Instant, exits_when_idle: bool) -> Action {
        if let Some((step, status)) = self.first_to_give_up() {
            return Action::GiveUp(step, status);
        }
        let mut throttled_until = None;
        if let (Some(&oldest), Some(&newest)) = (self.ready.first(), self.ready.last()) {
            if !self.policy.latest_only || self.is_scored(oldest) {
                return Action::Score(oldest);
            }
            // Only a later score justifies a skip, so the last sound checkpoint always gets a row. Its file must
            // still be there, or this one may be from after a rollback.
            if self.files.range(oldest.next()..).rev().any(|(&later, _)| self.is_scored(later)) {
                return Action::GiveUp(oldest, Status::Skipped);
            }
            throttled_until = self.last_scoring_began.map(|began| began + self.policy.throttle);
            if exits_when_idle || throttled_until.is_none_or(|until| until <= now) {
                return Action::Score(newest);
            }
        }
        let wake_at = self.delayed.values().map(|delay| delay.until).chain(throttled_until).min();
        wake_at.map_or(Action::Idle, Action::WaitUntil)
    }

    /// The first step that a listing has shown to be damaged or missing after its delay.
    fn first_to_give_up(&self) -> Option<(Step, Status)> {
        let listed_at = self.listed_at?;
        let mut expired = self.delayed.iter().filter(|(_, delay)| delay.until <= listed_at);
        expired.find_map(|(&step, delay)| match delay.cause {
            Cause::Damaged { .. } => Some((step, Status::Corrupt)),
            Cause::Missing => Some((step, Status::Vanished)),
            Cause::Retry | Cause::Stalled | Cause::Claimed => None,
        })
    }

    pub fn set_outcome(&mut self, step: Step, outcome: StepOutcome) {
        self.undecided.remove(&step);
        self.ready.remove(&step);
        self.delayed.remove(&step);
        self.outcomes.insert(step, outcome);
    }

    /// The outcome to keep when another evaluator has scored a step whose file has this version.
    ///
    /// Two hosts may see one file under different versions. If each took the other's version, they would go on
    /// rewriting the score for ever.
    pub fn merged_outcome(&self, step: Step, theirs: StepOutcome, version: Option<u64>) -> StepOutcome {
        let is_own_current = version.is_some() && self.is_scored(step) && self.outcomes[&step].version == version;
        if is_own_current && theirs.status.is_counted() { StepOutcome { version, ..theirs } } else { theirs }
    }

    /// `began` is when the work on a new score began.
    pub fn throttle_from(&mut self, began: Instant) {
        self.last_scoring_began = Some(began);
    }

    /// The listed version cannot be read as a checkpoint, and was last written `age` ago.
    pub fn mark_damaged(&mut self, step: Step, age: Duration, now: Instant) {
        self.ready.remove(&step);
        if let Some(&version) = self.files.get(&step) {
            let until = now + self.policy.settle_time.saturating_sub(age);
            self.delayed.insert(step, Delay { cause: Cause::Damaged { version }, until });
        }
    }

    pub fn retry_at(&mut self, step: Step, until: Instant) {
        self.ready.remove(&step);
        self.delayed.insert(step, Delay { cause: Cause::Retry, until });
    }

    pub fn mark_stalled(&mut self, step: Step, until: Instant) {
        self.ready.remove(&step);
        self.delayed.insert(step, Delay { cause: Cause::Stalled, until });
    }

    /// Another evaluator has the step, so this one leaves it alone for a while.
    pub fn mark_claimed(&mut self, step: Step, until: Instant) {
        self.ready.remove(&step);
        let cause = match self.delayed.get(&step).map(|delay| delay.cause) {
            // The file is still damaged or missing when the step is free again.
            Some(known @ (Cause::Damaged { .. } | Cause::Missing)) => known,
            _ => Cause::Claimed,
        };
        self.delayed.insert(step, Delay { cause, until });
    }

    /// The first step that later rows have to wait for. One that cannot be read holds up no other.
    pub fn first_pending(&self) -> Option<Step> {
        let is_stuck = |step: &Step| {
            self.delayed
                .get(step)
                .is_some_and(|delay| matches!(delay.cause, Cause::Damaged { .. } | Cause::Retry | Cause::Stalled))
        };
        self.undecided.iter().copied().find(|step| !is_stuck(step))
    }

    pub fn outcome(&self, step: Step) -> Option<StepOutcome> {
        self.outcomes.get(&step).copied()
    }

    /// Whether or not that is confirmed.
    pub fn is_scored(&self, step: Step) -> bool {
        self.outcome(step).is_some_and(|outcome| outcome.status.is_counted())
    }

    /// Whether the listed file is one that a rollback has left behind.
    pub fn is_abandoned(&self, step: Step) -> bool {
        let is_listed = |outcome: StepOutcome| outcome.version == self.files.get(&step).copied();
        self.outcome(step).is_some_and(|outcome| outcome.status == Status::Abandoned && is_listed(outcome))
    }

    /// Whether nothing hints that the trainer has gone back to before this step.
    pub fn has_come_to(&self, step: Step) -> bool {
        let has_file_from_there_on = self.files.range(step..).next().is_some();
        has_file_from_there_on && self.ready.range(..=step).next().is_none()
    }

    /// The later steps that are waiting for their first outcome.
    pub fn new_after(&self, step: Step) -> Vec<Step> {
        self.ready.range(step.next()..).copied().filter(|later| !self.outcomes.contains_key(later)).collect()
    }

    /// Whether this step's outcome is of its listed file, if it has one, and no earlier file may still show a rollback.
    pub fn is_settled(&self, step: Step) -> bool {
        let is_current = self.files.get(&step).is_none_or(|&version| self.is_up_to_date(step, version));
        is_current && self.ready.range(..step).next().is_none()
    }

    /// How many checkpoints could be scored now.
    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    pub fn count(&self, status: Status) -> usize {
        self.outcomes.values().filter(|outcome| outcome.status == status).count()
    }
}

impl Delay {
    /// For a checkpoint that is listed with this version.
    fn still_applies(&self, listed_version: u64, now: Instant) -> bool {
        match self.cause {
            Cause::Damaged { version } => version == listed_version,
            Cause::Missing => false,
            Cause::Stalled => true,
            Cause::Retry | Cause::Claimed => now < self.until,
        }
    }
}

#[cfg(test)]
mod tests;

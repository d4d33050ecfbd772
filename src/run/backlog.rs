//! What to do next: a pure function of the listing, the scores and the time.
//!
//! Times are seconds on any steady clock.

use std::collections::{BTreeMap, BTreeSet};

use super::score::Status;

/// How long a missing checkpoint gets to reappear, as one being replaced does.
const LONGEST_ABSENCE: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// How long a damaged checkpoint must stay unchanged to count as corrupt.
    pub settle_secs: f64,
    /// Whether only the newest of the waiting checkpoints is scored.
    pub latest_only: bool,
    /// The least time from the start of one evaluation to the start of the next.
    pub throttle_secs: f64,
}

/// What the score on file says of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub status: Status,
    /// The version of the checkpoint that it answers for; `None` if any has to be looked at again.
    pub version: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Score(u64),
    /// Give up on a step, for this reason.
    Record(u64, Status),
    /// Something is open, but nothing can be done before this time.
    WaitUntil(f64),
    Idle,
}

/// Why a step that lacks its record cannot be scored now.
#[derive(Clone, Copy, Debug)]
enum Delay {
    /// This version could not be read, and is corrupt if it is still there at `until`.
    Damaged {
        version: u64,
        until: f64,
    },
    /// Reading failed for a reason outside the file.
    Retry {
        at: f64,
    },
    Missing {
        until: f64,
    },
    /// Another evaluator is working on it.
    Taken {
        at: f64,
    },
}

pub struct Backlog {
    policy: Policy,
    /// Each listed checkpoint's version.
    files: BTreeMap<u64, u64>,
    records: BTreeMap<u64, Record>,
    /// Steps known to have existed that have no record yet.
    owed: BTreeSet<u64>,
    ready: BTreeSet<u64>,
    delayed: BTreeMap<u64, Delay>,
    newest_scored: Option<u64>,
    last_started: f64,
}

impl Backlog {
    pub fn new(policy: Policy, records: BTreeMap<u64, Record>) -> Self {
        let newest_scored = records.iter().rfind(|(_, record)| record.status == Status::Scored).map(|(&step, _)| step);
        Self {
            policy,
            files: BTreeMap::new(),
            records,
            owed: BTreeSet::new(),
            ready: BTreeSet::new(),
            delayed: BTreeMap::new(),
            newest_scored,
            last_started: f64::NEG_INFINITY,
        }
    }

    /// Notes that a checkpoint was saved. Call it before the listing that should show it.
    pub fn expect(&mut self, step: u64) {
        if !self.records.contains_key(&step) {
            self.owed.insert(step);
        }
    }

    /// Takes in a complete listing: each checkpoint's step and version.
    pub fn observe(&mut self, files: BTreeMap<u64, u64>, now: f64) {
        let mut before = std::mem::take(&mut self.delayed);
        self.ready.clear();
        for (&step, &version) in &files {
            let record = self.records.get(&step);
            if record.is_none() {
                self.owed.insert(step);
            }
            let answered = record.is_some_and(|record| {
                record.version == Some(version) && (record.status != Status::Skipped || self.policy.latest_only)
            });
            match before.remove(&step) {
                _ if answered => {}
                Some(delay @ Delay::Damaged { version: damaged, .. }) if damaged == version => {
                    self.delayed.insert(step, delay);
                }
                Some(delay @ (Delay::Retry { at } | Delay::Taken { at })) if now < at => {
                    self.delayed.insert(step, delay);
                }
                _ => drop(self.ready.insert(step)),
            }
        }
        for &step in self.owed.iter().filter(|step| !files.contains_key(step)) {
            let until = match before.get(&step) {
                Some(&Delay::Missing { until }) => until,
                _ => now + self.policy.settle_secs.min(LONGEST_ABSENCE),
            };
            self.delayed.insert(step, Delay::Missing { until });
        }
        self.files = files;
    }

    /// `listed_at` is when the last listing began: only a listing can confirm that something is
    /// still damaged or missing. A finished run is not throttled.
    pub fn next(&self, now: f64, listed_at: f64, finished: bool) -> Action {
        let mut wake = f64::INFINITY;
        for (&step, delay) in &self.delayed {
            match *delay {
                Delay::Damaged { until, .. } if until <= listed_at => return Action::Record(step, Status::Corrupt),
                Delay::Missing { until } if until <= listed_at => return Action::Record(step, Status::Vanished),
                Delay::Damaged { until: at, .. }
                | Delay::Missing { until: at }
                | Delay::Retry { at }
                | Delay::Taken { at } => {
                    wake = wake.min(at);
                }
            }
        }
        if let (Some(&oldest), Some(&newest)) = (self.ready.first(), self.ready.last()) {
            let has_row = self.record(oldest).is_some_and(|record| record.status == Status::Scored);
            if !self.policy.latest_only || has_row {
                return Action::Score(oldest);
            }
            // Only a later score justifies a skip, so the last sound checkpoint always gets a row.
            if Some(oldest) < self.newest_scored {
                return Action::Record(oldest, Status::Skipped);
            }
            let allowed = self.last_started + self.policy.throttle_secs;
            if finished || allowed <= now {
                return Action::Score(newest);
            }
            wake = wake.min(allowed);
        }
        if wake.is_finite() { Action::WaitUntil(wake) } else { Action::Idle }
    }

    /// A record was written; `started` is when the work on it began.
    pub fn recorded(&mut self, step: u64, record: Record, started: f64) {
        self.owed.remove(&step);
        self.ready.remove(&step);
        self.delayed.remove(&step);
        self.records.insert(step, record);
        if record.status == Status::Scored {
            self.newest_scored = self.newest_scored.max(Some(step));
            self.last_started = self.last_started.max(started);
        }
    }

    /// The listed version cannot be read as a checkpoint, and was last written `age` ago.
    pub fn found_damaged(&mut self, step: u64, age: f64, now: f64) {
        let until = now + (self.policy.settle_secs - age.max(0.0)).max(0.0);
        self.ready.remove(&step);
        self.delayed.extend(self.files.get(&step).map(|&version| (step, Delay::Damaged { version, until })));
    }

    pub fn retry_at(&mut self, step: u64, at: f64) {
        self.ready.remove(&step);
        self.delayed.insert(step, Delay::Retry { at });
    }

    /// Another evaluator has the step; it is worth asking for again `at` this time.
    pub fn taken(&mut self, step: u64, at: f64) {
        self.ready.remove(&step);
        match self.delayed.get_mut(&step) {
            // What was found out still holds when the step is free again.
            Some(Delay::Damaged { until, .. } | Delay::Missing { until }) => *until = at,
            _ => drop(self.delayed.insert(step, Delay::Taken { at })),
        }
    }

    /// The first step that later rows have to wait for. One that cannot be read holds up no other.
    pub fn first_open(&self) -> Option<u64> {
        let is_stuck = |step: &u64| matches!(self.delayed.get(step), Some(Delay::Damaged { .. } | Delay::Retry { .. }));
        self.owed.iter().copied().find(|step| !is_stuck(step))
    }

    pub fn record(&self, step: u64) -> Option<Record> {
        self.records.get(&step).copied()
    }

    /// Checkpoints that could be scored now.
    pub fn waiting(&self) -> usize {
        self.ready.len()
    }

    pub fn count(&self, status: Status) -> usize {
        self.records.values().filter(|record| record.status == status).count()
    }
}

#[cfg(test)]
mod tests;

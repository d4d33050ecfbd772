//! The listing stage: when to list the directory, and what the last listing showed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_storage::{Entry, Pacing};

use super::settings::WatchSettings;
use super::source::{Listing, TrainerState};
use crate::run::backlog::Backlog;
use crate::units::Step;

/// While checkpoints are waiting, at most one part in this many of the time goes on listing.
const BUSY_LISTING_RATIO: u32 = 50;
/// How many listings in a row may fail before that ends an evaluator that is about to exit.
const MAX_FAILURES_AT_EXIT: u32 = 3;

#[derive(Clone, Copy)]
enum Freshness {
    /// The loop has to list before it decides anything.
    Needed,
    /// Nothing has been done since the listing that began then.
    Fresh(Instant),
    /// Work has been done since the listing that began then.
    Used(Instant),
}

pub struct Lister {
    once: bool,
    supervised: bool,
    pacing: Pacing,
    freshness: Freshness,
    /// What the last two listings cost.
    costs: [Duration; 2],
    failures_in_a_row: u32,
    trainer: TrainerState,
    checkpoints: BTreeMap<Step, Entry>,
    /// With `--once`, the steps of the first listing. No others are scored.
    first_steps: Option<BTreeSet<Step>>,
    /// With `--once`, the steps that have appeared since.
    left_out: BTreeSet<Step>,
}

impl Lister {
    pub fn new(settings: &WatchSettings, pacing: Pacing) -> Self {
        Self {
            once: settings.once,
            supervised: settings.supervised,
            pacing,
            freshness: Freshness::Needed,
            costs: [Duration::ZERO; 2],
            failures_in_a_row: 0,
            trainer: TrainerState::Running,
            checkpoints: BTreeMap::new(),
            first_steps: None,
            left_out: BTreeSet::new(),
        }
    }

    pub fn is_due(&self) -> bool {
        match self.freshness {
            Freshness::Needed => true,
            Freshness::Fresh(began) | Freshness::Used(began) => began.elapsed() > BUSY_LISTING_RATIO * self.cost(),
        }
    }

    pub fn is_fresh(&self) -> bool {
        matches!(self.freshness, Freshness::Fresh(_))
    }

    pub fn list_again(&mut self) {
        self.freshness = Freshness::Needed;
    }

    pub fn note_work(&mut self) {
        if let Freshness::Fresh(began) = self.freshness {
            self.freshness = Freshness::Used(began);
        }
    }

    /// The work that one listing takes. The lesser of two counts, since one may have waited through an outage.
    pub fn cost(&self) -> Duration {
        self.costs[0].min(self.costs[1])
    }

    /// Returns the time to pass to [`Self::accept`]. Until then, another listing is due.
    pub fn begin(&mut self) -> Instant {
        self.list_again();
        Instant::now()
    }

    /// Keeps a listing, and passes it on to the backlog.
    pub fn accept(&mut self, listing: Listing, began: Instant, backlog: &mut Backlog) {
        let Listing { trainer, newly_saved, mut checkpoints } = listing;
        if let Some(first_steps) = &self.first_steps {
            let late = checkpoints.extract_if(.., |step, _| !first_steps.contains(step));
            self.left_out = late.map(|(step, _)| step).collect();
        } else {
            for step in newly_saved {
                backlog.expect(step);
            }
            self.first_steps = self.once.then(|| checkpoints.keys().copied().collect());
        }
        backlog.observe(checkpoints.iter().map(|(&step, file)| (step, file.version)).collect(), began);
        self.checkpoints = checkpoints;
        self.trainer = trainer;
        self.failures_in_a_row = 0;
        self.costs = [began.elapsed().mul_f64(self.pacing.listing_work_share), self.costs[0]];
        self.freshness = Freshness::Fresh(began);
    }

    /// Returns the error only if the evaluator should exit with it. A daemon keeps trying.
    pub fn note_failure(&mut self, error: anyhow::Error) -> Result<()> {
        self.failures_in_a_row += 1;
        if self.may_exit() && self.failures_in_a_row >= MAX_FAILURES_AT_EXIT {
            return Err(error);
        }
        if self.failures_in_a_row.is_power_of_two() {
            log::warn!("{error:#}; trying again");
        }
        Ok(())
    }

    pub fn is_failing(&self) -> bool {
        self.failures_in_a_row > 0
    }

    pub fn trainer(&self) -> TrainerState {
        self.trainer
    }

    /// The checkpoints that this evaluator is to score.
    pub fn checkpoints(&self) -> &BTreeMap<Step, Entry> {
        &self.checkpoints
    }

    /// The last of all the checkpoints, even if `--once` leaves it out.
    pub fn last_step(&self) -> Option<Step> {
        self.checkpoints.keys().next_back().max(self.left_out.last()).copied()
    }

    /// The first step whose row is still to come, from this evaluator or from another.
    pub fn first_pending(&self, backlog: &Backlog) -> Option<Step> {
        let left_to_others = self.left_out.iter().copied().find(|&step| backlog.record(step).is_none());
        backlog.first_pending().into_iter().chain(left_to_others).min()
    }

    /// Whether the evaluator exits once the backlog is empty.
    pub fn may_exit(&self) -> bool {
        self.once || self.trainer == TrainerState::Finished || self.has_own_trainer_failed()
    }

    /// Whether the trainer that started this evaluator has ended before its last step.
    pub fn has_own_trainer_failed(&self) -> bool {
        self.supervised && self.trainer == TrainerState::Gone
    }
}

//! The listing stage: when to list the directory, and what the last listing showed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::units::Step;
use dawnwatch_runs::directory::{Listing, TrainerState};
use dawnwatch_storage::{Entry, Inaccessible, Outage, Pacing, Refused};

use super::settings::WatchSettings;
use crate::backlog::Backlog;

/// While checkpoints are waiting, listing takes at most 1/N of the time.
const BUSY_LISTING_RATIO: u32 = 50;
/// How many listings in a row may fail before that ends an evaluator that is about to exit.
const MAX_FAILURES_AT_EXIT: u32 = 3;
/// How long a file or folder may stay out of reach before that ends any evaluator. Its writer may be about to open it.
const PATIENCE_IF_INACCESSIBLE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Freshness {
    /// The loop has to list before it decides anything.
    Needed,
    /// The last listing's start. No work has been done since.
    Fresh(Instant),
    /// The last listing's start. Work has been done since.
    WorkedSince(Instant),
}

pub struct Lister {
    once: bool,
    started_by_trainer: bool,
    /// A sweep does not wait for a trainer that has died, but takes its run up again if it resumes.
    pub is_in_sweep: bool,
    pacing: Pacing,
    freshness: Freshness,
    /// What the last two listings cost.
    costs: [Duration; 2],
    failures_in_a_row: u32,
    inaccessible_since: Option<Instant>,
    is_in_outage: bool,
    trainer: TrainerState,
    checkpoints: BTreeMap<Step, Entry>,
    /// With `--once`, the steps of the first listing. No others are scored.
    once_snapshot: Option<BTreeSet<Step>>,
    /// With `--once`, the steps that have appeared since.
    arrived_after_snapshot: BTreeSet<Step>,
}

impl Lister {
    pub fn new(settings: &WatchSettings, pacing: Pacing) -> Self {
        Self {
            once: settings.once,
            started_by_trainer: settings.started_by_trainer,
            is_in_sweep: false,
            pacing,
            freshness: Freshness::Needed,
            costs: [Duration::ZERO; 2],
            failures_in_a_row: 0,
            inaccessible_since: None,
            is_in_outage: false,
            trainer: TrainerState::Running,
            checkpoints: BTreeMap::new(),
            once_snapshot: None,
            arrived_after_snapshot: BTreeSet::new(),
        }
    }

    pub fn is_due(&self) -> bool {
        match self.freshness {
            Freshness::Needed => true,
            Freshness::Fresh(began) | Freshness::WorkedSince(began) => {
                began.elapsed() > BUSY_LISTING_RATIO * self.cost()
            }
        }
    }

    pub fn is_fresh(&self) -> bool {
        matches!(self.freshness, Freshness::Fresh(_))
    }

    pub fn mark_due(&mut self) {
        self.freshness = Freshness::Needed;
    }

    pub fn mark_stale(&mut self) {
        if let Freshness::Fresh(began) = self.freshness {
            self.freshness = Freshness::WorkedSince(began);
        }
    }

    /// The work that one listing takes. It is the shorter of the last two, since one may have waited through an outage.
    pub fn cost(&self) -> Duration {
        self.costs[0].min(self.costs[1])
    }

    /// Returns the time to pass to [`Self::accept`]. Until then, another listing is due.
    pub fn begin(&mut self) -> Instant {
        self.mark_due();
        Instant::now()
    }

    /// Keeps a listing, and passes it on to the backlog.
    pub fn accept(&mut self, listing: Listing, began: Instant, backlog: &mut Backlog) {
        let Listing { trainer, final_step, newly_saved, mut checkpoints } = listing;
        if let Some(once_snapshot) = &self.once_snapshot {
            let late = checkpoints.extract_if(.., |step, _| !once_snapshot.contains(step));
            self.arrived_after_snapshot = late.map(|(step, _)| step).collect();
        } else {
            for step in newly_saved {
                backlog.note_saved(step);
            }
            self.once_snapshot = self.once.then(|| checkpoints.keys().copied().collect());
        }
        backlog.observe(checkpoints.iter().map(|(&step, file)| (step, file.version)).collect(), began);
        self.checkpoints = checkpoints;
        let has_final_step = final_step.is_some_and(|step| !backlog.is_abandoned(step));
        self.trainer = if has_final_step { TrainerState::Finished } else { trainer };
        self.failures_in_a_row = 0;
        self.inaccessible_since = None;
        self.is_in_outage = false;
        self.costs = [began.elapsed().mul_f64(self.pacing.listing_work_share), self.costs[0]];
        self.freshness = Freshness::Fresh(began);
    }

    /// Returns the error only if the evaluator should exit with it. A daemon keeps trying, unless it is refused.
    pub fn note_failure(&mut self, error: anyhow::Error) -> Result<()> {
        // The bucket's client has reported the outage, which is waited out however long it is.
        self.is_in_outage = error.is::<Outage>();
        if self.is_in_outage {
            return Ok(());
        }
        self.failures_in_a_row += 1;
        let is_lasting = error.is::<Inaccessible>()
            && self.inaccessible_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE_IF_INACCESSIBLE;
        if error.is::<Refused>()
            || is_lasting
            || (self.exits_when_idle() && self.failures_in_a_row >= MAX_FAILURES_AT_EXIT)
        {
            return Err(error);
        }
        if self.failures_in_a_row.is_power_of_two() {
            log::warn!("{error:#}; trying again");
        }
        Ok(())
    }

    pub fn is_failing(&self) -> bool {
        self.failures_in_a_row > 0 || self.is_in_outage
    }

    pub fn trainer(&self) -> TrainerState {
        self.trainer
    }

    /// The checkpoints that this evaluator is to score.
    pub fn checkpoints(&self) -> &BTreeMap<Step, Entry> {
        &self.checkpoints
    }

    /// The last of all the checkpoints that are not abandoned, even if `--once` leaves it out.
    pub fn last_step(&self, backlog: &Backlog) -> Option<Step> {
        let last = self.checkpoints.keys().rfind(|&&step| !backlog.is_abandoned(step));
        last.max(self.arrived_after_snapshot.last()).copied()
    }

    /// The first step whose row is still to come, from this evaluator or from another.
    pub fn first_pending(&self, backlog: &Backlog) -> Option<Step> {
        let left_to_others = self.arrived_after_snapshot.iter().copied().find(|&step| backlog.outcome(step).is_none());
        backlog.first_pending().into_iter().chain(left_to_others).min()
    }

    /// Whether the evaluator exits once the backlog is empty.
    pub fn exits_when_idle(&self) -> bool {
        let is_left = self.is_in_sweep && self.trainer == TrainerState::Dead;
        self.once || self.trainer == TrainerState::Finished || self.has_parent_trainer_died() || is_left
    }

    /// Whether the trainer that started this evaluator has ended before its last step.
    pub fn has_parent_trainer_died(&self) -> bool {
        self.started_by_trainer && self.trainer == TrainerState::Dead
    }
}

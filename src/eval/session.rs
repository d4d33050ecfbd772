//! The evaluator's main loop, for as long as a directory holds one run.

mod exporting;
mod reporting;
mod scoring;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use exporting::Exports;
use reporting::Reporting;

use super::examiner::Examiner;
use super::ledger::Ledger;
use super::source::{Look, Source, Subject, TrainerState};
use super::waiting::Waiter;
use super::{Job, Outcome};
use crate::compute::Compute;
use crate::progress::counted;
use crate::run::backlog::{Action, Backlog};
use crate::run::score::{Conditions, Status};
use crate::storage::Entry;

/// While there is a backlog, at most one part in this many of the time goes on listing.
const BUSY_LISTING_RATIO: f64 = 50.0;
/// How often something is tried before it ends an evaluator that would otherwise be done.
const ATTEMPTS: u32 = 3;

pub struct Session<'a, 'b> {
    job: Job<'a>,
    compute: &'b Compute,
    waiter: &'b mut Waiter<'a>,
    source: Box<dyn Source>,
    examiner: Examiner,
    conditions: Conditions,
    ledger: Ledger<'a>,
    backlog: Backlog,
    /// From the last listing.
    checkpoints: BTreeMap<u64, Entry>,
    trainer: TrainerState,
    listed_at: f64,
    listing_secs: f64,
    failed_listings: u32,
    /// With `--once`, the steps of the first listing.
    only: Option<BTreeSet<u64>>,
    /// For checkpoints that could not be loaded: the last reason, and the number of tries.
    troubles: BTreeMap<u64, (String, u32)>,
    reporting: Reporting,
    exports: Exports,
}

enum Listing {
    Taken,
    Failed,
    OtherRun,
}

impl<'a, 'b> Session<'a, 'b> {
    pub fn open(job: Job<'a>, subject: Subject, compute: &'b Compute, waiter: &'b mut Waiter<'a>) -> Result<Self> {
        let Subject { source, examiner, conditions, steps_per_epoch } = subject;
        let (ledger, records) = Ledger::open(job.output_dir.clone(), job.settings, &conditions, examiner.validation())?;
        log::info!("scoring {} with {}", job.model_dir.locate(""), examiner.describe(compute));
        log::info!("preprocessing: {}", conditions.preprocessing);
        if examiner.is_partial() {
            let table = job.settings.evaluation.partial_results();
            log::warn!("--eval_steps leaves images out, so the scores are marked partial and their rows go to {table}");
        }
        ledger.rows(examiner.is_partial()).for_each(job.on_row);
        waiter.watch();
        waiter.note_work();
        Ok(Self {
            job,
            compute,
            waiter,
            source,
            examiner,
            conditions,
            ledger,
            backlog: Backlog::new(job.settings.policy, records),
            checkpoints: BTreeMap::new(),
            trainer: TrainerState::Running,
            listed_at: f64::NEG_INFINITY,
            listing_secs: 0.0,
            failed_listings: 0,
            only: None,
            troubles: BTreeMap::new(),
            reporting: Reporting::new(job.settings, steps_per_epoch),
            exports: Exports::default(),
        })
    }

    /// `None` if the directory has to be opened afresh.
    pub fn run(mut self) -> Result<Option<Outcome>> {
        let mut has_waited = true;
        if let Some(point) = self.crossing() {
            self.announce_target(point);
        }
        loop {
            let is_due = has_waited || self.waiter.now() - self.listed_at > BUSY_LISTING_RATIO * self.listing_secs;
            let action = match if is_due { self.list()? } else { Listing::Taken } {
                Listing::Taken => self.backlog.next(self.waiter.now(), self.listed_at, self.may_end()),
                Listing::Failed => Action::WaitUntil(f64::INFINITY),
                Listing::OtherRun => return Ok(None),
            };
            has_waited = matches!(action, Action::WaitUntil(_) | Action::Idle);
            let until = match action {
                Action::Score(step) => self.score(step).map(|()| None)?,
                Action::Record(step, status) => self.give_up(step, status).map(|()| None)?,
                Action::Idle if self.may_end() => return self.finish().map(Some),
                Action::Idle => Some(self.idle()),
                Action::WaitUntil(time) => Some(time),
            };
            let report_due = self.refresh_report_when_due();
            if until.is_none() || (self.backlog.waiting() > 0 && self.failed_listings == 0) {
                self.waiter.note_work();
            }
            if until.is_some_and(|until| !self.waiter.wait(until.min(report_due), self.listing_secs)) {
                self.refresh_report().unwrap_or_else(|error| log::warn!("{error:#}"));
                return self.ledger.sync().map(|()| Some(Outcome::TimedOut));
            }
        }
    }

    /// Whether an empty backlog ends the evaluator.
    fn may_end(&self) -> bool {
        let settings = self.job.settings;
        settings.once
            || self.trainer == TrainerState::Finished
            || (self.trainer == TrainerState::Gone && settings.supervised)
    }

    fn list(&mut self) -> Result<Listing> {
        let began = self.waiter.now();
        let look = self.ledger.was_cleared().and_then(|cleared| if cleared { Ok(None) } else { self.source.look() });
        let Look { trainer, saved, mut checkpoints } = match look {
            Ok(Some(look)) => look,
            Ok(None) => {
                log::warn!("the run or its scores are no longer in {}; starting over", self.job.model_dir.locate(""));
                self.waiter.unwatch();
                return Ok(Listing::OtherRun);
            }
            Err(error) => {
                self.failed_listings += 1;
                if self.may_end() && self.failed_listings >= ATTEMPTS {
                    return Err(error);
                } else if self.failed_listings.is_power_of_two() {
                    log::warn!("{error:#}; trying again");
                }
                return Ok(Listing::Failed);
            }
        };
        if self.only.is_none() {
            saved.into_iter().for_each(|step| self.backlog.expect(step));
            self.only = self.job.settings.once.then(|| checkpoints.keys().copied().collect());
        }
        if let Some(only) = &self.only {
            checkpoints.retain(|step, _| only.contains(step));
        }
        self.backlog.observe(checkpoints.iter().map(|(&step, file)| (step, file.version)).collect(), began);
        let is_first = self.listed_at == f64::NEG_INFINITY;
        (self.checkpoints, self.trainer, self.failed_listings) = (checkpoints, trainer, 0);
        if is_first {
            self.ask_to_stop()?;
        }
        (self.listed_at, self.listing_secs) = (began, self.waiter.now() - began);
        self.ledger.try_sync();
        Ok(Listing::Taken)
    }

    /// Returns the time to wait until: indefinitely.
    fn idle(&mut self) -> f64 {
        self.try_keeping_best();
        self.compute.release_memory();
        match self.trainer {
            TrainerState::Gone => self.waiter.announce(
                "the trainer is not running, and did not finish: it has died or been stopped. Waiting for it to resume"
                    .into(),
            ),
            // Beside the trainer's own lines this would be noise.
            _ if self.job.settings.supervised => {}
            _ => self.waiter.announce("up to date; waiting for the next checkpoint".into()),
        }
        f64::INFINITY
    }

    fn finish(mut self) -> Result<Outcome> {
        self.ledger.sync()?;
        self.keep_best()?;
        if self.trainer == TrainerState::Finished {
            self.keep_final()?;
        }
        self.refresh_report()?;
        let count = |status| self.backlog.count(status);
        let mut summary = format!("{} scored", counted(count(Status::Scored), "checkpoint"));
        if let partial @ 1.. = self.ledger.rows(true).count() {
            summary += &format!(" ({partial} of them only in part)");
        }
        for (status, word) in
            [(Status::Skipped, "skipped"), (Status::Corrupt, "corrupt"), (Status::Vanished, "vanished")]
        {
            if count(status) > 0 {
                summary += &format!(", {} {word}", count(status));
            }
        }
        if self.trainer == TrainerState::Gone && self.job.settings.supervised {
            bail!("the trainer ended before its last step; {summary}");
        }
        let evaluation = &self.job.settings.evaluation;
        let table = if self.examiner.is_partial() { evaluation.partial_results() } else { evaluation.results() };
        log::info!("{summary}; the results are in {}", self.job.output_dir.locate(&table));
        if self.trainer == TrainerState::Gone {
            log::warn!("the trainer is not running, and did not finish: it has died or been stopped");
        }
        if let Some(target) = self.job.settings.question.target.filter(|_| self.crossing().is_none()) {
            log::warn!("the target, {target}, was missed");
            return Ok(Outcome::Missed);
        }
        Ok(if count(Status::Corrupt) + count(Status::Vanished) > 0 { Outcome::Incomplete } else { Outcome::Finished })
    }
}

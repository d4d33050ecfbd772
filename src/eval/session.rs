//! The evaluator's main loop, for as long as a directory holds one run.

mod exporting;
mod reporting;
mod scoring;
mod sharing;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use dawnwatch_storage::lease::Lost;
use dawnwatch_storage::{Entry, SharedStorage};

use exporting::Exports;
use reporting::Reporting;
use sharing::Team;

use super::claims::{Claims, OUTPUTS};
use super::examiner::Examiner;
use super::ledger::Ledger;
use super::source::{Look, Source, Subject, TrainerState};
use super::waiting::Waiter;
use super::{Job, Outcome};
use crate::compute::Compute;
use crate::progress::counted;
use crate::run::backlog::{Action, Backlog};
use crate::run::score::{Conditions, Status};

/// While there is a backlog, at most one part in this many of the time goes on listing.
const BUSY_LISTING_RATIO: f64 = 50.0;
/// Listing a bucket is mostly waiting, which costs a trainer nothing.
const BUCKET_WORK_SHARE: f64 = 0.05;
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
    /// Of all that were listed, even those that `--once` leaves out.
    last_step: Option<u64>,
    trainer: TrainerState,
    listed_at: f64,
    /// The work of the last two listings. The lesser counts, since one may have sat through an outage.
    listing_secs: [f64; 2],
    failed_listings: u32,
    /// With `--once`, the steps of the first listing.
    only: Option<BTreeSet<u64>>,
    /// For checkpoints that could not be loaded: the last reason, and the number of tries.
    troubles: BTreeMap<u64, (String, u32)>,
    reporting: Reporting,
    exports: Exports,
    /// Where the exports and the report are written.
    outputs: SharedStorage,
    /// With `--shared`.
    team: Option<Team>,
}

enum Listing {
    Taken,
    /// Taken, but another evaluator has written the table meanwhile, perhaps without some score.
    Overtaken,
    Failed,
    OtherRun,
}

impl<'a, 'b> Session<'a, 'b> {
    pub fn open(job: Job<'a>, subject: Subject, compute: &'b Compute, waiter: &'b mut Waiter<'a>) -> Result<Self> {
        let Subject { source, examiner, conditions, steps_per_epoch } = subject;
        let (outputs, lock) = (job.output_dir.clone(), Ledger::lock(job.output_dir, job.settings)?);
        let mut claims =
            job.settings.shared.map(|seconds| Claims::new(outputs.clone(), &job.settings.evaluation, seconds));
        let writer = claims.as_mut().map_or(Ok(outputs.clone()), |claims| claims.take(OUTPUTS))?;
        let (ledger, records) =
            Ledger::open((outputs.clone(), &*writer, lock), job.settings, &conditions, examiner.validation())?;
        drop(writer);
        log::info!("scoring {} with {}", job.model_dir.locate(""), examiner.describe(compute));
        log::info!("preprocessing: {}", conditions.preprocessing);
        if examiner.is_partial() {
            let table = job.settings.evaluation.partial_results();
            log::warn!("--eval_steps leaves images out, so the scores are marked partial and their rows go to {table}");
        }
        if claims.is_none() {
            ledger.rows(examiner.is_partial()).values().copied().for_each(job.on_row);
        }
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
            last_step: None,
            trainer: TrainerState::Running,
            listed_at: f64::NEG_INFINITY,
            listing_secs: [0.0; 2],
            failed_listings: 0,
            only: None,
            troubles: BTreeMap::new(),
            reporting: Reporting::new(job.settings, steps_per_epoch),
            exports: Exports::default(),
            outputs,
            team: claims.map(Team::new),
        })
    }

    /// `None` if the directory has to be opened afresh.
    pub fn run(mut self) -> Result<Option<Outcome>> {
        let mut has_waited = true;
        if let Some(point) = self.crossing().filter(|_| self.team.is_none()) {
            self.announce_target(point);
        }
        loop {
            let listing_secs = self.listing_secs[0].min(self.listing_secs[1]);
            let is_due = has_waited || self.waiter.now() - self.listed_at > BUSY_LISTING_RATIO * listing_secs;
            let action = match if is_due { self.list()? } else { Listing::Taken } {
                Listing::Taken => self.backlog.next(self.waiter.now(), self.listed_at, self.may_end()),
                Listing::Overtaken => Action::WaitUntil(0.0),
                Listing::Failed => Action::WaitUntil(f64::INFINITY),
                Listing::OtherRun => return Ok(None),
            };
            has_waited = matches!(action, Action::WaitUntil(_) | Action::Idle);
            // A shared table gets its rows only at a listing, so one comes before any rest.
            if has_waited && !is_due && self.team.is_some() {
                continue;
            }
            let until = match action {
                Action::Score(step) => self.claiming(step, |session| session.score(step)).map(|()| None)?,
                Action::Record(step, status) => {
                    self.claiming(step, |session| session.give_up(step, status)).map(|()| None)?
                }
                Action::Idle if self.may_end() => match self.finish() {
                    Err(error) if error.is::<Lost>() && self.team.as_mut().is_some_and(Team::tries_again) => continue,
                    outcome => return outcome.map(Some),
                },
                Action::Idle => Some(self.idle()),
                Action::WaitUntil(time) => Some(time),
            };
            let report_due = self.refresh_report_when_due();
            if until.is_none() || (self.backlog.waiting() > 0 && self.failed_listings == 0) {
                self.waiter.note_work();
            }
            if until.is_some_and(|until| !self.waiter.wait(until.min(report_due), listing_secs)) {
                if let Err(error) = self.with_outputs(false, Self::refresh_report) {
                    log::warn!("{error:#}");
                }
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
        // The scores come before the checkpoints, so that none is known without all the checkpoints before it.
        let look = self.ledger.list_scores().and_then(|scores| {
            Ok(if self.ledger.was_cleared(&scores)? { None } else { self.source.look()?.map(|look| (scores, look)) })
        });
        let (scores, Look { trainer, saved, mut checkpoints }) = match look {
            Ok(Some(found)) => found,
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
        for (step, record) in self.ledger.take_in_all(scores, &self.conditions)? {
            self.adopt(step, record, checkpoints.get(&step));
        }
        if self.only.is_none() {
            saved.into_iter().for_each(|step| self.backlog.expect(step));
            self.only = self.job.settings.once.then(|| checkpoints.keys().copied().collect());
        }
        self.last_step = checkpoints.keys().next_back().copied();
        let mut unowed = None;
        if let Some(only) = &self.only {
            unowed =
                checkpoints.keys().copied().find(|step| !only.contains(step) && self.backlog.record(*step).is_none());
            checkpoints.retain(|step, _| only.contains(step));
        }
        self.backlog.observe(checkpoints.iter().map(|(&step, file)| (step, file.version)).collect(), began);
        let is_first = self.listed_at == f64::NEG_INFINITY;
        (self.checkpoints, self.trainer, self.failed_listings) = (checkpoints, trainer, 0);
        if is_first {
            self.ask_to_stop()?;
        }
        let share = if self.job.model_dir.is_bucket() { BUCKET_WORK_SHARE } else { 1.0 };
        (self.listed_at, self.listing_secs) = (began, [share * (self.waiter.now() - began), self.listing_secs[0]]);
        self.ledger.try_sync();
        if self.team.is_some() { self.share_rows(unowed) } else { Ok(Listing::Taken) }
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

    fn finish(&mut self) -> Result<Outcome> {
        self.ledger.sync()?;
        self.leave_team()?;
        self.with_outputs(true, |session| {
            session.keep_best()?;
            if session.trainer == TrainerState::Finished {
                session.keep_final()?;
            }
            session.refresh_report()
        })?;
        let count = |status| self.backlog.count(status);
        let mut summary = format!("{} scored", counted(count(Status::Scored), "checkpoint"));
        if let partial @ 1.. = self.ledger.rows(true).len() {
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

//! The evaluator's loop, for as long as a directory holds one run. It only calls the stages in order.

use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Entry, SharedStorage, Sharing, Storage};

use super::attempt::{self, Attempt, NewScore};
use super::exporting::{ExportInputs, Exporter};
use super::failures::Failures;
use super::listing::Lister;
use super::outcome::{self, Outcome};
use super::reporting::Reporter;
use super::score_store::ScoreStore;
use super::scoring::Scorer;
use super::settings::Settings;
use super::sharing::{self, StepClaim, Team};
use super::source::{Listing, OpenedRun, RunDirectory, TrainerState};
use super::tables::{Tables, Written};
use super::target::TargetWatcher;
use super::waiting::Waiter;
use crate::progress::OnProgress;
use crate::run::backlog::{Action, Backlog, Record};
use crate::run::results::Row;
use crate::run::score::{Score, Status};
use crate::units::Step;

/// Where an evaluation reads, writes and prints.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub model_dir: &'a SharedStorage,
    /// The model directory again, unless `--output_dir` is given.
    pub output_dir: &'a SharedStorage,
    /// Called with each row: first those that were stored already, then each new one.
    pub on_row: &'a dyn Fn(Row),
    pub on_progress: OnProgress<'a>,
}

pub struct Evaluator<'a> {
    job: Job<'a>,
    run: Box<dyn RunDirectory>,
    lister: Lister,
    backlog: Backlog,
    failures: Failures,
    scorer: Scorer,
    scores: ScoreStore,
    tables: Tables,
    target: TargetWatcher,
    exporter: Exporter,
    reporter: Reporter,
    /// With `--shared`.
    team: Option<Team>,
    waiter: &'a mut Waiter,
}

pub enum Ended {
    Exit(Outcome),
    /// The directory holds another run, or the scores were removed.
    RunReplaced,
}

enum Listed {
    Done,
    /// Listed, but another evaluator wrote the table meanwhile, perhaps without one of this one's rows.
    Overtaken,
    Failed,
    RunReplaced,
}

impl<'a> Evaluator<'a> {
    pub fn run(mut self) -> Result<Ended> {
        while !self.waiter.has_timed_out() {
            if self.lister.is_due() {
                match self.list()? {
                    Listed::Done => {}
                    Listed::Overtaken => continue,
                    Listed::Failed => {
                        self.wait(None);
                        continue;
                    }
                    Listed::RunReplaced => return Ok(Ended::RunReplaced),
                }
            }
            let may_exit = self.lister.may_exit();
            match self.backlog.next(Instant::now(), may_exit) {
                Action::Score(step) => self.work_on(step, |this, writer| this.score(step, writer))?,
                Action::GiveUp(step, status) => {
                    self.work_on(step, |this, writer| this.give_up(step, status, writer))?
                }
                // Never sleep or exit on a listing from before the last piece of work.
                Action::WaitUntil(_) | Action::Idle if !self.lister.is_fresh() => self.lister.list_again(),
                Action::WaitUntil(time) => self.wait(Some(time)),
                Action::Idle if !may_exit => self.idle(),
                Action::Idle => match self.finish() {
                    Err(error) if self.may_finish_again(&error) => self.lister.list_again(),
                    outcome => return outcome.map(Ended::Exit),
                },
            }
        }
        self.finish_after_timeout().map(Ended::Exit)
    }

    /// Builds the stages, and gives them the scores that are stored already.
    pub fn new(job: Job<'a>, settings: &Settings, opened: OpenedRun, waiter: &'a mut Waiter) -> Result<Self> {
        let OpenedRun { directory, scorer, conditions, journal_steps_per_epoch } = opened;
        let outputs = &settings.outputs;
        let mut team = settings.claim_term.map(|term| Team::new(job.output_dir.clone(), &outputs.names, term));
        let sharing = if team.is_some() { Sharing::Shared } else { Sharing::Alone };
        let method = conditions.describe_method();
        let mut scores = ScoreStore::lock(job.output_dir.clone(), outputs, sharing, conditions, scorer.coverage())?;
        let mut tables = Tables::new(job.output_dir.clone(), outputs, sharing, scorer.is_partial());
        let writer = match &mut team {
            Some(team) => team.claim_outputs()?,
            None => job.output_dir.clone(),
        };
        let records = scores.load(&*writer, |score| tables.insert(score))?;

        log::info!("scoring {} with {scorer}", job.model_dir.locate(""));
        log::info!("preprocessing: {method}");
        if scorer.is_partial() {
            let table = tables.name();
            log::warn!("--eval_steps leaves images out, so the scores are marked partial and their rows go to {table}");
        }
        waiter.watch();
        waiter.note_work();
        Ok(Self {
            job,
            run: directory,
            lister: Lister::new(&settings.watch, job.model_dir.pacing()),
            backlog: Backlog::new(settings.backlog, records),
            failures: Failures::new(job.model_dir.clone(), settings.backlog.settle_time),
            target: TargetWatcher::new(job.model_dir.clone(), outputs),
            exporter: Exporter::new(outputs, scorer.validation(), scorer.compute()),
            reporter: Reporter::new(job.model_dir.clone(), outputs, scorer.validation(), journal_steps_per_epoch),
            scorer,
            scores,
            tables,
            team,
            waiter,
        })
    }

    /// Lists the directory for the backlog, and brings the tables up to date.
    fn list(&mut self) -> Result<Listed> {
        let began = self.lister.begin();
        let listing = match self.read_directory() {
            Ok(Some(listing)) => listing,
            Ok(None) => {
                log::warn!("the run or its scores are no longer in {}; starting over", self.job.model_dir.locate(""));
                self.waiter.unwatch();
                return Ok(Listed::RunReplaced);
            }
            Err(error) => {
                self.lister.note_failure(error)?;
                return Ok(Listed::Failed);
            }
        };
        for step in self.team.as_mut().map(Team::take_changed_steps).unwrap_or_default() {
            if let Some(score) = self.scores.read_if_new(step)? {
                self.adopt(&score, listing.checkpoints.get(&step));
            }
        }
        self.lister.accept(listing, began, &mut self.backlog);
        if self.tables.write_after_listing(self.lister.first_pending(&self.backlog)) == Written::Overtaken {
            self.lister.list_again();
            return Ok(Listed::Overtaken);
        }
        self.announce_rows()?;
        Ok(Listed::Done)
    }

    /// `None` if the run or its scores are gone.
    fn read_directory(&mut self) -> Result<Option<Listing>> {
        // With `--shared` the order matters: every row that is read then has its score, and every score its checkpoint.
        self.tables.read()?;
        let scores_exist = match &mut self.team {
            Some(team) => team.list_scores(&self.scores)?,
            None => self.scores.still_exist()?,
        };
        if scores_exist { self.run.list() } else { Ok(None) }
    }

    /// Opens, scores and records one checkpoint. Its score is written through `writer`.
    fn score(&mut self, step: Step, writer: &dyn Storage) -> Result<()> {
        let began = Instant::now();
        let file = self.lister.checkpoints()[&step].clone();
        match attempt::score(step, &file, &mut *self.run, &mut self.scorer, &self.scores, self.job.on_progress) {
            Ok(Attempt::SameWeights(score)) => self.record(&score, writer),
            Ok(Attempt::Scored(new)) => {
                self.record_new(&new, writer)?;
                self.backlog.throttle_from(began);
                new.log(self.backlog.ready_count());
                self.announce_rows()
            }
            Err(error) => self.failures.postpone(step, &file, error, self.lister.may_exit(), &mut self.backlog),
        }
    }

    fn record_new(&mut self, new: &NewScore, writer: &dyn Storage) -> Result<()> {
        self.scores.replace_predictions(writer, new.score.step, new.predictions_file.as_deref())?;
        // The export comes before the score, because the score is what lets the trainer delete the checkpoint.
        let outputs = if self.scores.would_be_best(&new.score) { Some(self.claim_outputs()?) } else { None };
        // Waiting for the claim may have brought another evaluator's better score.
        if let Some(outputs) = &outputs
            && self.scores.would_be_best(&new.score)
        {
            self.reporter.write_gallery(&**outputs, &new.score, &new.predictions)?;
            let (exporter, mut inputs) = self.exporter_with_inputs(&**outputs);
            exporter.export_new_best(&mut inputs, &new.score);
        }
        self.tables.append_event(&new.score)?;
        self.record(&new.score, writer)?;
        self.exporter.request_check();
        Ok(())
    }

    /// Records that a step gets no row.
    fn give_up(&mut self, step: Step, status: Status, writer: &dyn Storage) -> Result<()> {
        let file = self.lister.checkpoints().get(&step);
        if self.backlog.is_scored(step) {
            self.failures.keep_earlier_row(step, status, file, &mut self.backlog);
            return Ok(());
        }
        let reason = self.failures.explain(step, status, file);
        let blank = attempt::blank_score(step, file, &*self.run, self.scores.conditions());
        self.record(&Score { status, reason: Some(reason), ..blank }, writer)
    }

    /// The score reaches the disk before its row does.
    fn record(&mut self, score: &Score, writer: &dyn Storage) -> Result<()> {
        self.scores.write(writer, score)?;
        self.pass_on(score, Record { status: score.status, version: score.file_version });
        self.tables.write_after_score();
        Ok(())
    }

    /// Takes over a score that another evaluator has written.
    fn adopt(&mut self, score: &Score, file: Option<&Entry>) {
        let record = sharing::merge_records(self.backlog.record(score.step), self.scores.record_of(score), file);
        self.pass_on(score, record);
        self.exporter.request_check();
        self.waiter.note_work();
    }

    /// Tells the other stages of a stored score.
    fn pass_on(&mut self, score: &Score, record: Record) {
        self.backlog.set_record(score.step, record);
        self.failures.forget(score.step);
        self.tables.insert(score);
        self.reporter.mark_stale();
    }

    /// Prints the rows that are new in the table, and checks them against `--target`.
    fn announce_rows(&mut self) -> Result<()> {
        let rows = self.tables.take_new_rows();
        if rows.is_empty() {
            return Ok(());
        }
        self.target.check(self.scores.points(), self.tables.end(), self.lister.trainer())?;
        for row in rows {
            (self.job.on_row)(row);
        }
        self.reporter.mark_stale();
        Ok(())
    }

    /// Does the work on one step. With `--shared` that happens under the step's claim, or not at all.
    fn work_on(&mut self, step: Step, work: impl FnOnce(&mut Self, &dyn Storage) -> Result<()>) -> Result<()> {
        let claim = match &mut self.team {
            Some(team) => team.claim_step(step, &mut self.scores)?,
            None => StepClaim::Granted(self.job.output_dir.clone()),
        };
        match claim {
            StepClaim::Granted(writer) => match (work(self, &*writer), &self.team) {
                (Err(error), Some(team)) if error.is::<LeaseLost>() => {
                    log::info!("leaving step {step}: {error}");
                    self.backlog.mark_claimed(step, team.retry_time());
                }
                (outcome, _) => outcome?,
            },
            StepClaim::Busy { retry_at } => self.backlog.mark_claimed(step, retry_at),
            StepClaim::Done(score) => self.adopt(&score, self.lister.checkpoints().get(&step).cloned().as_ref()),
        }
        self.lister.note_work();
        self.waiter.note_work();
        self.write_report_if_due();
        Ok(())
    }

    /// The storage for the exports and the report. With `--shared`, this waits to be their only writer.
    fn claim_outputs(&mut self) -> Result<SharedStorage> {
        let Some(team) = &mut self.team else { return Ok(self.job.output_dir.clone()) };
        let claim = team.claim_outputs()?;
        self.catch_up_with_team()?;
        Ok(claim)
    }

    /// As [`Self::claim_outputs`], but `None` in place of waiting.
    fn try_claim_outputs(&mut self) -> Result<Option<SharedStorage>> {
        let Some(team) = &mut self.team else { return Ok(Some(self.job.output_dir.clone())) };
        let Some(claim) = team.try_claim_outputs()? else { return Ok(None) };
        self.catch_up_with_team()?;
        Ok(Some(claim))
    }

    /// The outputs must rest on all the scores that their last writer knew.
    fn catch_up_with_team(&mut self) -> Result<()> {
        match self.list()? {
            Listed::Done | Listed::Overtaken => Ok(()),
            Listed::Failed | Listed::RunReplaced => bail!(LeaseLost(self.job.model_dir.locate(""))),
        }
    }

    fn exporter_with_inputs<'b>(&'b mut self, outputs: &'b dyn Storage) -> (&'b mut Exporter, ExportInputs<'b>) {
        let checkpoints = self.lister.checkpoints();
        (&mut self.exporter, ExportInputs { outputs, run: &mut *self.run, checkpoints, scores: &self.scores })
    }

    fn write_report(&mut self, outputs: &dyn Storage) -> Result<()> {
        if self.scores.points().is_empty() {
            return Ok(());
        }
        self.tables.rewrite_events(outputs)?;
        self.reporter.write(outputs, &self.scores, &self.backlog, self.lister.trainer())
    }

    /// False if another evaluator is writing the outputs.
    fn try_write_report(&mut self) -> Result<bool> {
        let Some(outputs) = self.try_claim_outputs()? else { return Ok(false) };
        self.write_report(&*outputs)?;
        Ok(true)
    }

    fn write_report_if_due(&mut self) {
        let began = Instant::now();
        if self.reporter.due_at(&self.scores, self.lister.trainer()).is_some_and(|due| due <= began) {
            let outcome = self.try_write_report();
            self.reporter.schedule_next(began, outcome);
        }
    }

    /// Sleeps until the directory may have changed, or at most until the time given.
    fn wait(&mut self, until: Option<Instant>) {
        self.write_report_if_due();
        // Checkpoints that `--throttle_secs` holds back do not count as having nothing to do.
        if self.backlog.ready_count() > 0 && !self.lister.is_failing() {
            self.waiter.note_work();
        }
        let report_due = self.reporter.due_at(&self.scores, self.lister.trainer());
        self.waiter.wait(until.into_iter().chain(report_due).min(), self.lister.cost());
        self.lister.list_again();
    }

    /// Everything is scored, but the run goes on.
    fn idle(&mut self) {
        if self.exporter.take_check_request()
            && let Err(error) = self.check_best_export()
        {
            self.exporter.postpone(&error);
        }
        self.scorer.compute().release_memory();
        self.waiter.announce_idle(self.lister.trainer());
        self.wait(None);
    }

    fn check_best_export(&mut self) -> Result<()> {
        let outputs = self.claim_outputs()?;
        let (exporter, mut inputs) = self.exporter_with_inputs(&*outputs);
        exporter.update_best(&mut inputs)
    }

    /// Everything is scored and no more will come, so all the outputs are brought up to date.
    fn finish(&mut self) -> Result<Outcome> {
        self.tables.take_failure()?;
        if let Some(team) = &self.team {
            team.remove_leftover_claims(&self.backlog)?;
        }
        let outputs = self.claim_outputs()?;
        let trainer = self.lister.trainer();
        let last_step = self.lister.last_step();
        let (exporter, mut inputs) = self.exporter_with_inputs(&*outputs);
        exporter.update_best(&mut inputs)?;
        if trainer == TrainerState::Finished {
            exporter.update_final(&mut inputs, last_step)?;
        }
        self.write_report(&*outputs)?;

        let summary = outcome::summary(&self.backlog, self.scores.points().len());
        if self.lister.has_own_trainer_failed() {
            bail!("the trainer ended before its last step; {summary}");
        }
        log::info!("{summary}; the results are in {}", self.job.output_dir.locate(self.tables.name()));
        Ok(outcome::conclude(&self.backlog, trainer, self.target.missed(self.scores.points())))
    }

    /// Whether `finish` only lost its claim to another evaluator.
    fn may_finish_again(&mut self, error: &anyhow::Error) -> bool {
        error.is::<LeaseLost>() && self.team.as_mut().is_some_and(Team::allow_another_finish)
    }

    fn finish_after_timeout(&mut self) -> Result<Outcome> {
        if let Err(error) = self.try_write_report() {
            log::warn!("{error:#}");
        }
        self.tables.take_failure()?;
        Ok(Outcome::TimedOut)
    }
}

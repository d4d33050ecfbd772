//! The evaluator's loop, for as long as a directory holds one run. It passes each stage what it needs from the others.

use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Entry, Moved, Sharing, Storage, StorageHandle, stop_waiting, without_waiting};

use super::attempt::{self, Attempt, NewScore};
use super::cross_check::CrossCheck;
use super::error::CheckpointError;
use super::exporting::{ExportInputs, Exporter};
use super::failures::Failures;
use super::listing::Lister;
use super::outcome::{self, Outcome};
use super::reporting::Reporter;
use super::rollback;
use super::run_directory::{Listing, OpenedRun, RunDirectory, TrainerState};
use super::score_store::ScoreStore;
use super::scoring::Scorer;
use super::settings::Settings;
use super::sharing::{self, StepClaim, Team};
use super::tables::{Tables, WriteOutcome};
use super::target::TargetWatcher;
use super::waiting::Waiter;
use crate::progress::OnProgress;
use crate::run::backlog::{Action, Backlog, StepOutcome};
use crate::run::results::Row;
use crate::run::score::{Score, Status};
use crate::units::Step;

/// Where an evaluation reads, writes and prints.
#[derive(Clone, Copy)]
pub struct EvalIo<'a> {
    pub model_dir: &'a StorageHandle,
    /// The model directory again, unless `--output_dir` is given.
    pub output_dir: &'a StorageHandle,
    /// Called with each row: first those that were stored already, then each new one.
    pub on_row: &'a dyn Fn(Row),
    pub on_progress: OnProgress<'a>,
}

pub struct Evaluator<'a> {
    io: EvalIo<'a>,
    directory: Box<dyn RunDirectory>,
    lister: Lister,
    backlog: Backlog,
    failures: Failures,
    scorer: Scorer,
    scores: ScoreStore,
    tables: Tables,
    cross_check: CrossCheck,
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

enum ListOutcome {
    Listed,
    /// Listed, but another evaluator wrote the table meanwhile, perhaps without one of this one's rows.
    TableChanged,
    Failed,
    RunReplaced,
}

impl<'a> Evaluator<'a> {
    pub fn run(mut self) -> Result<Ended> {
        match self.follow() {
            Err(error) if error.is::<Moved>() => {
                self.note_run_is_gone();
                Ok(Ended::RunReplaced)
            }
            ended => ended,
        }
    }

    fn follow(&mut self) -> Result<Ended> {
        while !self.waiter.has_timed_out() {
            if self.lister.is_due() {
                match self.list()? {
                    ListOutcome::Listed => {}
                    ListOutcome::TableChanged => {
                        self.wait(Some(Instant::now()));
                        continue;
                    }
                    ListOutcome::Failed => {
                        self.wait(None);
                        continue;
                    }
                    ListOutcome::RunReplaced => return Ok(Ended::RunReplaced),
                }
            }
            let exits_when_idle = self.lister.exits_when_idle();
            match self.backlog.next(Instant::now(), exits_when_idle) {
                Action::Score(step) => self.work_on(step, |this, claimed_storage| this.score(step, claimed_storage))?,
                Action::GiveUp(step, status) => {
                    self.work_on(step, |this, claimed_storage| this.give_up(step, status, claimed_storage))?
                }
                // Never sleep or exit on a listing from before the last piece of work.
                Action::WaitUntil(_) | Action::Idle if !self.lister.is_fresh() => self.lister.mark_due(),
                Action::WaitUntil(time) => self.wait(Some(time)),
                Action::Idle if !exits_when_idle && self.directory.has_successor() => return Ok(Ended::RunReplaced),
                Action::Idle if !exits_when_idle => self.idle(),
                Action::Idle => match self.finish() {
                    Err(error) if self.take_finish_retry(&error) => self.lister.mark_due(),
                    outcome => return outcome.map(Ended::Exit),
                },
            }
        }
        self.finish_after_timeout().map(Ended::Exit)
    }

    /// Builds the stages, and gives them the scores that are stored already.
    pub fn new(io: EvalIo<'a>, settings: &Settings, opened: OpenedRun, waiter: &'a mut Waiter) -> Result<Self> {
        let OpenedRun { mut directory, scorer, conditions, basis, outdated, journal_steps_per_epoch } = opened;
        let output_settings = &settings.outputs;
        let mut team =
            settings.claim_duration.map(|term| Team::new(io.output_dir.clone(), &output_settings.names, term));
        let sharing = if team.is_some() { Sharing::Shared } else { Sharing::Alone };
        let mut scores = ScoreStore::open_locked(
            io.output_dir.clone(),
            output_settings,
            sharing,
            conditions,
            basis,
            scorer.coverage(),
        )?;
        let mut tables = Tables::new(io.output_dir.clone(), output_settings, sharing, scorer.is_partial());
        let claimed_storage = match &mut team {
            Some(team) => team.claim_outputs()?,
            None => io.output_dir.clone(),
        };
        scores.set_aside_if_wrong(&*claimed_storage, outdated)?;
        let mut target = TargetWatcher::new(io.model_dir.clone(), output_settings);
        let outcomes = scores.load(&*claimed_storage, |score| {
            tables.insert(score);
            target.insert(score);
        })?;
        for (&step, version) in outcomes.iter().filter_map(|(step, outcome)| Some((step, outcome.version?))) {
            directory.release(step, version);
        }

        log::info!("scoring {} with {scorer}", io.model_dir.locate(""));
        match scores.basis() {
            Some(basis) => basis.log(),
            None => log::info!("preprocessing: {}", scores.conditions().describe_method()),
        }
        if scorer.is_partial() {
            let table = tables.name();
            log::warn!("--eval_steps leaves images out, so the scores are marked partial and their rows go to {table}");
        }
        waiter.watch();
        waiter.reset_idle_timer();
        Ok(Self {
            io,
            directory,
            lister: Lister::new(&settings.watch, io.model_dir.pacing()),
            backlog: Backlog::new(settings.backlog, outcomes),
            failures: Failures::new(io.model_dir.clone(), settings.backlog.settle_time),
            cross_check: CrossCheck::default(),
            target,
            exporter: Exporter::new(output_settings, scorer.validation(), scorer.compute()),
            reporter: Reporter::new(
                io.model_dir.clone(),
                output_settings,
                scorer.validation(),
                journal_steps_per_epoch,
            ),
            scorer,
            scores,
            tables,
            team,
            waiter,
        })
    }

    /// Lists the directory for the backlog, and brings the tables up to date.
    fn list(&mut self) -> Result<ListOutcome> {
        let began = self.lister.begin();
        let (listing, _outage) = without_waiting(|| self.read_directory());
        let listing = match listing {
            Ok(Some(listing)) => listing,
            Ok(None) => {
                self.note_run_is_gone();
                return Ok(ListOutcome::RunReplaced);
            }
            Err(error) => {
                self.lister.note_failure(error)?;
                return Ok(ListOutcome::Failed);
            }
        };
        for step in self.team.as_mut().map(Team::take_changed_steps).unwrap_or_default() {
            if let Some(score) = self.scores.read_if_new(step)? {
                self.adopt(&score, listing.checkpoints.get(&step));
            }
        }
        self.lister.accept(listing, began, &mut self.backlog);
        if self.tables.write_after_listing(self.lister.first_pending(&self.backlog)) == WriteOutcome::TableChanged {
            self.lister.mark_due();
            return Ok(ListOutcome::TableChanged);
        }
        // With `--shared`, rows are abandoned just before the score that explains it is written.
        self.correct_statuses(&*self.io.output_dir.clone(), self.team.is_none())?;
        self.check_target_and_print_rows()?;
        Ok(ListOutcome::Listed)
    }

    fn note_run_is_gone(&mut self) {
        log::warn!("the run or its scores are no longer in {}; starting over", self.io.model_dir.locate(""));
        self.waiter.unwatch();
    }

    /// `None` if the run or its scores are gone.
    fn read_directory(&mut self) -> Result<Option<Listing>> {
        // Read the table, then the scores, then the checkpoints. That is the reverse of the order in which they are
        // written, so with `--shared` nothing refers to a file that was missed.
        self.tables.read()?;
        let scores_exist = match &mut self.team {
            Some(team) => team.list_scores(&self.scores)?,
            None => self.scores.folder_still_exists()?,
        };
        if scores_exist { self.directory.list() } else { Ok(None) }
    }

    /// Opens, scores and records one checkpoint. Its score is written through `claimed_storage`.
    fn score(&mut self, step: Step, claimed_storage: &dyn Storage) -> Result<()> {
        let began = Instant::now();
        let file = self.lister.checkpoints()[&step].clone();
        let Self { directory, scorer, scores, io, .. } = self;
        let (attempt, outage) =
            without_waiting(|| attempt::score(step, &file, &mut **directory, scorer, scores, io.on_progress));
        match outage.map_or(attempt, |outage| Err(CheckpointError::StorageFailed(outage.into()))) {
            Ok(Attempt::SameWeights(score)) => self.store_score(&score, claimed_storage),
            Ok(Attempt::Scored(mut new)) => {
                self.scores.place_in_lineage(&mut new.score);
                self.correct_statuses(claimed_storage, true)?;
                self.store_new_score(&new, claimed_storage)?;
                self.backlog.throttle_from(began);
                new.log(self.backlog.ready_count());
                self.cross_check.check(&new.score);
                self.check_target_and_print_rows()
            }
            Err(error) => {
                let is_news = !matches!(error, CheckpointError::StorageFailed(_) | CheckpointError::ConfigPending);
                self.failures.retry_or_fail(step, &file, error, self.lister.exits_when_idle(), &mut self.backlog)?;
                if is_news {
                    self.waiter.reset_idle_timer();
                } else if self.backlog.ready_count() == 0 {
                    self.waiter.check_timeout();
                }
                Ok(())
            }
        }
    }

    /// Marks the rows that a rollback has abandoned and, if it `may_restore`, those that are no longer so.
    fn correct_statuses(&mut self, claimed_storage: &dyn Storage, may_restore: bool) -> Result<()> {
        let mut corrected = rollback::corrected_scores(&self.scores, self.lister.checkpoints())?;
        corrected.retain(|score| may_restore || score.status == Status::Abandoned);
        if corrected.is_empty() {
            return Ok(());
        }
        rollback::announce(&corrected, claimed_storage, self.tables.name())?;
        for score in &corrected {
            self.scores.write(claimed_storage, score)?;
            self.notify_stages(score, self.scores.outcome_of(score));
        }
        self.tables.write_after_score();
        self.exporter.request_check();
        self.lister.mark_due();
        Ok(())
    }

    fn store_new_score(&mut self, new: &NewScore, claimed_storage: &dyn Storage) -> Result<()> {
        self.scores.replace_predictions(claimed_storage, new.score.step, new.predictions_file.as_deref())?;
        // The export comes before the score, because the score is what lets the trainer delete the checkpoint.
        let outputs = if self.scores.would_be_best(&new.score) { Some(self.take_output_storage()?) } else { None };
        // Waiting for the claim may have brought another evaluator's better score.
        if let Some(outputs) = &outputs
            && self.scores.would_be_best(&new.score)
        {
            self.reporter.write_mistakes(&**outputs, &new.score, &new.predictions)?;
            let (exporter, mut inputs) = self.exporter_with_inputs(&**outputs);
            exporter.export_new_best(&mut inputs, &new.score);
        }
        self.tables.append_event(&new.score)?;
        self.store_score(&new.score, claimed_storage)?;
        self.exporter.request_check();
        Ok(())
    }

    /// Records that a step gets no row.
    fn give_up(&mut self, step: Step, status: Status, claimed_storage: &dyn Storage) -> Result<()> {
        let file = self.lister.checkpoints().get(&step);
        if self.backlog.is_scored(step) {
            self.failures.keep_earlier_row(step, status, file, &mut self.backlog);
            return Ok(());
        }
        let reason = self.failures.explain(step, status, file);
        let blank = attempt::blank_score(step, file, &*self.directory, &self.scores);
        self.store_score(&Score { status, reason: Some(reason), ..blank }, claimed_storage)
    }

    /// The score reaches the disk before its row does.
    fn store_score(&mut self, score: &Score, claimed_storage: &dyn Storage) -> Result<()> {
        self.scores.write(claimed_storage, score)?;
        self.notify_stages(score, StepOutcome { status: score.status, version: score.file_version });
        self.tables.write_after_score();
        Ok(())
    }

    /// Learns of a score that another evaluator has written.
    fn adopt(&mut self, score: &Score, file: Option<&Entry>) {
        let outcome = sharing::merge_outcomes(self.backlog.outcome(score.step), self.scores.outcome_of(score), file);
        self.notify_stages(score, outcome);
        self.exporter.request_check();
    }

    /// Tells the other stages of a stored score.
    fn notify_stages(&mut self, score: &Score, outcome: StepOutcome) {
        self.backlog.set_outcome(score.step, outcome);
        if let Some(version) = outcome.version {
            self.directory.release(score.step, version);
        }
        self.failures.forget(score.step);
        self.tables.insert(score);
        self.target.insert(score);
        self.reporter.mark_stale();
        self.waiter.reset_idle_timer();
    }

    /// Prints the rows that are new in the table, and checks them against `--target`.
    fn check_target_and_print_rows(&mut self) -> Result<()> {
        let rows = self.tables.take_new_rows();
        self.target.check(self.tables.first_held_back_step(), &self.backlog, self.lister.trainer())?;
        for row in rows {
            (self.io.on_row)(row);
            self.reporter.mark_stale();
        }
        Ok(())
    }

    /// Does the work on one step. With `--shared` that happens under the step's claim, or not at all.
    fn work_on(&mut self, step: Step, work: impl FnOnce(&mut Self, &dyn Storage) -> Result<()>) -> Result<()> {
        let claim = match &mut self.team {
            Some(team) => team.claim_step(step, &mut self.scores)?,
            None => StepClaim::Granted(self.io.output_dir.clone()),
        };
        match claim {
            StepClaim::Granted(claimed_storage) => match (work(self, &*claimed_storage), &self.team) {
                (Err(error), Some(team)) if error.is::<LeaseLost>() => {
                    log::info!("leaving step {step}: {error}");
                    self.backlog.mark_claimed(step, team.retry_time());
                }
                (outcome, _) => outcome?,
            },
            StepClaim::Busy { retry_at } => {
                self.backlog.mark_claimed(step, retry_at);
                self.waiter.reset_idle_timer();
            }
            StepClaim::Done(score) => self.adopt(&score, self.lister.checkpoints().get(&step).cloned().as_ref()),
        }
        self.lister.mark_stale();
        self.write_report_if_due();
        Ok(())
    }

    /// The storage for the exports and the report. With `--shared`, this waits for the claim on them and lists again.
    fn take_output_storage(&mut self) -> Result<StorageHandle> {
        let Some(team) = &mut self.team else { return Ok(self.io.output_dir.clone()) };
        let claim = team.claim_outputs()?;
        self.catch_up_with_team()?;
        Ok(claim)
    }

    /// As [`Self::take_output_storage`], but `None` in place of waiting.
    fn try_take_output_storage(&mut self) -> Result<Option<StorageHandle>> {
        let Some(team) = &mut self.team else { return Ok(Some(self.io.output_dir.clone())) };
        let Some(claim) = team.try_claim_outputs()? else { return Ok(None) };
        self.catch_up_with_team()?;
        Ok(Some(claim))
    }

    /// Lists again, so that the outputs are not overwritten by an evaluator that knows fewer scores.
    fn catch_up_with_team(&mut self) -> Result<()> {
        match self.list()? {
            ListOutcome::Listed | ListOutcome::TableChanged => Ok(()),
            ListOutcome::Failed | ListOutcome::RunReplaced => bail!(LeaseLost(self.io.model_dir.locate(""))),
        }
    }

    fn exporter_with_inputs<'b>(&'b mut self, outputs: &'b dyn Storage) -> (&'b mut Exporter, ExportInputs<'b>) {
        let checkpoints = self.lister.checkpoints();
        (&mut self.exporter, ExportInputs { outputs, run: &mut *self.directory, checkpoints, scores: &self.scores })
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
        let Some(outputs) = self.try_take_output_storage()? else { return Ok(false) };
        self.write_report(&*outputs)?;
        Ok(true)
    }

    /// Writing it would wait through an outage, whatever `--eval_timeout` says.
    fn report_due_at(&self) -> Option<Instant> {
        self.reporter.due_at(&self.scores, self.lister.trainer()).filter(|_| !self.lister.is_failing())
    }

    fn write_report_if_due(&mut self) {
        let began = Instant::now();
        if self.report_due_at().is_some_and(|due| due <= began) {
            let outcome = self.try_write_report();
            self.reporter.schedule_next(began, outcome);
        }
    }

    /// Sleeps until the directory may have changed, or at most until the time given.
    fn wait(&mut self, until: Option<Instant>) {
        self.write_report_if_due();
        // Checkpoints that `--throttle_secs` holds back keep `--eval_timeout` from running out.
        if self.backlog.ready_count() > 0 && !self.lister.is_failing() {
            self.waiter.reset_idle_timer();
        }
        let report_due = self.report_due_at();
        self.waiter.wait(until.into_iter().chain(report_due).min(), self.lister.cost());
        self.lister.mark_due();
    }

    /// Everything is scored, but the run goes on.
    fn idle(&mut self) {
        if self.exporter.take_check_request()
            && let Err(error) = self.update_best_export()
        {
            self.exporter.note_failure(&error);
        }
        self.scorer.compute().release_memory();
        self.waiter.announce_idle(self.lister.trainer());
        self.wait(None);
    }

    fn update_best_export(&mut self) -> Result<()> {
        let outputs = self.take_output_storage()?;
        let (exporter, mut inputs) = self.exporter_with_inputs(&*outputs);
        exporter.update_best(&mut inputs)
    }

    /// Everything is scored and no more will come, so all the outputs are brought up to date.
    fn finish(&mut self) -> Result<Outcome> {
        self.tables.ensure_last_write_succeeded()?;
        if let Some(team) = &self.team {
            team.remove_leftover_claims(&self.backlog)?;
        }
        let outputs = self.take_output_storage()?;
        let trainer = self.lister.trainer();
        let last_step = self.lister.last_step(&self.backlog);
        let (exporter, mut inputs) = self.exporter_with_inputs(&*outputs);
        exporter.update_best(&mut inputs)?;
        if trainer == TrainerState::Finished {
            exporter.update_final(&mut inputs, last_step)?;
        }
        self.write_report(&*outputs)?;

        let summary = outcome::summary(&self.backlog, self.scores.points().len());
        if self.lister.has_parent_trainer_died() {
            bail!("the trainer ended before its last step; {summary}");
        }
        log::info!("{summary}; the results are in {}", self.io.output_dir.locate(self.tables.name()));
        Ok(outcome::conclude(&self.backlog, trainer, self.target.missed()))
    }

    /// Whether to call `finish` again, because it only lost its claim to another evaluator. The retries are counted.
    fn take_finish_retry(&mut self, error: &anyhow::Error) -> bool {
        error.is::<LeaseLost>() && self.team.as_mut().is_some_and(Team::allow_another_finish)
    }

    fn finish_after_timeout(&mut self) -> Result<Outcome> {
        stop_waiting();
        if let Err(error) = self.try_write_report() {
            log::warn!("{error:#}");
        }
        // With `--shared`, another evaluator may still write the table.
        if self.team.is_none() {
            self.tables.ensure_last_write_succeeded()?;
        }
        Ok(Outcome::TimedOut)
    }
}

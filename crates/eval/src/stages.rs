//! One checkpoint's way: list, score, confirm, record, and tell the outputs.
//!
//! Nothing here waits, or takes a claim. A method that writes is given the storage to write through.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::conditions::ScoredBy;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_report::Criteria;
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_storage::{Entry, Sharing, Storage, StorageHandle, without_waiting};

use crate::attempt::{self, Attempt, NewScore};
use crate::averages::{Averages, Workbench};
use crate::backlog::{Backlog, StepOutcome};
use crate::confirmation::{Confirmation, Outlook};
use crate::failures::Failures;
use crate::goals;
use crate::kept_logits::{self, KeptLogits};
use crate::listing::Lister;
use crate::look_ahead::look_ahead;
use crate::outcome::{self, Outcome};
use crate::outputs::{self, OutputContext, Outputs, TableChanged, When};
use crate::releasing::Releaser;
use crate::run_directory::{OpenedRun, Run};
use crate::score_store::ScoreStore;
use crate::scoring::Scorer;
use crate::settings::Settings;
use crate::terms::Terms;
use crate::tick::StartOver;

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

#[derive(Clone, Copy)]
pub enum Task {
    Score,
    /// Record that the step gets no row, for this reason.
    GiveUp(Status),
}

#[derive(PartialEq)]
pub enum ListOutcome {
    Listed,
    /// Listed, but another evaluator wrote the table meanwhile, perhaps without one of this one's rows.
    TableChanged,
    Failed,
}

pub struct Stages<'a> {
    settings: &'a Settings,
    model_dir: StorageHandle,
    output_dir: StorageHandle,
    on_progress: OnProgress<'a>,
    criteria: Criteria,
    run: Run,
    lister: Lister,
    backlog: Backlog,
    failures: Failures,
    scorer: Scorer,
    scores: ScoreStore,
    logits: KeptLogits,
    outputs: Outputs<'a>,
    confirmation: Confirmation,
    averages: Averages,
    releaser: Releaser,
    /// Whether anything has happened that restarts `--eval_timeout`.
    has_news: bool,
}

impl<'a> Stages<'a> {
    /// `output_dir` is that of `io`, as far as the outputs have their usual names.
    pub fn new(io: EvalIo<'a>, output_dir: &StorageHandle, settings: &'a Settings, opened: OpenedRun) -> Result<Self> {
        let (model_dir, criteria) = (io.model_dir, goals::for_run(settings, &opened.scorer)?);
        let problem = opened.scorer.problem();
        let decides_pruning = !settings.run.is_named() && output_dir.locate("") == model_dir.locate("");
        Ok(Self {
            averages: Averages::new(&settings.outputs, problem, criteria.best_metric(problem)),
            releaser: Releaser::new(opened.journal_steps_per_epoch.is_some() && decides_pruning),
            settings,
            model_dir: model_dir.clone(),
            output_dir: output_dir.clone(),
            on_progress: io.on_progress,
            lister: Lister::new(&settings.watch, model_dir.pacing()),
            backlog: Backlog::new(settings.backlog),
            failures: Failures::new(model_dir.clone(), settings.backlog.settle_time),
            scores: ScoreStore::open_locked(output_dir.clone(), settings, &opened, criteria.best_metric(problem))?,
            logits: KeptLogits::new(&settings.outputs.names),
            outputs: Outputs::new(settings, &opened, io.on_row),
            criteria,
            run: opened.run,
            scorer: opened.scorer,
            confirmation: Confirmation::new(opened.terms.checks),
            has_news: true,
        })
    }

    /// Takes in the scores that are stored already. Those that do not belong are set aside through `storage`.
    pub fn load(&mut self, storage: &dyn Storage) -> Result<()> {
        let conditions = self.scores.terms.conditions.clone();
        kept_logits::slice_again(storage, &self.settings.outputs.names, &conditions, &self.scorer)?;
        let visit = |score: &Score| {
            self.outputs.insert(score);
            self.averages.insert(score);
            self.confirmation.insert(score, score.conditions == conditions);
        };
        for (step, outcome) in self.scores.load(storage, visit)? {
            self.set_outcome(step, outcome);
        }
        self.averages.load(storage, &conditions)?;
        self.release()?;
        log::info!("scoring {} with {}", self.model_dir.locate(""), self.scorer);
        match &self.scores.terms.basis {
            // The line before has said all there is.
            Some(_) if self.scorer.scored_by() == ScoredBy::Trainer => {}
            Some(basis) => basis.log(),
            None => log::info!("preprocessing: {}", self.scores.terms.conditions.describe_method()),
        }
        goals::explain(&self.criteria, self.scorer.problem(), self.scores.points(), &self.table_name());
        if self.scorer.is_partial() {
            let table = self.table_name();
            log::warn!("--eval_steps leaves images out, so the scores are marked partial and their rows go to {table}");
        }
        Ok(())
    }

    /// Lists the directory for the backlog, and brings the table up to date. `changed_scores` gives the steps whose
    /// scores others may have written, or `None` if the scores are gone. `may_restore` is for [`Self::correct_statuses`].
    pub fn list(
        &mut self,
        changed_scores: impl FnOnce(&ScoreStore) -> Result<Option<BTreeSet<Step>>>,
        may_restore: bool,
    ) -> Result<ListOutcome> {
        let began = self.lister.begin();
        // Read the table, then the scores, then the checkpoints. That is the reverse of the order in which they are
        // written, so nothing refers to a file that was missed.
        let (found, _outage) = without_waiting(|| {
            self.outputs.before_listing(&*self.output_dir)?;
            let Some(changed) = changed_scores(&self.scores)? else { return Ok(None) };
            Ok(self.run.directory.list()?.map(|listing| (changed, listing)))
        });
        let (changed, listing) = match found {
            Ok(found) => found.ok_or(StartOver::RunIsGone)?,
            Err(error) => return self.lister.note_failure(error).map(|()| ListOutcome::Failed),
        };
        for step in changed {
            self.adopt_if_new(step, listing.checkpoints.get(&step))?;
        }
        self.lister.accept(listing, began, &mut self.backlog);
        self.release()?;
        let storage = self.output_dir.clone();
        self.write_outputs(When::AtOnce, &*storage)?;
        self.review(self.outlook(0))?;
        match self.write_outputs(When::AfterListing, &*storage) {
            Err(error) if error.is::<TableChanged>() => {
                self.lister.mark_due();
                return Ok(ListOutcome::TableChanged);
            }
            outcome => outcome?,
        }
        self.correct_statuses(&*storage, may_restore)?;
        self.write_outputs(When::AfterTable, &*storage)?;
        Ok(ListOutcome::Listed)
    }

    /// Takes in the step's stored score if another evaluator has written one, and says whether it has.
    pub fn adopt_if_new(&mut self, step: Step, file: Option<&Entry>) -> Result<bool> {
        let Some(score) = self.scores.read_if_new(step)? else { return Ok(false) };
        let outcome = self.backlog.merged_outcome(step, self.scores.outcome_of(&score), file.map(|file| file.version));
        self.take_in(&score, outcome);
        Ok(true)
    }

    /// Leaves a step to another evaluator for a while.
    pub fn leave(&mut self, step: Step, until: Instant) {
        self.backlog.mark_claimed(step, until);
        self.has_news = true;
    }

    /// A new score is returned, and is still to be given to [`Self::record_new`]. Any other result is recorded here.
    pub fn work_on(&mut self, step: Step, task: Task, storage: &dyn Storage) -> Result<Option<Box<NewScore>>> {
        match task {
            Task::Score => self.score(step, storage),
            Task::GiveUp(status) => self.give_up(step, status, storage).map(|()| None),
        }
    }

    fn score(&mut self, step: Step, storage: &dyn Storage) -> Result<Option<Box<NewScore>>> {
        let data = &self.scores.terms.conditions.data;
        if let Some(terms) = without_waiting(|| self.run.match_again(&mut self.scorer, data)).0? {
            // Earlier checkpoints may now need scoring first.
            return self.change_terms(terms, storage).map(|()| None);
        }
        let file = self.lister.checkpoints()[&step].clone();
        let Self { run, scorer, scores, confirmation, on_progress, backlog, .. } = self;
        if scores.points().is_empty() && confirmation.wants_a_look_ahead() {
            without_waiting(|| look_ahead(step, &backlog.new_after(step), run, scorer, confirmation, *on_progress));
        }
        let (attempt, outage) =
            without_waiting(|| attempt::score(step, &file, run, scorer, scores, confirmation, *on_progress));
        match outage.map_or(attempt, |outage| Err(CheckpointError::StorageFailed(outage.into()))) {
            Ok(Attempt::Scored(mut new)) => {
                self.place(&mut new.score, storage)?;
                let earlier = self.confirmation.judge_new(&mut new.score, self.outlook(1));
                self.confirm(earlier)?;
                return Ok(Some(new));
            }
            Ok(Attempt::RowAgain(mut new)) => return self.place(&mut new.score, storage).map(|()| Some(new)),
            Ok(Attempt::SameWeights(score)) => self.record(&[(&score, StepOutcome::of(&score))], storage)?,
            Err(error) => {
                self.has_news |= !matches!(error, CheckpointError::StorageFailed(_) | CheckpointError::ConfigPending);
                self.failures.retry_or_fail(step, &file, error, self.lister.exits_when_idle(), &mut self.backlog)?;
            }
        }
        Ok(None)
    }

    /// Marks a new score if it is from before a rollback, and the others if it shows one.
    fn place(&mut self, score: &mut Score, storage: &dyn Storage) -> Result<()> {
        self.ensure_same_run(score)?;
        self.scores.lineage.place(score);
        self.correct_statuses(storage, true)
    }

    fn change_terms(&mut self, terms: Terms, storage: &dyn Storage) -> Result<()> {
        terms.basis.iter().for_each(|basis| basis.log());
        self.confirmation = Confirmation::new(terms.checks.clone());
        let conditions = terms.conditions.clone();
        let visit = |score: &Score| self.confirmation.insert(score, score.conditions == conditions);
        for (step, outcome) in self.scores.change_terms(terms, storage, visit)? {
            self.set_outcome(step, outcome);
        }
        self.lister.mark_due();
        self.averages.set_aside(storage)
    }

    /// `in_hand` is how many of the checkpoints that are ready are being worked on.
    fn outlook(&self, in_hand: usize) -> Outlook {
        if self.backlog.ready_count() > in_hand { Outlook::Busy } else { Outlook::Idle }
    }

    /// Confirms the scores that can be, and logs why the others are not. Says whether it has confirmed any.
    pub fn review(&mut self, outlook: Outlook) -> Result<bool> {
        let has_confirmed = self.confirm(self.confirmation.confirmed(outlook))?;
        self.confirmation.explain(outlook);
        Ok(has_confirmed)
    }

    fn confirm(&mut self, mut steps: Vec<Step>) -> Result<bool> {
        steps.retain(|&step| self.backlog.is_settled(step));
        let confirmed = self.scores.as_confirmed(&steps)?;
        // Evaluators that share the outputs write them only under a claim, and so catch up later.
        let new_best = self.scores.new_best_among(&confirmed).filter(|_| self.settings.sharing() == Sharing::Alone);
        let storage = self.output_dir.clone();
        for score in &confirmed {
            let file = self.lister.checkpoints().get(&score.step).cloned();
            if new_best == Some(score.step) {
                let new = attempt::recall(score, &*storage);
                let (outputs, mut context) = self.outputs_with_context(&*storage);
                outputs.before_score(&new, &mut context)?;
            }
            let outcome =
                self.backlog.merged_outcome(score.step, self.scores.outcome_of(score), file.map(|it| it.version));
            self.record(&[(score, outcome)], &*storage)?;
            log::info!("epoch {} is confirmed", format_epoch(score.epoch));
        }
        Ok(!confirmed.is_empty())
    }

    /// Fails if a new score is not of the run that the table has: a new one has begun, or a second trainer saved it.
    fn ensure_same_run(&mut self, score: &Score) -> Result<()> {
        let directory = &mut self.run.directory;
        let later_files = directory.later_files(score.step).unwrap_or_default();
        if self.scores.lineage.goes_back_to_the_start(score, &later_files) && directory.begin_again(score.step)? {
            bail!(StartOver::NewerRun);
        }
        let is_abandoned = |step| self.backlog.outcome(step).is_some_and(|outcome| outcome.status == Status::Abandoned);
        directory.ensure_one_trainer(score.step, &is_abandoned)
    }

    fn give_up(&mut self, step: Step, status: Status, storage: &dyn Storage) -> Result<()> {
        let file = self.lister.checkpoints().get(&step);
        if self.backlog.is_scored(step) {
            self.failures.keep_earlier_row(step, status, file, &mut self.backlog);
            return Ok(());
        }
        let reason = Some(self.failures.explain(step, status, file));
        let score = Score { status, reason, ..attempt::blank_score(step, file, &self.run, &self.scores) };
        self.record(&[(&score, StepOutcome::of(&score))], storage)
    }

    /// The score comes after all that needs its checkpoint, because it is what lets the trainer delete that.
    pub fn record_new(
        &mut self,
        new: &mut NewScore,
        storage: &dyn Storage,
        output_storage: &dyn Storage,
    ) -> Result<()> {
        let checkpoint_bytes = self.lister.checkpoints().get(&new.score.step).map_or(0, |file| file.size);
        self.logits.keep(storage, new, checkpoint_bytes)?;
        self.scores.replace_predictions(storage, new.score.step, new.predictions_file.as_deref())?;
        let (outputs, mut context) = self.outputs_with_context(output_storage);
        outputs.before_score(new, &mut context)?;
        self.record(&[(&new.score, StepOutcome::of(&new.score))], storage)?;
        self.backlog.throttle_from(new.began);
        new.log(&self.criteria.leading_metrics(self.scorer.problem()), self.backlog.ready_count());
        self.review(self.outlook(0))?;
        self.write_outputs(When::AfterTable, &*self.output_dir.clone())
    }

    /// Marks the rows that a rollback has abandoned and, if it `may_restore`, those that are no longer so.
    fn correct_statuses(&mut self, storage: &dyn Storage, may_restore: bool) -> Result<()> {
        let mut corrected = self.scores.corrections(self.lister.checkpoints())?;
        corrected.retain(|score| may_restore || score.status == Status::Abandoned);
        if corrected.is_empty() {
            return Ok(());
        }
        outputs::announce_rollback(&corrected, storage, &self.table_name())?;
        self.lister.mark_due();
        self.record(&Vec::from_iter(corrected.iter().map(|score| (score, self.scores.outcome_of(score)))), storage)
    }

    /// The only writer of scores. Each reaches the disk before its row does.
    fn record(&mut self, scores: &[(&Score, StepOutcome)], storage: &dyn Storage) -> Result<()> {
        for &(score, outcome) in scores {
            self.scores.write(storage, score)?;
            self.take_in(score, outcome);
        }
        self.release()?;
        self.write_outputs(When::AtOnce, &*self.output_dir.clone())
    }

    fn take_in(&mut self, score: &Score, outcome: StepOutcome) {
        self.set_outcome(score.step, outcome);
        self.outputs.insert(score);
        self.averages.insert(score);
        self.confirmation.insert(score, score.conditions == self.scores.terms.conditions);
        // Such a row would not stand with rows that are scored in another way.
        if score.status == Status::Scored && !score.has_trainers_top1() {
            self.run.matcher = None;
        }
    }

    fn set_outcome(&mut self, step: Step, outcome: StepOutcome) {
        self.backlog.set_outcome(step, outcome);
        if let Some(version) = outcome.version.filter(|_| outcome.status != Status::Unconfirmed) {
            self.releaser.note_scored(step, version);
        }
        self.failures.forget(step);
        self.has_news = true;
    }

    fn release(&mut self) -> Result<()> {
        let needed = self.averages.needed(self.lister.first_pending(&self.backlog));
        self.releaser.keep_only(needed, &mut *self.run.directory, &*self.output_dir)
    }

    pub fn has_averages_to_update(&self) -> bool {
        self.averages.has_work(self.lister.first_pending(&self.backlog))
    }

    /// Takes in the means that other evaluators have stored.
    pub fn load_averages(&mut self, storage: &dyn Storage) -> Result<()> {
        self.averages.load(storage, &self.scores.terms.conditions)
    }

    /// Makes at most one mean.
    pub fn update_averages(&mut self, storage: &dyn Storage) -> Result<()> {
        let Self { run, scorer, lister, on_progress, .. } = self;
        let bench =
            Workbench { run, scorer, checkpoints: lister.checkpoints(), outputs: storage, on_progress: *on_progress };
        let own = (&self.settings.outputs.names, &self.scores.terms.conditions);
        self.averages.work(bench, own, lister.first_pending(&self.backlog), storage)?;
        self.outputs.mark_stale();
        self.has_news = true;
        self.release()
    }

    /// Everything is scored and no more will come, so all the outputs are brought up to date.
    pub fn finish(&mut self, output_storage: &dyn Storage) -> Result<Outcome> {
        for when in [When::AtOnce, When::AfterListing, When::Idle, When::Throttled] {
            self.finish_outputs(when, output_storage)?;
        }
        self.close_outputs();
        self.averages.write_table(output_storage)?;
        if self.lister.trainer() == TrainerState::Finished {
            self.releaser.keep_only(None, &mut *self.run.directory, &*self.output_dir)?;
        }
        let points = self.scores.points();
        let summary = outcome::summary(&self.backlog, points.len());
        if self.lister.has_parent_trainer_died() {
            bail!("the trainer ended before its last step; {summary}");
        }
        log::info!("{summary}; the results are in {}", self.output_dir.locate(&self.table_name()));
        self.explain_unconfirmed();
        let target = self.settings.outputs.criteria.target;
        let missed_target = target.filter(|&target| !points.values().any(|point| point.meets(target)));
        let outcome = outcome::conclude(&self.backlog, self.lister.trainer(), missed_target);
        Ok(if self.averages.has_failed() { Outcome::Incomplete } else { outcome })
    }

    /// For the end of the log. Says whether any score is unconfirmed.
    pub fn explain_unconfirmed(&self) -> bool {
        let table = self.output_dir.locate(&self.settings.outputs.names.unconfirmed_results());
        outcome::explain_unconfirmed(&self.backlog, &table, &self.confirmation)
    }

    pub fn write_outputs(&mut self, when: When, storage: &dyn Storage) -> Result<()> {
        let (outputs, mut context) = self.outputs_with_context(storage);
        outputs.write(when, &mut context)
    }

    /// The last write, for which any failure is an error.
    pub fn finish_outputs(&mut self, when: When, storage: &dyn Storage) -> Result<()> {
        let (outputs, context) = self.outputs_with_context(storage);
        outputs.write(when, &mut OutputContext { is_ending: true, ..context })
    }

    /// For when the evaluator exits next.
    pub fn close_outputs(&mut self) {
        let storage = self.output_dir.clone();
        let (outputs, mut context) = self.outputs_with_context(&*storage);
        outputs.close(&mut context);
    }

    /// None is due while listings fail, since a write would wait through an outage whatever `--eval_timeout` says.
    pub fn outputs_due_at(&self, when: When) -> Option<Instant> {
        self.outputs.due_at(when).filter(|_| !self.lister.is_failing())
    }

    pub fn postpone_outputs(&mut self, when: When, error: &anyhow::Error) {
        self.outputs.postpone(when, error);
    }

    fn outputs_with_context<'b>(&'b mut self, storage: &'b dyn Storage) -> (&'b mut Outputs<'a>, OutputContext<'b>) {
        let context = OutputContext {
            storage,
            model_dir: &*self.model_dir,
            settings: &self.settings.outputs,
            criteria: &self.criteria,
            scorer: &self.scorer,
            run: &mut self.run,
            lister: &self.lister,
            backlog: &self.backlog,
            scores: &self.scores,
            averages: &self.averages,
            held_back_from: self.outputs.held_back_from(),
            is_ending: false,
        };
        (&mut self.outputs, context)
    }

    /// The file that this evaluator's rows go to.
    fn table_name(&self) -> String {
        let names = &self.settings.outputs.names;
        if self.scorer.is_partial() { names.partial_results() } else { names.results() }
    }

    /// As against a command's doing so, or the trainer's.
    pub fn runs_networks(&self) -> bool {
        self.settings.scoring.command.is_none() && self.scorer.scored_by() != ScoredBy::Trainer
    }

    pub fn release_memory(&self) {
        self.scorer.device().release_memory();
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub fn model_dir(&self) -> &StorageHandle {
        &self.model_dir
    }

    pub fn output_dir(&self) -> &StorageHandle {
        &self.output_dir
    }

    pub fn lister(&self) -> &Lister {
        &self.lister
    }

    pub fn lister_mut(&mut self) -> &mut Lister {
        &mut self.lister
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn scores(&self) -> &ScoreStore {
        &self.scores
    }
}

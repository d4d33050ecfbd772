//! The recording stage: the files in `eval/scores/`, from which every other output is derived.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use dawnwatch_core::run::check::Agreement;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::lineage::{self, Lineage};
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_metrics::Metric;
use dawnwatch_report::{Point, best};
use dawnwatch_storage::{Entry, Lock, LockAttempt, Storage, StorageHandle};

use crate::backlog::StepOutcome;
use crate::run_directory::OpenedRun;
use crate::scoring::Coverage;
use crate::settings::Settings;
use crate::terms::Terms;
use crate::tick::StartOver;

#[derive(Debug, thiserror::Error)]
#[error(
    "another evaluator ({holder}) is writing {table}; stop it, give both --shared, or give this one an --eval_name or \
     --output_dir"
)]
pub struct AnotherEvaluator {
    holder: String,
    table: String,
}

/// Tells one score of a step from another.
#[derive(Clone, Copy, PartialEq)]
struct ScoreId {
    evaluated_at: WallTime,
    file_version: Option<u64>,
    status: Status,
}

impl ScoreId {
    fn of(score: &Score) -> Self {
        Self { evaluated_at: score.evaluated_at, file_version: score.file_version, status: score.status }
    }
}

pub struct ScoreStore {
    storage: StorageHandle,
    names: EvalNames,
    clock: Clock,
    best_metric: Metric,
    pub terms: Terms,
    rescore: bool,
    coverage: Coverage,
    /// Every score of this run that has been read or written.
    known: BTreeMap<Step, ScoreId>,
    /// The scores that cover every validation image.
    points: BTreeMap<Step, Point>,
    /// The best of those.
    best: Option<Point>,
    pub lineage: Lineage,
    /// The epochs of the checkpoints that got no row.
    unscored_epochs: BTreeMap<Step, f64>,
    _lock: Lock,
}

impl ScoreStore {
    /// Fails if another evaluator is writing the same files.
    pub fn open_locked(
        storage: StorageHandle,
        settings: &Settings,
        run: &OpenedRun,
        best_metric: Metric,
    ) -> Result<Self> {
        let (sharing, rescore, settings) = (settings.sharing(), settings.run.rescore, &settings.outputs);
        let lock = match storage.lock(&settings.names.lock(), sharing)? {
            LockAttempt::Granted(lock) => lock,
            LockAttempt::Refused(holder) => {
                bail!(AnotherEvaluator { holder, table: storage.locate(&settings.names.results()) })
            }
        };
        Ok(Self {
            storage,
            names: settings.names.clone(),
            clock: settings.clock,
            best_metric,
            terms: run.terms.clone(),
            rescore,
            coverage: run.scorer.coverage(),
            known: BTreeMap::new(),
            points: BTreeMap::new(),
            best: None,
            lineage: Lineage::default(),
            unscored_epochs: BTreeMap::new(),
            _lock: lock,
        })
    }

    /// `--rescore` sets this run's scores aside if they were scored in another way, or do not fit the run.
    fn set_aside_if_wrong(&self, claimed_storage: &dyn Storage) -> Result<()> {
        if !self.rescore {
            return Ok(());
        }
        for step in Score::steps(&*self.storage, &self.names)? {
            let Some(score) = self.read(step)?.filter(|score| score.conditions.run_id == self.terms.conditions.run_id)
            else {
                continue;
            };
            if let Some(difference) = self.terms.difference(&score) {
                let kept = self.storage.locate(&names::set_aside(claimed_storage, &self.names.folder())?);
                log::warn!(
                    "the earlier rows are set aside in {kept}, and the checkpoints that are left are scored again, because \
                     they were scored {difference}"
                );
                return Ok(());
            }
        }
        log::info!("no row was scored in another way, so --rescore sets none aside");
        Ok(())
    }

    /// Reads this run's stored scores, and passes each to `visit`. Others are set aside through `claimed_storage`.
    pub fn load(
        &mut self,
        claimed_storage: &dyn Storage,
        mut visit: impl FnMut(&Score),
    ) -> Result<BTreeMap<Step, StepOutcome>> {
        self.set_aside_if_wrong(claimed_storage)?;
        let mut outcomes = BTreeMap::new();
        let mut has_other_run = false;
        for step in Score::steps(&*self.storage, &self.names)? {
            let Some(mut score) = self.read(step)? else { continue };
            if score.conditions.run_id != self.terms.conditions.run_id {
                has_other_run = true;
                continue;
            }
            if self.terms.may_supersede(&score) && self.was_contradicted(&score.conditions)? {
                score.superseded = true;
                score.write(claimed_storage, &self.names)?;
            }
            self.check_conditions(&score)?;
            self.remember(&score);
            visit(&score);
            outcomes.insert(step, self.outcome_on_new_terms(&score));
        }
        // If this run has scores too, the other run's are ignored: a paused evaluator wrote them late.
        if has_other_run && outcomes.is_empty() {
            let kept = self.storage.locate(&names::set_aside(claimed_storage, &self.names.folder())?);
            log::warn!("the directory holds a new run; the earlier run's scores are kept in {kept}");
        }
        Ok(outcomes)
    }

    /// Goes on under a match's terms, and passes each stored score to `visit` again.
    pub fn change_terms(
        &mut self,
        terms: Terms,
        claimed_storage: &dyn Storage,
        mut visit: impl FnMut(&Score),
    ) -> Result<BTreeMap<Step, StepOutcome>> {
        self.terms = terms;
        let mut outcomes = BTreeMap::new();
        for &step in self.known.keys() {
            let Some(mut score) = self.read(step)? else { continue };
            if self.terms.may_supersede(&score) {
                score.superseded = true;
                score.write(claimed_storage, &self.names)?;
            }
            visit(&score);
            if self.terms.outdate(&score) {
                outcomes.insert(step, self.outcome_on_new_terms(&score));
            }
        }
        Ok(outcomes)
    }

    /// A corrupt checkpoint gets another try, and so does one that was scored in another way than the table's.
    fn outcome_on_new_terms(&self, score: &Score) -> StepOutcome {
        let is_outdated = self.terms.outdate(score);
        let outcome = self.outcome_of(score);
        StepOutcome { version: outcome.version.filter(|_| !is_outdated && score.status != Status::Corrupt), ..outcome }
    }

    /// Whether the trainer's own number contradicts a score that was made under these conditions.
    fn was_contradicted(&self, conditions: &Conditions) -> Result<bool> {
        for step in Score::steps(&*self.storage, &self.names)?.into_iter().rev() {
            let check = self.read(step)?.filter(|score| score.conditions == *conditions).and_then(|score| score.check);
            if check.and_then(|check| check.accuracy()) == Some(Agreement::Different) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The step's score, if another evaluator has written one that this one has not seen.
    pub fn read_if_new(&mut self, step: Step) -> Result<Option<Score>> {
        let Some(score) = self.read(step)? else { return Ok(None) };
        let is_known = self.known.get(&step) == Some(&ScoreId::of(&score));
        if is_known || score.conditions.run_id != self.terms.conditions.run_id {
            return Ok(None);
        }
        if self.terms.lack_match_of(&score) {
            bail!(StartOver::Matched);
        }
        self.check_conditions(&score)?;
        self.remember(&score);
        Ok(Some(score))
    }

    pub fn read(&self, step: Step) -> Result<Option<Score>> {
        Score::read(&*self.storage, &self.names, step)
    }

    /// `None` if another evaluator has just changed it.
    fn read_as_known(&self, step: Step) -> Result<Option<Score>> {
        Ok(self.read(step)?.filter(|score| self.known.get(&step) == Some(&ScoreId::of(score))))
    }

    /// The step's score, if it has been scored before and that still counts.
    pub fn earlier_score(&self, step: Step) -> Result<Option<Score>> {
        if !self.known.contains_key(&step) {
            return Ok(None);
        }
        Ok(self.read(step)?.filter(lineage::may_be_same_save))
    }

    pub fn write(&mut self, claimed_storage: &dyn Storage, score: &Score) -> Result<()> {
        score.write(claimed_storage, &self.names)?;
        self.remember(score);
        Ok(())
    }

    /// Without new predictions the old ones are deleted, since they may be from other weights.
    pub fn replace_predictions(&self, claimed_storage: &dyn Storage, step: Step, content: Option<&[u8]>) -> Result<()> {
        let name = self.names.predictions(step);
        match content {
            Some(content) => claimed_storage.publish(&name, content),
            None if self.known.contains_key(&step) => claimed_storage.delete(&name),
            None => Ok(()),
        }
    }

    fn remember(&mut self, score: &Score) {
        self.known.insert(score.step, ScoreId::of(score));
        self.lineage.insert(score);
        if score.has_counts() && score.status != Status::Unconfirmed {
            self.unscored_epochs.remove(&score.step);
        } else {
            self.unscored_epochs.insert(score.step, score.epoch);
        }
        self.best = self.best_with(score);
        if score.covers_all_images() {
            self.points.insert(score.step, Point::of(score, self.clock));
        } else {
            self.points.remove(&score.step);
        }
    }

    /// Refuses to put rows that were scored in different ways into one table.
    fn check_conditions(&self, score: &Score) -> Result<()> {
        ensure!(
            score.averaged.is_empty(),
            "{} is written by --average; give this evaluation another --eval_name",
            self.storage.locate(&self.names.results())
        );
        let may_stay = score.superseded && self.terms.checks.is_comparable;
        let Some(difference) = self.terms.difference(score).filter(|_| !may_stay) else { return Ok(()) };
        bail!(
            "the rows of {} were scored {difference}\nGive the flags that they were scored with. Or add --rescore to set them \
             aside and score everything again, or give this evaluation its own --eval_name",
            self.storage.locate(&self.names.results())
        )
    }

    /// Whether a stored score has all that is asked for now: the images, slices, logits and predictions.
    pub fn covers_request(&self, score: &Score) -> bool {
        if !score.status.is_counted() {
            return true;
        }
        let (tally, is_there) = (&score.tally, |name: String| matches!(self.storage.stat(&name), Ok(Some(_))));
        let has_images = !tally.partial || tally.images + tally.bad_images == self.coverage.images;
        let has_slices = self.coverage.sliced_by.is_none() || self.coverage.sliced_by == tally.sliced_by;
        let has_predictions = || score.predictions_saved && is_there(self.names.predictions(score.step));
        let has_logits = !(self.rescore && self.coverage.has_logits) || score.logits().is_some_and(is_there);
        has_images && has_slices && has_logits && (!self.coverage.predictions || has_predictions())
    }

    /// What the backlog needs to know of a stored score.
    pub fn outcome_of(&self, score: &Score) -> StepOutcome {
        let version = if self.covers_request(score) { score.file_version } else { None };
        StepOutcome { status: score.status, version }
    }

    /// False once someone has removed the folder, which is how one asks for everything to be scored again. A score that
    /// was being written may have made it again, so the first one is looked for.
    pub fn folder_still_exists(&self) -> Result<bool> {
        let Some(&first) = self.known.keys().next() else { return Ok(true) };
        Ok(self.storage.stat(&self.names.score(first))?.is_some())
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.known.keys()
    }

    pub fn unscored_epochs(&self) -> Vec<f64> {
        self.unscored_epochs.values().copied().collect()
    }

    /// The scores that have a row in `results.tsv`.
    pub fn points(&self) -> &BTreeMap<Step, Point> {
        &self.points
    }

    /// The best by `--best_metric` among the steps that `is_eligible`.
    pub fn best_step(&self, is_eligible: impl Fn(Step) -> bool) -> Option<Step> {
        let eligible = self.points.iter().filter(|(step, _)| is_eligible(**step));
        best(eligible.map(|(_, point)| point), self.best_metric)?.step
    }

    /// For a score that is not stored yet.
    pub fn would_be_best(&self, score: &Score) -> bool {
        self.best_with(score).is_some_and(|best| best.step == Some(score.step))
    }

    /// The step of the one that would be the best, of scores that are not stored yet.
    pub fn new_best_among(&self, scores: &[Score]) -> Option<Step> {
        let rivals = scores.iter().filter(|score| self.would_be_best(score));
        best(&Vec::from_iter(rivals.map(|score| Point::of(score, self.clock))), self.best_metric)?.step
    }

    /// These steps' unconfirmed scores, as they are to be stored once they are confirmed.
    pub fn as_confirmed(&self, steps: &[Step]) -> Result<Vec<Score>> {
        let mut confirmed = Vec::new();
        for &step in steps {
            let stored = self.read_as_known(step)?.filter(|score| score.status == Status::Unconfirmed);
            confirmed.extend(stored.map(|score| Score { basis: self.terms.stored_basis(), ..score.with_doubt(None) }));
        }
        Ok(confirmed)
    }

    /// The best point once this score has replaced any other of its step.
    fn best_with(&self, score: &Score) -> Option<Point> {
        let step = Some(score.step);
        let mut rivals: Vec<Point> = match &self.best {
            Some(best) if best.step == step => {
                self.points.values().filter(|point| point.step != step).cloned().collect()
            }
            best => best.iter().cloned().collect(),
        };
        rivals.extend(score.covers_all_images().then(|| Point::of(score, self.clock)));
        rivals.sort_by_key(|point| point.step);
        best(&rivals, self.best_metric).cloned()
    }

    /// The stored scores whose status the lineage changes. One that another evaluator has just changed is left out.
    pub fn corrections(&self, checkpoints: &BTreeMap<Step, Entry>) -> Result<Vec<Score>> {
        let mut corrected = Vec::new();
        for &step in self.lineage.with_wrong_status() {
            let score = self.read_as_known(step)?;
            corrected.extend(score.and_then(|score| self.lineage.corrected(score, checkpoints.contains_key(&step))));
        }
        Ok(corrected)
    }
}

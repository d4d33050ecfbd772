//! The recording stage: the files in `eval/scores/`, from which every other output is derived.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_core::config::Metric;
use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::lineage::{self, Lineage};
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_report::{Point, best};
use dawnwatch_storage::{Entry, Lock, LockAttempt, Storage, StorageHandle};

use crate::backlog::StepOutcome;
use crate::run_directory::OpenedRun;
use crate::scoring::Coverage;
use crate::settings::Settings;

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
    pub conditions: Conditions,
    pub basis: Option<Basis>,
    rescore: bool,
    /// Why stored scores without a basis are wrong, if they are.
    misfit: Option<&'static str>,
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
    pub fn open_locked(storage: StorageHandle, settings: &Settings, run: &OpenedRun) -> Result<Self> {
        let (sharing, rescore, settings) = (settings.sharing(), settings.run.rescore, &settings.outputs);
        let lock = match storage.lock(&settings.names.lock(), sharing)? {
            LockAttempt::Granted(lock) => lock,
            LockAttempt::Refused(holder) => bail!(
                "another evaluator ({holder}) is writing {}; stop it, give both --shared, or give this one an --eval_name \
                 or --output_dir",
                storage.locate(&settings.names.results())
            ),
        };
        Ok(Self {
            storage,
            names: settings.names.clone(),
            clock: settings.clock,
            best_metric: settings.criteria.best_metric,
            conditions: run.conditions.clone(),
            basis: run.basis.clone(),
            rescore,
            misfit: run.misfit,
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
            let Some(score) = self.read(step)?.filter(|score| score.conditions.run_id == self.conditions.run_id) else {
                continue;
            };
            let is_other_way = score.status == Status::Scored && score.conditions != self.conditions;
            let cause = self
                .misfit
                .filter(|_| score.basis.is_none())
                .or(is_other_way.then_some("they were scored in another way"));
            if let Some(cause) = cause {
                let kept = self.storage.locate(&names::set_aside(claimed_storage, &self.names.folder())?);
                log::warn!(
                    "the earlier rows are set aside in {kept}, because {cause}. The checkpoints that are left are scored \
                     again\n  was: {}\n  now: {}",
                    score.conditions.describe_method(),
                    self.conditions.describe_method()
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
            let Some(score) = self.read(step)? else { continue };
            if score.conditions.run_id != self.conditions.run_id {
                has_other_run = true;
                continue;
            }
            self.check_conditions(&score)?;
            self.remember(&score);
            visit(&score);
            let mut outcome = self.outcome_of(&score);
            if score.status == Status::Corrupt {
                // Each start gives it another try.
                outcome.version = None;
            }
            outcomes.insert(step, outcome);
        }
        // If this run has scores too, the other run's are ignored: a paused evaluator wrote them late.
        if has_other_run && outcomes.is_empty() {
            let kept = self.storage.locate(&names::set_aside(claimed_storage, &self.names.folder())?);
            log::warn!("the directory holds a new run; the earlier run's scores are kept in {kept}");
        }
        Ok(outcomes)
    }

    /// The step's score, if another evaluator has written one that this one has not seen.
    pub fn read_if_new(&mut self, step: Step) -> Result<Option<Score>> {
        let Some(score) = self.read(step)? else { return Ok(None) };
        let is_known = self.known.get(&step) == Some(&ScoreId::of(&score));
        if is_known || score.conditions.run_id != self.conditions.run_id {
            return Ok(None);
        }
        self.check_conditions(&score)?;
        self.remember(&score);
        Ok(Some(score))
    }

    pub fn read(&self, step: Step) -> Result<Option<Score>> {
        Score::read(&*self.storage, &self.names, step)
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
        if score.has_counts() {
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
        let old = &score.conditions;
        let new = &self.conditions;
        let difference = match self.misfit.filter(|_| score.basis.is_none()) {
            _ if score.status != Status::Scored => return Ok(()),
            _ if old.data != new.data => {
                format!("on other validation images or labels (fingerprint {}; these have {})", old.data, new.data)
            }
            _ if old != new => {
                format!("in another way:\n  was: {}\n  now: {}", old.describe_method(), new.describe_method())
            }
            Some(cause) => format!("in another way: {cause}"),
            None => return Ok(()),
        };
        bail!(
            "the rows of {} were scored {difference}\nAdd --rescore to set them aside and score everything again, or \
             give this evaluation its own --eval_name",
            self.storage.locate(&self.names.results())
        )
    }

    /// Whether a stored score has all that is asked for now: the images, the slices and the predictions.
    pub fn covers_request(&self, score: &Score) -> bool {
        if score.status != Status::Scored {
            return true;
        }
        let tally = &score.tally;
        let has_images = !tally.partial || tally.images + tally.bad_images == self.coverage.images;
        let has_slices = self.coverage.sliced_by.is_none() || self.coverage.sliced_by == tally.sliced_by;
        let has_predictions =
            || score.predictions_saved && matches!(self.storage.stat(&self.names.predictions(score.step)), Ok(Some(_)));
        has_images && has_slices && (!self.coverage.predictions || has_predictions())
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

    /// The best point once this score has replaced any other of its step.
    fn best_with(&self, score: &Score) -> Option<Point> {
        let step = Some(score.step);
        let mut rivals: Vec<Point> = match self.best {
            Some(best) if best.step == step => {
                self.points.values().filter(|point| point.step != step).copied().collect()
            }
            best => best.into_iter().collect(),
        };
        rivals.extend(score.covers_all_images().then(|| Point::of(score, self.clock)));
        rivals.sort_by_key(|point| point.step);
        best(&rivals, self.best_metric).copied()
    }

    /// The stored scores whose status the lineage changes. One that another evaluator has just changed is left out.
    pub fn corrections(&self, checkpoints: &BTreeMap<Step, Entry>) -> Result<Vec<Score>> {
        let mut corrected = Vec::new();
        for &step in self.lineage.with_wrong_status() {
            let score = self.read(step)?.filter(|score| self.known.get(&step) == Some(&ScoreId::of(score)));
            corrected.extend(score.and_then(|score| self.lineage.corrected(score, checkpoints.contains_key(&step))));
        }
        Ok(corrected)
    }
}

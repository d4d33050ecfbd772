//! `--shared`: a wrapper around the stages, which divides the checkpoints between evaluators.
//!
//! A claim keeps two evaluators from doing the same work. One that is paused can lose its claim without knowing, so
//! a write under a lost claim fails, and the table is replaced only by compare-and-swap.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_core::run::names::score_step;
use dawnwatch_core::units::Step;
use dawnwatch_storage::StorageHandle;
use dawnwatch_storage::lease::LeaseLost;

use crate::attempt::NewScore;
use crate::claims::Claims;
use crate::outcome::Outcome;
use crate::score_store::ScoreStore;
use crate::settings::Settings;
use crate::stages::{ListOutcome, Stages, Task};
use crate::tick::{StartOver, WouldBlock};

/// The subject of the claim on the exports, the page and the events. Every other subject but the next is a step.
const OUTPUTS: &str = "outputs";
const AVERAGES: &str = "averages";
/// How many times an evaluator may lose that claim while it finishes, before it exits with an error.
const MAX_FINISH_ATTEMPTS: u32 = 10;

/// Runs the stages that write, alone or beside other evaluators. Where it would wait, it fails with [`WouldBlock`].
pub trait Coordinator {
    fn load(&mut self, stages: &mut Stages) -> Result<()>;

    fn list(&mut self, stages: &mut Stages) -> Result<ListOutcome>;

    fn score_and_record(&mut self, stages: &mut Stages, step: Step, task: Task) -> Result<()>;

    /// Records a score that had to wait, and says whether there was one.
    fn resume(&mut self, _stages: &mut Stages) -> Result<bool> {
        Ok(false)
    }

    /// Says whether it has, which it cannot while another evaluator does.
    fn update_averages(&mut self, stages: &mut Stages) -> Result<bool>;

    /// The storage for the outputs that only one evaluator at a time may write.
    fn output_storage(&mut self, stages: &mut Stages) -> Result<StorageHandle>;

    fn finish(&mut self, stages: &mut Stages) -> Result<Outcome>;
}

pub fn coordinator(output_dir: &StorageHandle, settings: &Settings) -> Box<dyn Coordinator> {
    let Some(term) = settings.claim_duration else { return Box::new(Alone(output_dir.clone())) };
    let names = &settings.outputs.names;
    Box::new(Shared {
        storage: output_dir.clone(),
        scores_folder: names.scores_folder(),
        claims: Claims::new(output_dir.clone(), names.claims(), term),
        score_versions: BTreeMap::new(),
        unrecorded: None,
        finish_attempts: 0,
    })
}

struct Alone(StorageHandle);

impl Coordinator for Alone {
    fn load(&mut self, stages: &mut Stages) -> Result<()> {
        stages.load(&*self.0)
    }

    fn list(&mut self, stages: &mut Stages) -> Result<ListOutcome> {
        let may_restore = true;
        stages.list(|scores| Ok(scores.folder_still_exists()?.then(BTreeSet::new)), may_restore)
    }

    fn score_and_record(&mut self, stages: &mut Stages, step: Step, task: Task) -> Result<()> {
        let Some(mut new) = stages.work_on(step, task, &*self.0)? else { return Ok(()) };
        stages.record_new(&mut new, &*self.0, &*self.0)
    }

    fn update_averages(&mut self, stages: &mut Stages) -> Result<bool> {
        stages.update_averages(&*self.0).map(|()| true)
    }

    fn output_storage(&mut self, _stages: &mut Stages) -> Result<StorageHandle> {
        Ok(self.0.clone())
    }

    fn finish(&mut self, stages: &mut Stages) -> Result<Outcome> {
        stages.finish(&*self.0)
    }
}

struct Shared {
    storage: StorageHandle,
    scores_folder: String,
    claims: Claims,
    /// The version of each score file that has been looked at.
    score_versions: BTreeMap<Step, u64>,
    /// A new best score that waits for the claim on the outputs, and the claim on its step.
    unrecorded: Option<(Box<NewScore>, StorageHandle)>,
    finish_attempts: u32,
}

impl Coordinator for Shared {
    fn load(&mut self, stages: &mut Stages) -> Result<()> {
        stages.load(&*self.claims.take(OUTPUTS)?)
    }

    fn list(&mut self, stages: &mut Stages) -> Result<ListOutcome> {
        let mut versions = BTreeMap::new();
        let changed_scores = |scores: &ScoreStore| {
            let files = self.storage.list(&self.scores_folder)?.unwrap_or_default();
            versions.extend(files.iter().filter_map(|file| Some((score_step(&file.name)?, file.version))));
            let changed = versions.keys().filter(|step| self.score_versions.get(step) != versions.get(step));
            // If a score has been removed, an evaluator that joins later would not know its row. So all start over.
            Ok(scores.steps().all(|step| versions.contains_key(step)).then(|| changed.copied().collect()))
        };
        // Another evaluator abandons rows just before it writes the score that explains why.
        let may_restore = false;
        let outcome = stages.list(changed_scores, may_restore)?;
        if outcome != ListOutcome::Failed {
            self.score_versions = versions;
        }
        Ok(outcome)
    }

    fn score_and_record(&mut self, stages: &mut Stages, step: Step, task: Task) -> Result<()> {
        let file = stages.lister().checkpoints().get(&step).cloned();
        if stages.adopt_if_new(step, file.as_ref())? {
            return Ok(());
        }
        let Some(claim) = self.claims.try_take(&step.to_string())? else {
            stages.leave(step, self.claims.retry_time());
            return Ok(());
        };
        // The claim may have been free because its holder has only just finished.
        if stages.adopt_if_new(step, file.as_ref())? {
            return Ok(());
        }
        match stages.work_on(step, task, &*claim) {
            Ok(new) => self.unrecorded = new.map(|new| (new, claim)),
            Err(error) => self.leave_if_taken_over(stages, step, error)?,
        }
        self.resume(stages).map(drop)
    }

    fn resume(&mut self, stages: &mut Stages) -> Result<bool> {
        let Some((mut new, claim)) = self.unrecorded.take() else { return Ok(false) };
        // Only a new best changes the exports and the page's mistakes.
        let is_best = stages.scores().would_be_best(&new.score);
        let outputs = if is_best { self.output_storage(stages) } else { Ok(claim.clone()) };
        match outputs.and_then(|outputs| stages.record_new(&mut new, &*claim, &*outputs)) {
            Ok(()) => {}
            Err(error) if error.is::<WouldBlock>() => {
                self.unrecorded = Some((new, claim));
                return Err(error);
            }
            Err(error) => self.leave_if_taken_over(stages, new.score.step, error)?,
        }
        Ok(true)
    }

    /// It lists again under the claim, so that it knows every row that a stored mean is of.
    fn update_averages(&mut self, stages: &mut Stages) -> Result<bool> {
        let Some(claim) = self.claims.try_take(AVERAGES)? else { return Ok(false) };
        if self.list(stages)? == ListOutcome::Failed {
            return Ok(false);
        }
        match stages.load_averages(&*claim).and_then(|()| stages.update_averages(&*claim)) {
            Err(error) if error.is::<LeaseLost>() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// It lists again under the claim, so that no output is overwritten by an evaluator that knows fewer scores.
    fn output_storage(&mut self, stages: &mut Stages) -> Result<StorageHandle> {
        let claim = self.claims.take(OUTPUTS)?;
        match self.list(stages) {
            Ok(ListOutcome::Listed | ListOutcome::TableChanged) => Ok(claim),
            Err(error) if !error.is::<StartOver>() => Err(error),
            // The loop's next listing finds out why.
            Ok(ListOutcome::Failed) | Err(_) => bail!(LeaseLost(stages.model_dir().locate(""))),
        }
    }

    fn finish(&mut self, stages: &mut Stages) -> Result<Outcome> {
        let outcome = self.output_storage(stages).and_then(|outputs| {
            // An evaluator that is killed just after it has written a score leaves its claim behind.
            self.claims.remove(|subject| subject.parse().is_ok_and(|step| stages.backlog().outcome(step).is_some()))?;
            stages.finish(&*outputs)
        });
        if outcome.as_ref().is_err_and(|error| error.is::<LeaseLost>()) {
            self.finish_attempts += 1;
            if self.finish_attempts < MAX_FINISH_ATTEMPTS {
                stages.lister_mut().mark_due();
                bail!(WouldBlock { retry_at: Instant::now() });
            }
        }
        outcome
    }
}

impl Shared {
    fn leave_if_taken_over(&self, stages: &mut Stages, step: Step, error: anyhow::Error) -> Result<()> {
        if !error.is::<LeaseLost>() {
            return Err(error);
        }
        log::info!("leaving step {step}: {error}");
        stages.leave(step, self.claims.retry_time());
        Ok(())
    }
}

//! Deleting old checkpoints, but none that the evaluator has still to score.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::averaging::Needed;
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Metric;
use dawnwatch_storage::{LockAttempt, Sharing, Storage};

#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    /// How many of the newest checkpoints to keep; `None` keeps all.
    pub keep: Option<usize>,
    pub prune_unscored: bool,
    /// The best by this is kept too, besides that by top-1.
    pub best_metric: Option<Metric>,
}

impl Retention {
    /// Prunes once more, for scores that came after the last save.
    pub fn apply(self, storage: &dyn Storage, run_id: &str) -> Result<()> {
        match storage.lock(names::TRAINER_LOCK, Sharing::Alone)? {
            LockAttempt::Granted(_lock) => Pruner::new(self).prune(storage, run_id),
            LockAttempt::Refused(_) => Ok(()),
        }
    }
}

/// What the default evaluation made of one version of a checkpoint.
#[derive(Clone, Copy)]
struct CachedScore {
    file_version: u64,
    /// `None` if the evaluator dealt with the checkpoint without scoring it.
    accuracy: Option<Accuracy>,
}

#[derive(Clone, Copy)]
struct Accuracy {
    covers_every_image: bool,
    /// By top-1, and by the chosen metric. The lower is the better.
    badness: [f64; 2],
}

impl Accuracy {
    /// A score of every image beats any partial one.
    fn best_first(self, other: Self, metric: usize) -> Ordering {
        other
            .covers_every_image
            .cmp(&self.covers_every_image)
            .then(self.badness[metric].total_cmp(&other.badness[metric]))
    }
}

impl CachedScore {
    /// `None` protects the checkpoint.
    fn read(
        storage: &dyn Storage,
        run_id: &str,
        step: Step,
        file_version: u64,
        chosen: Option<Metric>,
    ) -> Option<Self> {
        // A score that cannot be read must not stop training.
        let score = Score::read(storage, &EvalNames::default(), step).ok().flatten()?;
        if score.conditions.run_id != run_id || score.file_version != Some(file_version) {
            return None;
        }
        let accuracy = match score.status {
            // The checkpoint may be sound, and only its `--eval_command` at fault.
            Status::Corrupt | Status::Unconfirmed => return None,
            Status::Scored => {
                let badness =
                    |metric: Metric| score.tally.metrics.value(metric).map_or(f64::MAX, |it| metric.badness(it));
                let badness = [Metric::TOP1, chosen.unwrap_or(Metric::TOP1)].map(badness);
                Some(Accuracy { covers_every_image: !score.tally.partial, badness })
            }
            Status::Skipped | Status::Vanished | Status::Abandoned => None,
        };
        Some(Self { file_version, accuracy })
    }
}

pub struct Pruner {
    retention: Retention,
    scores: BTreeMap<Step, CachedScore>,
    /// The number of checkpoints held back that is next worth a warning.
    warn_at: usize,
}

impl Pruner {
    pub fn new(retention: Retention) -> Self {
        Self { retention, scores: BTreeMap::new(), warn_at: 2 }
    }

    pub fn prune(&mut self, storage: &dyn Storage, run_id: &str) -> Result<()> {
        let Some(keep) = self.retention.keep else { return Ok(()) };
        let files = names::checkpoints_among(storage.list("")?.unwrap_or_default());
        let versions: BTreeMap<Step, u64> = files.iter().map(|(&step, file)| (step, file.version)).collect();
        self.refresh_scores(storage, run_id, &versions);
        let best_steps = self.best_steps();
        let resumable_steps = names::optimizer_steps(storage)?;
        // After the scores, since the evaluator writes it before them.
        let for_averages =
            Needed::read(storage).unwrap_or(Some(Needed::default())).filter(|_| !self.retention.prune_unscored);

        let mut held_back = 0;
        for &step in files.keys().rev().skip(keep) {
            let is_averaged =
                self.scores.contains_key(&step) && for_averages.as_ref().is_some_and(|it| it.contains(step));
            if is_averaged || best_steps.contains(&step) || resumable_steps.contains(&step) {
                continue;
            }
            if self.retention.prune_unscored || self.scores.contains_key(&step) {
                storage.delete(&names::checkpoint(step))?;
            } else {
                held_back += 1;
            }
        }
        if held_back >= self.warn_at {
            self.warn_at = 2 * held_back;
            log::warn!(
                "{held_back} checkpoints beyond --keep_checkpoint_max {keep} are kept because they are not scored \
                 yet. Start the evaluator, give it --latest_only, or put the disk first with --prune_unscored"
            );
        }
        Ok(())
    }

    /// `versions` has each checkpoint's file version, by step. Only an accuracy is final, so the rest is read again.
    fn refresh_scores(&mut self, storage: &dyn Storage, run_id: &str, versions: &BTreeMap<Step, u64>) {
        // The best may have been abandoned since it was read.
        for best in self.best_steps() {
            self.scores.remove(&best);
        }
        self.scores.retain(|step, score| score.accuracy.is_some() && versions.get(step) == Some(&score.file_version));
        for (&step, &version) in versions {
            if !self.scores.contains_key(&step)
                && let Some(score) = CachedScore::read(storage, run_id, step, version, self.retention.best_metric)
            {
                self.scores.insert(step, score);
            }
        }
    }

    /// Of equals, the earliest is the best.
    fn best_steps(&self) -> Vec<Step> {
        let scored = || self.scores.iter().filter_map(|(&step, score)| Some((step, score.accuracy?)));
        (0..2).filter_map(|metric| Some(scored().min_by(|(_, a), (_, b)| a.best_first(*b, metric))?.0)).collect()
    }
}

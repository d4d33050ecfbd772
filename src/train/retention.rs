//! Deleting old checkpoints without costing a row.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::{Claim, Sharing, Storage};

use crate::run::names::{self, Evaluation};
use crate::run::score::{Score, Status};

#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    /// How many of the newest checkpoints to keep; `None` keeps all.
    pub keep: Option<usize>,
    pub prune_unscored: bool,
}

impl Retention {
    /// Prunes once more, for scores that came after the last save.
    pub fn apply(self, storage: &dyn Storage, run_id: &str) -> Result<()> {
        match storage.lock(names::TRAINER_LOCK, Sharing::Alone)? {
            Claim::Granted(_lock) => Pruner::new(self).prune(storage, run_id),
            Claim::Refused(_) => Ok(()),
        }
    }
}

/// What the default evaluation made of one version of a checkpoint.
#[derive(Clone, Copy)]
struct Verdict {
    version: u64,
    /// Whether it covers every image, which outranks any partial score, and its top-1.
    top1: Option<(bool, f64)>,
}

pub struct Pruner {
    retention: Retention,
    verdicts: BTreeMap<u64, Verdict>,
    /// The number of checkpoints held back that is next worth a warning.
    warn_at: usize,
}

impl Pruner {
    pub fn new(retention: Retention) -> Self {
        Self { retention, verdicts: BTreeMap::new(), warn_at: 2 }
    }

    pub fn prune(&mut self, storage: &dyn Storage, run_id: &str) -> Result<()> {
        let Some(keep) = self.retention.keep else { return Ok(()) };
        let files = names::checkpoints_among(storage.list("")?.unwrap_or_default());
        self.verdicts.retain(|step, verdict| {
            verdict.top1.is_some() && files.get(step).is_some_and(|file| file.version == verdict.version)
        });
        for (&step, file) in &files {
            if !self.verdicts.contains_key(&step) {
                // A score that cannot be read protects its checkpoint, and must not stop training.
                let score = Score::read(storage, &Evaluation::default(), step).ok().flatten();
                let score = score.filter(|s| s.conditions.run_id == run_id && s.file_version == Some(file.version));
                // A corrupt one may be sound, and only its `--eval_command` at fault.
                self.verdicts.extend(score.filter(|score| score.status != Status::Corrupt).map(|score| {
                    let top1 =
                        (score.status == Status::Scored).then(|| (!score.tally.partial, score.tally.accuracies()[0]));
                    (step, Verdict { version: file.version, top1 })
                }));
            }
        }
        // Of equals, the earliest is the best.
        let scored = self.verdicts.iter().rev().filter_map(|(&step, verdict)| Some((step, verdict.top1?)));
        let best = scored.max_by(|(_, a), (_, b)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(step, _)| step);
        let resumable = names::optimizer_steps(storage)?;

        let mut held_back = 0;
        for step in files.keys().rev().skip(keep).filter(|&&step| Some(step) != best && !resumable.contains(&step)) {
            if self.retention.prune_unscored || self.verdicts.contains_key(step) {
                storage.delete(&names::checkpoint(*step))?;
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
}

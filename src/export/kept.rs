//! `export/best` and `export/final`, which the evaluator replaces whole.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_storage::{Entry, Storage};
use serde::{Deserialize, Serialize};

use super::{Format, config, encode, safetensors};
use crate::checkpoint;
use crate::checkpoint::foreign::hash;
use crate::checkpoint::native::Metadata;
use crate::checkpoint::sidecar::{CONFIG, Sidecar};
use crate::config::Metric;
use crate::model::Weights;
use crate::run::names::{Evaluation, set_aside};
use crate::run::score::Score;
use crate::run::{JsonError, parse_versioned, versioned};

pub const METRICS: &str = "metrics.json";
const MAX_BYTES: u64 = 64 << 20;
const FORMATS: [Format; 2] = [Format::Safetensors, Format::Onnx];

/// By file name.
type Hashes = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    Best,
    Final,
}

/// What tells one export from another: which weights, scored how.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Identity {
    step: u64,
    weights: Option<String>,
    run_id: String,
    data: String,
    preprocessing: String,
    sliced_by: Option<String>,
}

impl Identity {
    pub fn of(Score { step, weights, conditions, tally, .. }: &Score) -> Self {
        let conditions = conditions.clone();
        Self {
            step: *step,
            weights: weights.clone(),
            run_id: conditions.run_id,
            data: conditions.data,
            preprocessing: conditions.preprocessing,
            sliced_by: tally.sliced_by.clone(),
        }
    }
}

/// `metrics.json`, beside the score's own fields.
#[derive(Serialize, Deserialize)]
pub struct Metrics<T> {
    top1: f64,
    top5: f64,
    best_metric: Metric,
    /// A hash of each other file, which shows whether someone has changed it.
    files: Hashes,
    #[serde(flatten)]
    pub score: T,
}

#[derive(Deserialize)]
pub struct Recorded {
    #[serde(flatten)]
    pub identity: Identity,
    loss: Option<f64>,
}

pub enum Found {
    Nothing,
    Ours {
        metrics: Box<Metrics<Recorded>>,
        is_whole: bool,
    },
    /// Ours by its `config.json`, but without a sound `metrics.json`.
    Unlabelled,
    /// TensorFlow's exporters use the same names.
    Anothers,
}

/// What is to be kept, and why.
pub struct Candidate<'a> {
    pub weights: Weights,
    pub metadata: &'a Metadata,
    pub score: &'a Score,
    pub best_metric: Metric,
    /// Whether a step's checkpoint is still there.
    pub is_at_hand: &'a dyn Fn(u64) -> bool,
}

/// The first file of a folder that is someone's work, rather than one of these.
fn changed_file(storage: &dyn Storage, folder: &str, known: [&Hashes; 2]) -> Result<Option<String>> {
    for Entry { name, .. } in storage.list(folder)?.unwrap_or_default() {
        let hashes: Vec<_> = known.iter().filter_map(|files| files.get(&name)).collect();
        let is_known = match hashes[..] {
            [] => name == METRICS || name == ".DS_Store" || name.starts_with(".nfs"),
            _ => storage
                .read(&format!("{folder}/{name}"), checkpoint::MAX_BYTES)?
                .is_none_or(|bytes| hashes.contains(&&hash(&bytes))),
        };
        if !is_known {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

fn is_ours(name: &str) -> bool {
    [CONFIG, METRICS].contains(&name) || FORMATS.iter().any(|format| format.file_name() == name)
}

impl Kept {
    fn word(self) -> &'static str {
        if self == Self::Best { "best" } else { "final" }
    }

    pub fn folder(self, evaluation: &Evaluation) -> String {
        format!("{}/{}", evaluation.exports(), self.word())
    }

    /// What the folders in which it is put together begin with.
    fn staging(self, evaluation: &Evaluation) -> String {
        format!("{}/.{}.next", evaluation.exports(), self.word())
    }

    fn staged(self, storage: &dyn Storage, evaluation: &Evaluation) -> Result<Vec<String>> {
        let entries = storage.list(&evaluation.exports())?.unwrap_or_default();
        let names = entries.iter().map(|entry| format!("{}/{}", evaluation.exports(), entry.name));
        Ok(names.filter(|name| name.starts_with(&self.staging(evaluation))).collect())
    }

    pub fn find(self, storage: &dyn Storage, evaluation: &Evaluation) -> Result<Found> {
        let folder = self.folder(evaluation);
        let entries = storage.list(&folder)?.unwrap_or_default();
        let metrics = storage.read(&format!("{folder}/{METRICS}"), MAX_BYTES)?;
        // In a bucket, an interrupted replacement leaves the files of two exports.
        let is_whole = entries.iter().filter(|entry| is_ours(&entry.name)).count() == FORMATS.len() + 2
            && !(storage.is_bucket()
                && self
                    .staged(storage, evaluation)?
                    .iter()
                    .any(|staged| matches!(storage.stat(&format!("{staged}/{METRICS}")), Ok(Some(_)))));
        let is_configured =
            || Sidecar::read(storage, &format!("{folder}/"), true).is_ok_and(|sidecar| sidecar.run_id.is_some());
        Ok(match metrics.map(|bytes| parse_versioned(&bytes)) {
            Some(Ok(metrics)) => Found::Ours { metrics, is_whole },
            Some(Err(error @ JsonError::Newer(_))) => {
                bail!("cannot use {}/{METRICS}: {error}", storage.locate(&folder))
            }
            _ if entries.is_empty() => Found::Nothing,
            _ if entries.iter().any(|entry| entry.name == CONFIG) && is_configured() => Found::Unlabelled,
            _ => Found::Anothers,
        })
    }

    /// An `Err` says why the folder must not simply be replaced. Otherwise, the files that were written to it.
    fn replaceable(
        self,
        storage: &dyn Storage,
        evaluation: &Evaluation,
        new: &Candidate,
    ) -> Result<Result<Hashes, String>> {
        let Found::Ours { metrics: old, .. } = self.find(storage, evaluation)? else { return Ok(Ok(Hashes::new())) };
        let (Recorded { identity, loss }, [top1, top5]) = (&old.score, new.score.tally.accuracies());
        let is_beaten = match old.best_metric {
            _ if self == Self::Final => new.score.step >= identity.step,
            Metric::Top1 => top1 >= old.top1,
            Metric::Top5 => top5 >= old.top5,
            Metric::Loss => new.score.tally.loss.is_some_and(|new| loss.is_none_or(|old| new <= old)),
        };
        Ok(if identity.run_id != new.score.conditions.run_id {
            Err("is of an earlier run".into())
        } else if !is_beaten && !(new.is_at_hand)(identity.step) {
            Err(format!("is all that is left of step {}", identity.step))
        } else {
            Ok(old.files)
        })
    }

    pub fn replace(self, storage: &dyn Storage, evaluation: &Evaluation, new: Candidate) -> Result<()> {
        // An earlier writer's, which must not be able to wake up and put it in place.
        self.staged(storage, evaluation)?.iter().try_for_each(|staged| storage.delete_folder(staged))?;
        let (folder, staged) =
            (self.folder(evaluation), format!("{}-{:08x}", self.staging(evaluation), rand::random::<u32>()));
        let (written, mut files) = (self.replaceable(storage, evaluation, &new)?, Hashes::new());
        let Candidate { weights, metadata, score, best_metric, .. } = new;
        let mut publish = |name: &str, bytes: &[u8]| {
            files.insert(name.to_owned(), hash(bytes));
            storage.publish(&format!("{staged}/{name}"), bytes)
        };
        publish(&Format::Safetensors.file_name(), &safetensors(&weights, metadata)?)?;
        publish(&Format::Onnx.file_name(), &encode(Format::Onnx, weights, metadata, None)?)?;
        publish(CONFIG, config(metadata).as_bytes())?;
        let reason = match written {
            // In a bucket, an interrupted replacement leaves some of the new files.
            Ok(old) => changed_file(storage, &folder, [&old, &files])?
                .map(|name| format!("has a {name} that is not as we wrote it")),
            Err(reason) => Some(reason),
        };
        let [top1, top5] = score.tally.accuracies();
        let metrics =
            serde_json::to_string_pretty(&versioned(&Metrics { top1, top5, best_metric, files, score }))? + "\n";
        storage.publish(&format!("{staged}/{METRICS}"), metrics.as_bytes())?;
        if let Some(reason) = reason {
            let kept = set_aside(storage, &folder)?;
            log::warn!("{} {reason}, and is kept as {kept}", storage.locate(&folder));
        }
        storage.replace_folder(&staged, &folder, METRICS)
    }

    /// The step that it holds, if it is ours.
    pub fn step(self, storage: &dyn Storage, evaluation: &Evaluation) -> Result<Option<u64>> {
        Ok(if let Found::Ours { metrics, .. } = self.find(storage, evaluation)? {
            Some(metrics.score.identity.step)
        } else {
            None
        })
    }
}

//! `export/best` and `export/final`, which the evaluator replaces whole.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Format, config, encode, safetensors};
use crate::checkpoint;
use crate::checkpoint::native::Metadata;
use crate::checkpoint::sidecar::CONFIG;
use crate::config::Metric;
use crate::model::Weights;
use crate::run::names::{Evaluation, set_aside};
use crate::run::score::Score;
use crate::run::versioned;
use crate::storage::{Entry, Storage};

pub const METRICS: &str = "metrics.json";
const MAX_BYTES: u64 = 64 << 20;
const FORMATS: [Format; 2] = [Format::Safetensors, Format::Onnx];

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
    files: BTreeMap<String, String>,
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

fn hash(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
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

    pub fn find(self, storage: &dyn Storage, evaluation: &Evaluation) -> Result<Found> {
        let folder = self.folder(evaluation);
        let entries = storage.list(&folder)?.unwrap_or_default();
        let metrics = storage.read(&format!("{folder}/{METRICS}"), MAX_BYTES)?;
        let is_whole = entries.iter().filter(|entry| is_ours(&entry.name)).count() == FORMATS.len() + 2;
        Ok(match metrics.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(metrics) => Found::Ours { metrics, is_whole },
            None if entries.is_empty() => Found::Nothing,
            None => Found::Anothers,
        })
    }

    /// Why the folder must not simply be replaced: it may be all that is left of its weights, or hold someone's work.
    fn reason_to_keep(self, storage: &dyn Storage, evaluation: &Evaluation, new: &Candidate) -> Result<Option<String>> {
        let Found::Ours { metrics: old, .. } = self.find(storage, evaluation)? else { return Ok(None) };
        let (folder, Recorded { identity, loss }, [top1, top5]) =
            (self.folder(evaluation), &old.score, new.score.tally.accuracies());
        let is_beaten = match old.best_metric {
            _ if self == Self::Final => new.score.step >= identity.step,
            Metric::Top1 => top1 >= old.top1,
            Metric::Top5 => top5 >= old.top5,
            Metric::Loss => new.score.tally.loss.is_some_and(|new| loss.is_none_or(|old| new <= old)),
        };
        if identity.run_id != new.score.conditions.run_id {
            return Ok(Some("is of an earlier run".into()));
        } else if !is_beaten && !(new.is_at_hand)(identity.step) {
            return Ok(Some(format!("is all that is left of step {}", identity.step)));
        }
        let is_litter = |name: &str| name == ".DS_Store" || name.starts_with(".nfs");
        for Entry { name, .. } in storage.list(&folder)?.unwrap_or_default() {
            let is_as_written = match old.files.get(&name) {
                Some(written) => storage
                    .read(&format!("{folder}/{name}"), checkpoint::MAX_BYTES)?
                    .is_none_or(|bytes| hash(&bytes) == *written),
                None => name == METRICS || is_litter(&name),
            };
            if !is_as_written {
                return Ok(Some(format!("has a {name} that is not as we wrote it")));
            }
        }
        Ok(None)
    }

    pub fn replace(self, storage: &dyn Storage, evaluation: &Evaluation, new: Candidate) -> Result<()> {
        let (folder, staged) = (self.folder(evaluation), format!("{}/.{}.next", evaluation.exports(), self.word()));
        let (reason, mut files) = (self.reason_to_keep(storage, evaluation, &new)?, BTreeMap::new());
        let Candidate { weights, metadata, score, best_metric, .. } = new;
        let mut publish = |name: &str, bytes: &[u8]| {
            files.insert(name.to_owned(), hash(bytes));
            storage.publish(&format!("{staged}/{name}"), bytes)
        };
        publish(&Format::Safetensors.file_name(), &safetensors(&weights, metadata)?)?;
        publish(&Format::Onnx.file_name(), &encode(Format::Onnx, weights, metadata, None)?)?;
        publish(CONFIG, config(metadata).as_bytes())?;
        let [top1, top5] = score.tally.accuracies();
        let metrics =
            serde_json::to_string_pretty(&versioned(&Metrics { top1, top5, best_metric, files, score }))? + "\n";
        storage.publish(&format!("{staged}/{METRICS}"), metrics.as_bytes())?;
        if let Some(reason) = reason {
            let kept = set_aside(storage, &folder)?;
            log::warn!("{} {reason}, and is kept as {kept}", storage.locate(&folder));
        }
        storage.replace_folder(&staged, &folder)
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

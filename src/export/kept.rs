//! `export/best` and `export/final`, which the evaluator replaces whole.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Format, config, encode};
use crate::checkpoint::native::Metadata;
use crate::checkpoint::sidecar::CONFIG;
use crate::model::Weights;
use crate::run::names::{Evaluation, set_aside};
use crate::run::score::Score;
use crate::run::versioned;
use crate::storage::Storage;

const METRICS: &str = "metrics.json";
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
    pub step: u64,
    weights: Option<String>,
    run_id: String,
    data: String,
    preprocessing: String,
}

impl Identity {
    pub fn of(Score { step, weights, conditions, .. }: &Score) -> Self {
        let conditions = conditions.clone();
        Self {
            step: *step,
            weights: weights.clone(),
            run_id: conditions.run_id,
            data: conditions.data,
            preprocessing: conditions.preprocessing,
        }
    }
}

pub enum Found {
    Nothing,
    /// `None` if a file of it is missing.
    Ours(Option<Identity>),
    /// TensorFlow's exporters use the same names.
    Anothers,
}

#[derive(Serialize)]
struct Metrics<'a> {
    top1: f64,
    top5: f64,
    #[serde(flatten)]
    score: &'a Score,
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
        Ok(match metrics.and_then(|bytes| serde_json::from_slice::<Identity>(&bytes).ok()) {
            Some(identity) => Found::Ours(is_whole.then_some(identity)),
            None if entries.is_empty() => Found::Nothing,
            None => Found::Anothers,
        })
    }

    pub fn replace(
        self,
        storage: &dyn Storage,
        evaluation: &Evaluation,
        (weights, metadata): (Weights, &Metadata),
        score: &Score,
    ) -> Result<()> {
        let (folder, staged) = (self.folder(evaluation), format!("{}/.{}.next", evaluation.exports(), self.word()));
        let publish = |name: &str, bytes: &[u8]| storage.publish(&format!("{staged}/{name}"), bytes);
        for (format, weights) in FORMATS.into_iter().zip(std::iter::repeat_n(weights, FORMATS.len())) {
            publish(&format.file_name(), &encode(format, weights, metadata, None)?)?;
        }
        publish(CONFIG, config(metadata).as_bytes())?;
        let [top1, top5] = score.tally.accuracies();
        publish(
            METRICS,
            (serde_json::to_string_pretty(&versioned(&Metrics { top1, top5, score }))? + "\n").as_bytes(),
        )?;
        let entries = storage.list(&folder)?.unwrap_or_default();
        let added = entries.iter().find(|entry| !is_ours(&entry.name) && !entry.name.starts_with('.'));
        let reason = match self.find(storage, evaluation)? {
            // It may be all that is left of that run's weights.
            Found::Ours(Some(old)) if old.run_id != score.conditions.run_id => Some("is of an earlier run".to_owned()),
            _ => added.map(|entry| format!("has gained {}", entry.name)),
        };
        if let Some(reason) = reason {
            let kept = set_aside(storage, &folder)?;
            log::warn!("{} {reason}, and is kept as {kept}", storage.locate(&folder));
        }
        storage.replace_folder(&staged, &folder)
    }
}

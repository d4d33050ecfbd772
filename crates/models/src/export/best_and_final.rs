//! `export/best` and `export/final`, which the evaluator replaces whole.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_core::migrations::parse_score;
use dawnwatch_core::run::averaging::Member;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::names::{EvalNames, set_aside};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::run::{JsonError, versioned};
use dawnwatch_core::units::Step;
use dawnwatch_metrics::{Estimates, Metric};
use dawnwatch_storage::{Entry, Storage};
use serde::{Deserialize, Serialize};

use super::format::Format;
use super::model::Export;
use crate::checkpoint;
use crate::checkpoint::sidecar::{CONFIG, Sidecar};
use crate::checkpoint::weights::hash;

pub const METRICS: &str = "metrics.json";
const MAX_BYTES: u64 = 64 << 20;

/// By file name.
type Hashes = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportKind {
    Best,
    Final,
}

/// What tells one export from another: which weights, scored how.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ExportId {
    step: Step,
    weights: Option<String>,
    #[serde(flatten)]
    conditions: Conditions,
    sliced_by: Option<String>,
    #[serde(default)]
    pub averaged: Vec<Member>,
}

impl ExportId {
    pub fn of(score: &Score) -> Self {
        Self {
            step: score.step,
            weights: score.weights.clone(),
            conditions: score.conditions.clone(),
            sliced_by: score.tally.sliced_by.clone(),
            averaged: score.averaged.clone(),
        }
    }

    pub fn step(&self) -> Step {
        self.step
    }

    /// Whether it is the same but for its slices.
    pub fn has_weights_of(&self, score: &Score) -> bool {
        Self { sliced_by: self.sliced_by.clone(), ..Self::of(score) } == *self
    }

    /// `score` is the one that its step has now. A mean's step is that of its last checkpoint.
    pub fn is_abandoned_by(&self, score: &Score) -> bool {
        let weights = self.averaged.last().map(|last| &last.weights).or(self.weights.as_ref());
        let is_replaced = score.rollback_seen_at.is_some() && score.weights.as_ref() != weights;
        score.conditions.run_id == self.conditions.run_id && (score.status == Status::Abandoned || is_replaced)
    }
}

/// `metrics.json`. It is written with the whole score, and read back with only a part of it.
#[derive(Serialize, Deserialize)]
pub struct Metrics<T> {
    top1: Option<f64>,
    top5: Option<f64>,
    best_metric: Metric,
    /// A hash of each other file, which shows whether someone has changed it.
    files: Hashes,
    #[serde(flatten)]
    pub score: T,
}

#[derive(Deserialize)]
pub struct ExportedScore {
    #[serde(flatten)]
    pub id: ExportId,
    metrics: Estimates,
}

/// What an export's folder holds.
pub enum Contents {
    Nothing,
    Ours {
        metrics: Box<Metrics<ExportedScore>>,
        /// False if a file is missing, or a replacement was interrupted.
        is_complete: bool,
    },
    /// Ours by its `config.json`, but `metrics.json` is missing or damaged.
    WithoutMetrics,
    /// Another program's. TensorFlow's exporters use the same folder names.
    Foreign,
}

pub struct NewExport<'a> {
    pub export: Export,
    pub score: &'a Score,
    pub best_metric: Metric,
    /// Whether a step's checkpoint still exists.
    pub has_checkpoint: &'a dyn Fn(Step) -> bool,
}

/// The first file of a folder that someone has added or changed, by the hashes of the files that we wrote.
fn changed_file(storage: &dyn Storage, folder: &str, written: &[&Hashes]) -> Result<Option<String>> {
    for Entry { name, .. } in storage.list(folder)?.unwrap_or_default() {
        let hashes: Vec<_> = written.iter().filter_map(|files| files.get(&name)).collect();
        let is_as_written = if hashes.is_empty() {
            name == METRICS || name == ".DS_Store" || name.starts_with(".nfs")
        } else {
            let content = storage.read(&format!("{folder}/{name}"), checkpoint::MAX_BYTES)?;
            content.is_none_or(|bytes| hashes.contains(&&hash(&bytes)))
        };
        if !is_as_written {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Whether a folder has a `config.json` that we exported. `folder` is empty or ends in `/`.
pub fn has_our_config(storage: &dyn Storage, folder: &str) -> bool {
    let network_only = true;
    Sidecar::read(storage, folder, network_only).is_ok_and(|sidecar| sidecar.run_id.is_some())
}

/// Writes everything but `metrics.json`.
fn write_models(storage: &dyn Storage, folder: &str, export: Export) -> Result<Hashes> {
    let mut files = Hashes::new();
    let mut publish = |name: &str, bytes: &[u8]| {
        files.insert(name.to_owned(), hash(bytes));
        storage.publish(&format!("{folder}/{name}"), bytes)
    };
    let config = export.config();
    publish(&Format::Safetensors.file_name(), &export.safetensors()?)?;
    if export.check(Format::Onnx).is_ok() {
        publish(&Format::Onnx.file_name(), &export.encode(Format::Onnx, None)?)?;
    }
    publish(CONFIG, config.as_bytes())?;
    Ok(files)
}

impl ExportKind {
    fn word(self) -> &'static str {
        match self {
            Self::Best => "best",
            Self::Final => "final",
        }
    }

    pub fn folder(self, names: &EvalNames) -> String {
        format!("{}/{}", names.exports(), self.word())
    }

    /// A new export is put together in a folder whose name begins with this.
    fn staging_prefix(self, names: &EvalNames) -> String {
        format!("{}/.{}.next", names.exports(), self.word())
    }

    fn staging_folders(self, storage: &dyn Storage, names: &EvalNames) -> Result<Vec<String>> {
        let entries = storage.list(&names.exports())?.unwrap_or_default();
        let folders = entries.iter().map(|entry| format!("{}/{}", names.exports(), entry.name));
        Ok(folders.filter(|folder| folder.starts_with(&self.staging_prefix(names))).collect())
    }

    /// Not every storage can replace a folder in one step, so the files may then be those of two exports.
    fn was_replacement_interrupted(self, storage: &dyn Storage, names: &EvalNames) -> Result<bool> {
        let is_ready = |folder: &String| matches!(storage.stat(&format!("{folder}/{METRICS}")), Ok(Some(_)));
        Ok(self.staging_folders(storage, names)?.iter().any(is_ready))
    }

    pub fn contents(self, storage: &dyn Storage, names: &EvalNames) -> Result<Contents> {
        let folder = self.folder(names);
        let entries = storage.list(&folder)?.unwrap_or_default();
        let has = |name: &str| entries.iter().any(|entry| entry.name == name);
        let metrics = storage.read(&format!("{folder}/{METRICS}"), MAX_BYTES)?;
        Ok(match metrics.map(|bytes| parse_score::<Box<Metrics<_>>>(&bytes)) {
            Some(Ok(metrics)) => {
                let has_all = has(CONFIG) && has(METRICS) && metrics.files.keys().all(|name| has(name));
                Contents::Ours { metrics, is_complete: has_all && !self.was_replacement_interrupted(storage, names)? }
            }
            Some(Err(error @ JsonError::Newer(_))) => {
                bail!("cannot use {}/{METRICS}: {error}", storage.locate(&folder))
            }
            _ if entries.is_empty() => Contents::Nothing,
            _ if has(CONFIG) && has_our_config(storage, &format!("{folder}/")) => Contents::WithoutMetrics,
            _ => Contents::Foreign,
        })
    }

    /// `None` unless the export is ours.
    fn metrics(self, storage: &dyn Storage, names: &EvalNames) -> Result<Option<Box<Metrics<ExportedScore>>>> {
        match self.contents(storage, names)? {
            Contents::Ours { metrics, .. } => Ok(Some(metrics)),
            _ => Ok(None),
        }
    }

    /// What it holds, if it is ours.
    pub fn id(self, storage: &dyn Storage, names: &EvalNames) -> Result<Option<ExportId>> {
        Ok(self.metrics(storage, names)?.map(|metrics| metrics.score.id))
    }

    pub fn step(self, storage: &dyn Storage, names: &EvalNames) -> Result<Option<Step>> {
        Ok(self.id(storage, names)?.map(|id| id.step))
    }

    /// Why the old export's weights would be missed, if they would be.
    fn reason_to_keep(self, old: &Metrics<ExportedScore>, new: &NewExport) -> Option<String> {
        let old_id = &old.score.id;
        if old_id.conditions.run_id != new.score.conditions.run_id {
            return Some("is of an earlier run".into());
        }
        let badness = |metrics: &Estimates| metrics.value(old.best_metric).map(|value| old.best_metric.badness(value));
        let is_superseded = match self {
            Self::Final => new.score.step >= old_id.step,
            Self::Best => badness(&new.score.tally.metrics)
                .is_some_and(|new| badness(&old.score.metrics).is_none_or(|old| new <= old)),
        };
        let has_a_copy = old_id.averaged.is_empty() && (new.has_checkpoint)(old_id.step);
        let is_last_copy = !is_superseded && !has_a_copy;
        is_last_copy.then(|| format!("is all that is left of step {}", old_id.step))
    }

    /// An old export that holds anything of value is first kept under another name.
    pub fn replace(self, storage: &dyn Storage, names: &EvalNames, new: NewExport) -> Result<()> {
        // An earlier writer that is only paused must not be able to wake up and put its folder in place.
        for leftover in self.staging_folders(storage, names)? {
            storage.delete_folder(&leftover)?;
        }
        let folder = self.folder(names);
        let old = self.metrics(storage, names)?;
        let mut reason_to_keep = old.as_ref().and_then(|old| self.reason_to_keep(old, &new));

        let staging = format!("{}-{:08x}", self.staging_prefix(names), rand::random::<u32>());
        let files = write_models(storage, &staging, new.export)?;
        if reason_to_keep.is_none() {
            // An interrupted replacement may have left some of the new files there already.
            let written: Vec<&Hashes> = old.iter().map(|old| &old.files).chain([&files]).collect();
            let changed = changed_file(storage, &folder, &written)?;
            reason_to_keep = changed.map(|name| format!("has a {name} that is not as we wrote it"));
        }
        let [top1, top5] = [Metric::TOP1, Metric::TOP5].map(|metric| new.score.tally.metrics.value(metric));
        let metrics = Metrics { top1, top5, best_metric: new.best_metric, files, score: new.score };
        let metrics = serde_json::to_string_pretty(&versioned(&metrics))? + "\n";
        storage.publish(&format!("{staging}/{METRICS}"), metrics.as_bytes())?;

        if let Some(reason) = reason_to_keep {
            let kept = set_aside(storage, &folder)?;
            log::warn!("{} {reason}, and is kept as {kept}", storage.locate(&folder));
        }
        storage.replace_folder(&staging, &folder, METRICS)
    }
}

//! `eval/scores/N.json`: the record of what became of one checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::averaging::Member;
use super::basis::Basis;
use super::check::{Agreement, Check};
use super::conditions::Conditions;
use super::names::{EvalNames, logits_file, score_step};
use super::tally::Tally;
use super::versioned::{JsonError, MAX_JSON_BYTES, versioned};
use crate::config::{FloatType, ImageSize, Tta, WeightSet};
use crate::migrations::parse_score;
use crate::units::{Step, WallTime};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Scored,
    /// It was scored, but that rests on an assumption, or the trainer's own number contradicts it.
    Unconfirmed,
    Corrupt,
    Vanished,
    Skipped,
    /// It was scored, but the trainer has gone back to an earlier step since it saved it.
    Abandoned,
}

impl Status {
    /// Whether the checkpoint has been scored, and still belongs to the run.
    pub fn is_counted(self) -> bool {
        matches!(self, Self::Scored | Self::Unconfirmed)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub step: Step,
    /// It may be [`UNKNOWN_EPOCH`](crate::config::UNKNOWN_EPOCH).
    #[serde(deserialize_with = "crate::config::deserialize_epoch")]
    pub epoch: f64,
    pub status: Status,
    /// Why it has no row.
    pub reason: Option<String>,
    pub image_size: ImageSize,
    /// What `wall_hours` count from.
    pub started_at: Option<WallTime>,
    pub wall_hours: Option<f64>,
    pub train_hours: Option<f64>,
    /// When its evaluation began.
    pub evaluated_at: WallTime,
    pub eval_seconds: f64,
    /// A hash of the checkpoint's bytes.
    pub weights: Option<String>,
    pub weight_set: Option<WeightSet>,
    /// If it is of a mean of checkpoints: those, the earliest first. `weights` is then a hash of theirs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub averaged: Vec<Member>,
    /// What computed the logits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    /// What that engine computed in. The conditions have what was asked for, which only our graph follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<FloatType>,
    /// Whether the device was free to round the operands of f32 products to TF32.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tf32: bool,
    pub tta: Tta,
    /// A hash of the checkpoint's directory entry. While that is unchanged, the file need not be read again.
    #[serde(with = "hexadecimal")]
    pub file_version: Option<u64>,
    pub predictions_saved: bool,
    /// The folder of its logits, if they are kept. See [`logits_file`].
    #[serde(default, with = "hexadecimal", skip_serializing_if = "Option::is_none")]
    pub logits_folder: Option<u64>,
    /// When the evaluator found that the trainer had gone back, and saved this checkpoint in place of others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_seen_at: Option<WallTime>,
    /// This and the rest are for another trainer's run. It is the top-1 that the trainer measured, in percent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer_top1: Option<f64>,
    /// All the numbers that the trainer records for it, under their own names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub trainer_metrics: BTreeMap<String, f64>,
    /// Whether the run's record or the flags say that this checkpoint is its last.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_run: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub basis: Option<Basis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<Check>,
    /// It outlasts the status, which a rollback changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    /// Whether the table has gone on in another way. The row stays, because its top-1 is the trainer's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
    #[serde(flatten)]
    pub conditions: Conditions,
    #[serde(flatten)]
    pub tally: Tally,
}

/// JavaScript and `jq` round integers past 2⁵³.
mod hexadecimal {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
        value.map(|value| format!("{value:016x}")).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.map(|text| u64::from_str_radix(&text, 16).map_err(Error::custom)).transpose()
    }
}

impl Score {
    /// Whether it covers every validation image, and so has a row in `results.tsv`.
    pub fn covers_all_images(&self) -> bool {
        self.status == Status::Scored && !self.tally.partial
    }

    /// The file with its logits, within the run.
    pub fn logits(&self) -> Option<String> {
        self.logits_folder.map(|folder| logits_file(folder, self.step))
    }

    /// When its checkpoint was saved, or else scored.
    pub fn saved_at(&self) -> WallTime {
        self.started_at.zip(self.wall_hours).map_or(self.evaluated_at, |(start, hours)| start.plus_hours(hours))
    }

    pub fn has_counts(&self) -> bool {
        self.status.is_counted() || self.status == Status::Abandoned
    }

    pub fn with_abandoned(self, is_abandoned: bool) -> Self {
        let reason = is_abandoned.then(|| "the trainer went back to an earlier step after it saved this one".into());
        let status = if self.unconfirmed { Status::Unconfirmed } else { Status::Scored };
        Self { status: if is_abandoned { Status::Abandoned } else { status }, reason, ..self }
    }

    /// `doubt` is why it is unconfirmed, if it is.
    pub fn with_doubt(self, doubt: Option<String>) -> Self {
        let unconfirmed = doubt.is_some();
        match self.status {
            Status::Abandoned => Self { unconfirmed, ..self },
            _ if unconfirmed => Self { status: Status::Unconfirmed, reason: doubt, unconfirmed, ..self },
            _ => Self { status: Status::Scored, reason: None, unconfirmed, ..self },
        }
    }

    pub fn has_trainers_top1(&self) -> bool {
        self.check.and_then(|check| check.accuracy()) == Some(Agreement::Same)
    }

    /// Whether `--eval_steps` left images out, so that its row is in `results.partial.tsv`.
    pub fn is_partial(&self) -> bool {
        self.status == Status::Scored && self.tally.partial
    }

    /// The steps that have a file, in order.
    pub fn steps(storage: &dyn Storage, evaluation: &EvalNames) -> Result<BTreeSet<Step>> {
        let entries = storage.list(&evaluation.scores_folder())?.unwrap_or_default();
        Ok(entries.iter().filter_map(|entry| score_step(&entry.name)).collect())
    }

    /// A damaged score counts as none, since its checkpoint can be scored again.
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames, step: Step) -> Result<Option<Self>> {
        let name = evaluation.score(step);
        match storage.read(&name, MAX_JSON_BYTES)?.map(|bytes| parse_score::<Self>(&bytes)) {
            Some(Ok(score)) => Ok(Some(score).filter(|score| score.step == step)),
            Some(Err(error @ JsonError::Newer(_))) => bail!("cannot use {}: {error}", storage.locate(&name)),
            Some(Err(error)) => {
                log::warn!("ignoring {}: {error}", storage.locate(&name));
                Ok(None)
            }
            None => Ok(None),
        }
    }

    pub fn write(&self, storage: &dyn Storage, evaluation: &EvalNames) -> Result<()> {
        storage.publish(&evaluation.score(self.step), (serde_json::to_string(&versioned(self))? + "\n").as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const SCORE: &str = r#"{"format_version":1,"step":5,"epoch":0.5,"status":"scored","reason":null,
        "image_size":16,"wall_hours":0.1,"train_hours":0.1,"evaluated_at":1.0,"eval_seconds":0.2,
        "weights":"w","file_version":"ffffffffffffffff","predictions_saved":false,"run_id":"r","data":"d",
        "preprocessing":"p","images":8,"top1_correct":1,"top5_correct":4,"loss":2.0,"bad_images":0,
        "partial":false,"per_class":{"images":[8],"top1_correct":[1],"top5_correct":[4]}}"#;

    #[test]
    fn version_1_is_read_and_a_later_one_is_named() {
        let score: Score = parse_score(SCORE.as_bytes()).unwrap();
        assert_eq!((score.tally.accuracies(), score.file_version), ([12.5, 50.0], Some(u64::MAX)));
        let metrics = Vec::from_iter(score.tally.metrics.iter().map(|(metric, it)| (metric.name(), it.value)));
        assert_eq!(metrics, [("loss", 2.0), ("top1", 12.5), ("top5", 50.0)]);
        assert!(matches!(parse_score::<Score>(br#"{"format_version":2}"#), Err(JsonError::Newer(2))));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_score_is_refused_or_has_finite_accuracies(bytes in damaged(SCORE.into())) {
            if let Ok(score) = parse_score::<Score>(&bytes) {
                prop_assert!(score.tally.accuracies().iter().all(|accuracy| accuracy.is_finite()));
            }
        }
    }
}

//! What `dawnwatch run` stores for one validation pass: the weights, a record, and the trainer's own logits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::hyperparameters::Hyperparameters;
use super::validation_set::ValidationSet;
use crate::config::ImageSize;
use crate::units::{Step, WallTime};

/// These follow the name of the weights.
pub const RECORD_SUFFIX: &str = ".json";
pub const LOGITS_SUFFIX: &str = ".logits";

/// It has the names that `dawnwatch.Run` gives the record inside its checkpoints. They are a stored format.
#[derive(Serialize, Deserialize)]
pub struct PassRecord {
    pub epoch: Option<f64>,
    pub saved_at: WallTime,
    pub image_size: ImageSize,
    pub classes: Option<Vec<String>>,
    pub validation_set: ValidationSet,
    /// The `--eval_name` whose rows the logits give. It is empty for `results.tsv`.
    pub evaluation: String,
    /// The name of the model's class.
    pub model: String,
    /// The id of the model without its weights, in the user's cache.
    pub pickled: Option<String>,
    /// Why there is none.
    pub undescribed: Option<String>,
    /// Why not even the user's code can score the weights again.
    pub unscorable: Option<String>,
    /// In a multi-label run: the probability from which the script was seen to predict a class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f64>,
    /// What scoring them again should give.
    pub metrics: BTreeMap<String, f64>,
    /// Those of the command line.
    #[serde(default)]
    pub settings: Hyperparameters,
}

pub fn checkpoint(step: Step) -> String {
    format!("model.ckpt-{step}.pt")
}

/// Of the weights, the record or the logits.
pub fn step_of(name: &str) -> Option<Step> {
    let weights = owner(name).unwrap_or(name);
    weights.strip_prefix("model.ckpt-")?.strip_suffix(".pt")?.parse().ok()
}

/// The weights that a record or a file of logits belongs to.
pub fn owner(name: &str) -> Option<&str> {
    let weights = name.strip_suffix(RECORD_SUFFIX).or(name.strip_suffix(LOGITS_SUFFIX))?;
    (weights.ends_with(".pt") && weights.contains("model.ckpt-")).then_some(weights)
}

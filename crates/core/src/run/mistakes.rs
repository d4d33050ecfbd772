//! `eval/mistakes.json`: what the report shows of the best checkpoint, kept so that it needs no data.

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::EvalNames;
use super::versioned::{MAX_JSON_BYTES, parse_versioned, versioned};
use crate::units::Step;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Picture {
    pub image: String,
    pub label: usize,
    pub predicted: usize,
    /// The probability given to `predicted`.
    pub confidence: f64,
    /// A JPEG file, in base 64.
    pub thumbnail: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mistakes {
    pub step: Step,
    /// The hash of the checkpoint, as in its score.
    pub weights: Option<String>,
    pub classes: Vec<String>,
    pub pictures: Vec<Picture>,
}

impl Mistakes {
    /// A damaged file counts as none, since the report can do without pictures.
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames) -> Result<Option<Self>> {
        Ok(storage.read(&evaluation.mistakes(), MAX_JSON_BYTES)?.and_then(|bytes| parse_versioned(&bytes).ok()))
    }

    pub fn write(&self, storage: &dyn Storage, evaluation: &EvalNames) -> Result<()> {
        storage.publish(&evaluation.mistakes(), (serde_json::to_string(&versioned(self))? + "\n").as_bytes())
    }
}

//! What reports show of the classes and of the best checkpoint's mistakes, kept so that they need no data.

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::EvalNames;
use super::private;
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
    pub pictures: Vec<Picture>,
}

impl Mistakes {
    /// A damaged file counts as none, since the report can do without pictures.
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames) -> Result<Option<Self>> {
        Ok(storage.read(&evaluation.mistakes(), MAX_JSON_BYTES)?.and_then(|bytes| parse_versioned(&bytes).ok()))
    }

    pub fn write(&self, storage: &dyn Storage, evaluation: &EvalNames) -> Result<()> {
        private::make_folder(storage)?;
        storage.publish(&evaluation.mistakes(), (serde_json::to_string(&versioned(self))? + "\n").as_bytes())
    }
}

/// Where releases 1 and 2 kept both the pictures and the class names, within an evaluation's folder.
pub const EARLIER_FILE: &str = "mistakes.json";

/// In label order. Unlike the pictures, they go wherever the scores do.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct ClassNames {
    pub classes: Vec<String>,
}

impl ClassNames {
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames) -> Result<Option<Self>> {
        let bytes = match storage.read(&evaluation.classes(), MAX_JSON_BYTES)? {
            None => storage.read(&format!("{}/{EARLIER_FILE}", evaluation.folder()), MAX_JSON_BYTES)?,
            bytes => bytes,
        };
        Ok(bytes.and_then(|bytes| parse_versioned(&bytes).ok()))
    }

    pub fn write(&self, storage: &dyn Storage, name: &str) -> Result<()> {
        storage.publish(name, (serde_json::to_string(&versioned(self))? + "\n").as_bytes())
    }
}

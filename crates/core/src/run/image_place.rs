//! Where an evaluation's images were, so that a private page can show some of them later.

use anyhow::Result;
use dawnwatch_storage::{Storage, is_url};
use serde::{Deserialize, Serialize};

use super::names::EvalNames;
use super::private;
use super::validation_set::ValidationSet;
use super::versioned::{MAX_JSON_BYTES, parse_versioned, versioned};
use crate::config::DataSource;

/// The serialised names are a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ImagePlace {
    Data { source: DataSource },
    TrainersSet { set: ValidationSet, has_names: bool },
}

impl ImagePlace {
    /// It is read from any working directory.
    pub fn of_data(source: &DataSource) -> Self {
        let source = match source {
            DataSource::Path(path) if !is_url(path) => {
                DataSource::Path(std::path::absolute(path).unwrap_or(path.clone()))
            }
            other => other.clone(),
        };
        Self::Data { source }
    }

    /// A damaged file counts as none, since a report can do without pictures.
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames) -> Result<Option<Self>> {
        Ok(storage.read(&evaluation.image_place(), MAX_JSON_BYTES)?.and_then(|bytes| parse_versioned(&bytes).ok()))
    }

    pub fn write(&self, storage: &dyn Storage, evaluation: &EvalNames) -> Result<()> {
        private::make_folder(storage)?;
        storage.publish(&evaluation.image_place(), &serde_json::to_vec(&versioned(self))?)
    }

    /// What tells its images from others where a score's conditions cannot: two folds may have the same labels in the
    /// same order.
    pub fn unnamed_snapshot(&self) -> Option<&str> {
        match self {
            Self::TrainersSet { set, has_names: false } => set.snapshot.as_deref(),
            _ => None,
        }
    }
}

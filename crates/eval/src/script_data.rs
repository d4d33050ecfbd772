//! What `dawnwatch run` has recorded of a script's data sets. The serialised names are a stored format.

use std::path::PathBuf;

use anyhow::{Context, Result};
use dawnwatch_core::run::names::TRAINING_DATA;
use dawnwatch_core::run::parse_versioned;
use dawnwatch_storage::Storage;
use serde::Deserialize;

/// It may list a million indices.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
pub struct ScriptData {
    pub working_directory: PathBuf,
    /// How many the training's loader had.
    pub images: Option<usize>,
    /// Whether the training's sampler may leave out images without showing which.
    #[serde(default)]
    pub has_own_sampler: bool,
    /// If a sampler keeps to a part of the training set.
    pub indices: Option<Vec<usize>>,
    pub validation_indices: Option<Vec<usize>>,
    /// This and the next are ids of pickles. `None` if the data set could not be kept.
    pub training_set: Option<String>,
    pub validation_set: Option<String>,
    /// How the validation images' transform prints, with any scaling after it. `None` if that is not all.
    pub transform: Option<String>,
}

#[derive(Deserialize)]
struct File {
    data: ScriptData,
}

impl ScriptData {
    pub fn read(run: &dyn Storage) -> Result<Option<Self>> {
        let file = run.read(TRAINING_DATA, MAX_BYTES)?.map(|bytes| parse_versioned::<File>(&bytes)).transpose();
        Ok(file.with_context(|| format!("cannot use {}", run.locate(TRAINING_DATA)))?.map(|file| file.data))
    }

    /// An export can do without it.
    pub fn transform_in(run: &dyn Storage) -> Option<String> {
        Self::read(run).ok()??.transform
    }
}

//! What a checkpoint's tensors and its network tell.

use anyhow::{Context, Result};
use dawnwatch_core::config::ImageSize;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::{self, ReadError};
use dawnwatch_models::checkpoint::{FormatError, Location};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::record::notes;

/// Who named a described network. The serialised names are a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NamedBy {
    /// The run's own records.
    Run,
    Flag,
    /// `dawnwatch.Run`, which had the model at hand.
    Python,
}

pub struct StoredNetwork {
    pub named_by: NamedBy,
    /// The network that the run's own records named, where the flag was given in spite of them.
    pub overrides: Option<String>,
    pub folder: String,
}

/// What the network tells once it is built or opened.
#[derive(Default)]
pub struct NetworkFacts {
    /// If Python has described it.
    pub name: Option<String>,
    /// How scores name it, if `--network` has named it, now or for the stored description.
    pub flag_value: Option<String>,
    /// Whether the file that `--network` names has been edited since the stored description was made.
    pub has_edited_code: bool,
    /// timm's preprocessing for the architecture, or `Null`.
    pub timm_defaults: Value,
    /// The only size that a described network takes.
    pub described_size: Option<ImageSize>,
    /// The size that the opened checkpoint was trained at, or the only one that its graph takes.
    pub own_size: Option<ImageSize>,
    /// Whether it takes bytes, and so normalises them itself.
    pub takes_bytes: bool,
}

/// A file that cannot be read is left for the scoring to report.
pub fn fits_resnet(checkpoint: &Location, sidecar: &Sidecar) -> bool {
    let read = weights::read(&*checkpoint.storage, &checkpoint.name, None, sidecar, notes);
    !matches!(read, Err(ReadError::Format(FormatError::Unsuitable(_))))
}

/// The shapes of its tensors, by name.
pub fn shapes(checkpoint: &Location) -> Result<Value> {
    let read = || -> Result<Value, ReadError> {
        let files = TensorFiles::read(&*checkpoint.storage, &checkpoint.name)?;
        Ok(files.tensors()?.into_iter().map(|(name, tensor)| (name, tensor.shape)).collect())
    };
    read().with_context(|| format!("cannot use {}", checkpoint.path()))
}

/// Whether [`shapes`] failed only because of the file that it was given.
pub fn is_damage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ReadError::Gone | ReadError::Format(FormatError::Damaged(_))))
}

//! What is stored of `--average`: the checkpoints in each mean, and those that the next ones need.

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::AVERAGING;
use super::private;
use super::versioned::{MAX_JSON_BYTES, parse_versioned, versioned};
use crate::units::Step;

/// One of the checkpoints in a mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub step: Step,
    /// As in its own score.
    pub weights: String,
}

/// The checkpoints that are not to be deleted, though they have their scores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needed {
    /// This one and all later ones.
    pub from: Step,
    /// Those of the best mean, which may still have to be exported.
    pub also: Vec<Step>,
}

impl Needed {
    pub fn contains(&self, step: Step) -> bool {
        step >= self.from || self.also.contains(&step)
    }

    /// A damaged file needs them all.
    pub fn read(storage: &dyn Storage) -> Result<Option<Self>> {
        Ok(storage.read(AVERAGING, MAX_JSON_BYTES)?.map(|bytes| parse_versioned(&bytes).unwrap_or_default()))
    }

    pub fn write(&self, storage: &dyn Storage) -> Result<()> {
        private::make_folder(storage)?;
        storage.publish(AVERAGING, &serde_json::to_vec(&versioned(self))?)
    }
}

//! `eval/overlap.json`: how many validation images are also training images. It names none, so it may be passed on.

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::EvalNames;
use super::versioned::{MAX_JSON_BYTES, parse_versioned, versioned};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overlap {
    pub identical: usize,
    /// All the validation images.
    pub images: usize,
}

impl Overlap {
    /// A damaged file counts as none, since the images can be compared again.
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames) -> Result<Option<Self>> {
        Ok(storage.read(&evaluation.overlap(), MAX_JSON_BYTES)?.and_then(|bytes| parse_versioned(&bytes).ok()))
    }

    pub fn write(self, storage: &dyn Storage, evaluation: &EvalNames) -> Result<()> {
        storage.publish(&evaluation.overlap(), &serde_json::to_vec(&versioned(&self))?)
    }

    /// `None` if there is nothing to tell.
    pub fn warning(self) -> Option<String> {
        let Self { identical, images } = self;
        let verb = if identical == 1 { "is" } else { "are" };
        let remedy = "`dawnwatch audit` lists them, and gives the score without them";
        (identical > 0).then(|| {
            format!("{identical} of the {images} validation images {verb} among the training images; {remedy}")
        })
    }
}

//! The trainer's own validation set, as a checkpoint of `dawnwatch run` or `Run(val=)` names it.

use dawnwatch_metrics::{Label, Problem};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

/// The serialised names are a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValidationSet {
    /// Of its labels and file names, so it is the same at every image size.
    pub id: String,
    pub images: usize,
    #[serde(default, skip_serializing_if = "Problem::is_single_label")]
    pub problem: Problem,
    /// The id of the tensors that entered the model.
    pub snapshot: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_snapshot_because: Option<String>,
}

impl ValidationSet {
    pub fn id_of(labels: &[Label], names: Option<&[String]>) -> String {
        let mut hash = Xxh3::new();
        for label in labels {
            label.classes().iter().for_each(|&class| hash.update(&(class as u64).to_le_bytes()));
            if let Label::Several(_) = label {
                hash.update(&u64::MAX.to_le_bytes());
            }
        }
        for name in names.unwrap_or_default() {
            hash.update(name.as_bytes());
            hash.update(b"\0");
        }
        format!("{:016x}", hash.digest())
    }
}

//! The trainer's log of progress and saves, one JSON object a line. It is how an evaluator learns
//! of a checkpoint that was deleted before it ever looked.

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::JOURNAL;
use super::versioned::{parse_versioned, versioned};
use crate::units::Step;

const CHUNK: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// Means over the steps since the last such line.
    Progress {
        step: Step,
        loss: f64,
        /// The share of the training images, as augmented, that were classified correctly.
        top1: Option<f64>,
        learning_rate: f64,
        image_size: usize,
        images_per_second: f64,
        train_seconds: f64,
    },
    /// Written once the checkpoint is in place.
    Saved { step: Step },
}

pub fn append(storage: &dyn Storage, event: &Event) -> Result<()> {
    storage.append(JOURNAL, (serde_json::to_string(&versioned(event))? + "\n").as_bytes())
}

/// Reads each line once, however long the journal grows.
#[derive(Clone, Default)]
pub struct Reader {
    offset: u64,
}

impl Reader {
    /// Passes on the whole lines added since the last call; one that a crash tore is left out.
    /// Returns whether an unfinished line remains.
    pub fn read_new(&mut self, storage: &dyn Storage, mut visit: impl FnMut(Event)) -> Result<bool> {
        loop {
            let bytes = storage.read_range(JOURNAL, self.offset, CHUNK)?.unwrap_or_default();
            let at_end = (bytes.len() as u64) < CHUNK;
            let whole_len = match memchr::memrchr(b'\n', &bytes) {
                Some(last) => last + 1,
                None if at_end => 0,
                None => bytes.len(),
            };
            let lines = bytes[..whole_len].split(|&byte| byte == b'\n');
            for event in lines.filter_map(|line| parse_versioned(line).ok()) {
                visit(event);
            }
            self.offset += whole_len as u64;
            if at_end {
                return Ok(whole_len < bytes.len());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_storage::LocalDisk;
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const LINE: &str = "{\"format_version\":1,\"event\":\"saved\",\"step\":3}\n";

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn damage_costs_no_later_line(bytes in damaged(LINE.repeat(3).into())) {
            let folder = tempfile::tempdir().unwrap();
            let disk = LocalDisk::new(folder.path());
            let mut reader = Reader::default();
            disk.append(JOURNAL, &bytes).unwrap();
            if reader.read_new(&disk, drop).unwrap() {
                disk.append(JOURNAL, b"\n").unwrap();
            }
            append(&disk, &Event::Saved { step: Step(9) }).unwrap();
            let mut events = Vec::new();
            reader.read_new(&disk, |event| events.push(event)).unwrap();
            prop_assert_eq!(events.last(), Some(&Event::Saved { step: Step(9) }));
        }
    }
}

//! `run.json`: what makes a directory one particular run.

use anyhow::{Context, Result};
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::{RUN, TRAINER_LOCK};
use super::{MAX_JSON_BYTES, parse_versioned, versioned};
use crate::config::{RunConfig, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunFile {
    pub run_id: String,
    /// What `START` holds, should that be lost.
    pub started_at: f64,
    pub config: RunConfig,
    pub classes: Vec<String>,
}

impl RunFile {
    pub fn new(config: RunConfig, classes: Vec<String>, started_at: f64) -> Self {
        Self { run_id: format!("{:016x}", rand::random::<u64>()), started_at, config, classes }
    }

    pub fn read(storage: &dyn Storage) -> Result<Option<Self>> {
        let parse = |bytes: Vec<u8>| {
            parse_versioned(&bytes).with_context(|| {
                format!("cannot use {} (restore it, or choose another --model_dir)", storage.locate(RUN))
            })
        };
        storage.read(RUN, MAX_JSON_BYTES)?.map(parse).transpose()
    }

    /// Other trainers have files of this name too.
    pub fn read_if_ours(storage: &dyn Storage) -> Result<Option<Self>> {
        Self::read(storage).or_else(|error| {
            let text = text::decode(&storage.read_range(RUN, 0, MAX_JSON_BYTES)?.unwrap_or_default());
            let is_anothers = !text.contains("format_version") && storage.stat(TRAINER_LOCK)?.is_none();
            if is_anothers { Ok(None) } else { Err(error) }
        })
    }

    pub fn write(&self, storage: &dyn Storage) -> Result<()> {
        storage.publish(RUN, (serde_json::to_string_pretty(&versioned(self))? + "\n").as_bytes())
    }
}

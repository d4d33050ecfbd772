//! `run.json`: what makes a directory one particular run.

use anyhow::{Context, Result};
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

use super::names::{RUN, TRAINER_LOCK};
use super::versioned::{MAX_JSON_BYTES, versioned};
use crate::config::{RunConfig, text};
use crate::migrations::parse_run_file;
use crate::units::WallTime;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunFile {
    pub run_id: String,
    /// A copy of `START`, in case that is lost.
    pub started_at: WallTime,
    pub config: RunConfig,
    pub classes: Vec<String>,
}

impl RunFile {
    pub fn new(config: RunConfig, classes: Vec<String>, started_at: WallTime) -> Self {
        Self { run_id: format!("{:016x}", rand::random::<u64>()), started_at, config, classes }
    }

    pub fn read(storage: &dyn Storage) -> Result<Option<Self>> {
        let Some(bytes) = storage.read(RUN, MAX_JSON_BYTES)? else { return Ok(None) };
        let run = parse_run_file(&bytes).with_context(|| {
            format!("cannot use {} (restore it, or choose another --model_dir)", storage.locate(RUN))
        })?;
        Ok(Some(run))
    }

    /// As [`Self::read`], but `None` for a `run.json` that another trainer has written.
    pub fn read_if_ours(storage: &dyn Storage) -> Result<Option<Self>> {
        let error = match Self::read(storage) {
            Ok(run) => return Ok(run),
            Err(error) => error,
        };
        let text = text::decode(&storage.read_range(RUN, 0, MAX_JSON_BYTES)?.unwrap_or_default());
        let is_ours = text.contains("format_version") || storage.stat(TRAINER_LOCK)?.is_some();
        if is_ours { Err(error) } else { Ok(None) }
    }

    pub fn write(&self, storage: &dyn Storage) -> Result<()> {
        storage.publish(RUN, (serde_json::to_string_pretty(&versioned(self))? + "\n").as_bytes())
    }
}

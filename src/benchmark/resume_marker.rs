//! Which folder each long trial is in, so that an interrupted command can go on where it stopped.

use std::sync::LazyLock;

use anyhow::Result;
use dawnwatch_core::run::{parse_versioned, versioned};
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::case::{Case, ExecutionMode};

const MAX_BYTES: u64 = 4096;

/// Another build must not reuse this one's results, whatever its version says.
static EXECUTABLE_HASH: LazyLock<u64> = LazyLock::new(|| match std::env::current_exe().and_then(std::fs::read) {
    Ok(bytes) => xxh3_64(&bytes),
    Err(_) => rand::random(),
});

#[derive(Serialize, Deserialize)]
pub struct ResumeMarker {
    pub execution_id: String,
    /// Whether its summary is final, and only later trials are still to run.
    pub is_finished: bool,
}

/// Where one trial's marker is kept.
pub struct MarkerFile<'a> {
    output: &'a dyn Storage,
    /// `None` for a benchmark that is too short to be worth continuing. Nothing is then read or written.
    name: Option<String>,
}

impl<'a> MarkerFile<'a> {
    pub fn new(output: &'a dyn Storage, case: &Case, trial: usize) -> Self {
        let is_long =
            case.mode != ExecutionMode::Performance && case.checkpoint.is_none() && case.skip_reason.is_none();
        let name = is_long.then(|| format!(".unfinished/{}-{trial}-{:016x}.json", case.name, settings_hash(case)));
        Self { output, name }
    }

    /// `None` also if the marker is damaged, or its trial's folder has gone.
    pub fn read(&self) -> Result<Option<ResumeMarker>> {
        let Some(name) = &self.name else { return Ok(None) };
        let Some(bytes) = self.output.read(name, MAX_BYTES)? else { return Ok(None) };
        let Ok(marker) = parse_versioned::<ResumeMarker>(&bytes) else { return Ok(None) };
        let id = &marker.execution_id;
        let is_timestamp = !id.is_empty() && id.chars().all(|c| c.is_ascii_digit() || c == '-');
        if !is_timestamp || self.output.stat(id)?.is_none() {
            return Ok(None);
        }
        Ok(Some(marker))
    }

    pub fn write(&self, marker: &ResumeMarker) -> Result<()> {
        let Some(name) = &self.name else { return Ok(()) };
        self.output.publish(name, &serde_json::to_vec(&versioned(marker))?)
    }

    pub fn delete(&self) -> Result<()> {
        let Some(name) = &self.name else { return Ok(()) };
        self.output.delete(name)
    }
}

/// A hash of this build, and of the flags that affect the result.
fn settings_hash(case: &Case) -> u64 {
    let mut flags = case.flags.clone();
    flags.remove("python");
    xxh3_64_with_seed(format!("{flags:?}").as_bytes(), *EXECUTABLE_HASH)
}

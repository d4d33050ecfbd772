//! What lets an interrupted command go on where it stopped: which folder each long trial is in.

use std::sync::LazyLock;

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Case, ExecutionMode};
use crate::run::{parse_versioned, versioned};

/// Another build must not pass on this one's numbers, whatever its version says.
static BUILD: LazyLock<u64> = LazyLock::new(|| {
    std::env::current_exe().and_then(std::fs::read).map_or_else(|_| rand::random(), |bytes| xxh3_64(&bytes))
});

#[derive(Serialize, Deserialize)]
pub struct Bookmark {
    pub execution_id: String,
    /// Whether its summary stands, and only later trials are still to run.
    pub is_finished: bool,
}

impl Bookmark {
    /// `None` for a benchmark that is too short to be worth continuing.
    pub fn name(case: &Case, trial: usize) -> Option<String> {
        let is_long = case.mode != ExecutionMode::Performance && case.checkpoint.is_none() && case.lacks.is_none();
        let mut flags = case.flags.clone();
        flags.remove("python");
        let key = || xxh3_64_with_seed(format!("{flags:?}").as_bytes(), *BUILD);
        is_long.then(|| format!(".unfinished/{}-{trial}-{:016x}.json", case.name, key()))
    }

    pub fn read(output: &dyn Storage, name: &str) -> Result<Option<Self>> {
        let is_plain = |id: &str| !id.is_empty() && id.chars().all(|c| c.is_ascii_digit() || c == '-');
        let found = output.read(name, 4096)?.and_then(|bytes| parse_versioned::<Self>(&bytes).ok());
        let Some(found) = found.filter(|found| is_plain(&found.execution_id)) else { return Ok(None) };
        Ok(output.stat(&found.execution_id)?.map(|_| found))
    }

    pub fn write(&self, output: &dyn Storage, name: &str) -> Result<()> {
        output.publish(name, &serde_json::to_vec(&versioned(self))?)
    }
}

//! What an evaluator that is started again needs to go on with a sweep: runs may have ended while it was away.
//!
//! It is in the user's cache, since nothing of ours is written above a run that is still the only one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::config::cache_folder;
use dawnwatch_core::run::{MAX_JSON_BYTES, parse_versioned, versioned};
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::StorageHandle;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// A sweep that no evaluator has followed for this long is over.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3 * 24 * 3600);
const RENEWED_AFTER: Duration = Duration::from_secs(3600);

/// The serialised names are a stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Remembered {
    /// Every run that has changed since then belongs to the sweep.
    pub since: WallTime,
    /// And so do these.
    pub followed: BTreeSet<String>,
    /// The run that has the `--output_dir` itself.
    pub in_output_dir: Option<String>,
}

pub struct Memory {
    /// Its folder and its name. `None` without a cache.
    file: Option<(StorageHandle, String)>,
    pub is_from_earlier: bool,
    pub content: Remembered,
    stored: Option<(Remembered, Instant)>,
}

fn read(folder: &StorageHandle, name: &str) -> Option<Remembered> {
    folder.stat(name).ok()?.filter(|file| WallTime::from(file.modified).elapsed() < FORGOTTEN_AFTER)?;
    parse_versioned(&folder.read(name, MAX_JSON_BYTES).ok()??).ok()
}

impl Memory {
    pub fn open(paths: &[PathBuf], output_dir: Option<&Path>, eval_name: &str) -> Self {
        let absolute = |path: &Path| PathBuf::from_iter(std::path::absolute(path).unwrap_or(path.into()).components());
        let key =
            format!("{:?}", (Vec::from_iter(paths.iter().map(|it| absolute(it))), output_dir.map(absolute), eval_name));
        let folder = cache_folder().and_then(|cache| dawnwatch_storage::open(&cache.join("sweeps")));
        let file = folder.ok().map(|folder| (folder, format!("{:016x}.json", xxh3_64(key.as_bytes()))));
        let earlier = file.as_ref().and_then(|(folder, name)| read(folder, name));
        let new = Remembered { since: WallTime::now(), followed: BTreeSet::new(), in_output_dir: None };
        Self { file, is_from_earlier: earlier.is_some(), content: earlier.unwrap_or(new), stored: None }
    }

    /// If it has changed, or is getting old.
    pub fn store(&mut self) {
        let is_current = |(stored, at): &(Remembered, Instant)| *stored == self.content && at.elapsed() < RENEWED_AFTER;
        let Some((folder, name)) = self.file.as_ref().filter(|_| !self.stored.as_ref().is_some_and(is_current)) else {
            return;
        };
        let write = || -> Result<()> { folder.publish(name, &serde_json::to_vec(&versioned(&self.content))?) };
        if let Err(error) = write() {
            log::debug!("{error:#}");
        }
        self.stored = Some((self.content.clone(), Instant::now()));
    }

    pub fn forget(&mut self) {
        if let Some((folder, name)) = &self.file {
            let _it_expires_anyway = folder.delete(name);
        }
    }
}

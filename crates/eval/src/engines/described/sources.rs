//! The user's files that a network was built from. A description is stale once one of them has changed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// A larger file is data.
const MAX_BYTES: u64 = 16 << 20;

/// The hash of each file, by its path. This is a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sources(BTreeMap<String, String>);

fn hash_of(path: &Path) -> Option<String> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= MAX_BYTES)?;
    Some(format!("{:016x}", xxh3_64(&fs::read(path).ok()?)))
}

impl Sources {
    pub fn read(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let entry = |path: PathBuf| Some((path.canonicalize().ok()?.to_str()?.to_owned(), hash_of(&path)?));
        Self(paths.into_iter().filter_map(entry).collect())
    }

    /// Whether `file` is among them, and all are still as they were.
    pub fn are_current_for(&self, file: &Path) -> bool {
        *self == Self::read(self.0.keys().map(PathBuf::from).chain([file.to_owned()]))
    }

    /// One that is missing does not count, since a description is also for hosts that lack the code.
    pub fn first_edited(&self) -> Option<&str> {
        let is_edited = |(path, then): &(&String, &String)| hash_of(Path::new(path)).is_some_and(|now| now != **then);
        self.0.iter().find(is_edited).map(|(path, _)| path.as_str())
    }

    /// Sorted, so that they are the same wherever the files are.
    pub fn hashes(&self) -> Vec<&str> {
        let mut hashes: Vec<&str> = self.0.values().map(String::as_str).collect();
        hashes.sort_unstable();
        hashes
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

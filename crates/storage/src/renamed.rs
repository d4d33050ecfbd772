//! Storage in which some files or folders have other names than their users know them by.

use std::ops::Deref;

use anyhow::Result;

use crate::interface::{Entry, LockAttempt, Sharing, Storage};
use crate::pacing::Pacing;

pub struct Renamed<Inner> {
    pub storage: Inner,
    /// Each usual name, and the name that stands for it in any part of a path.
    pub names: Vec<(String, String)>,
}

impl<Inner> Renamed<Inner> {
    fn stored(&self, path: &str) -> String {
        let substitute =
            |part: &str| self.names.iter().find(|(usual, _)| usual == part).map(|(_, stored)| stored.as_str());
        Vec::from_iter(path.split('/').map(|part| substitute(part).unwrap_or(part))).join("/")
    }
}

impl<'a, Inner: Deref<Target = dyn Storage + 'a> + Send + Sync> Storage for Renamed<Inner> {
    fn locate(&self, name: &str) -> String {
        self.storage.locate(&self.stored(name))
    }

    fn pacing(&self) -> Pacing {
        self.storage.pacing()
    }

    fn never_make_again(&self) {
        self.storage.never_make_again();
    }

    fn give_way_to_deletions(&self, own: &[String]) {
        self.storage.give_way_to_deletions(&Vec::from_iter(own.iter().map(|name| self.stored(name))));
    }

    fn wait_out_deletions(&self) -> Result<()> {
        self.storage.wait_out_deletions()
    }

    fn stop_waiting(&self) {
        self.storage.stop_waiting();
    }

    /// What really has a usual name is listed too, so that its folder is not taken for an empty one.
    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>> {
        let mut entries = self.storage.list(&self.stored(folder))?;
        for entry in entries.iter_mut().flatten() {
            if let Some((usual, _)) = self.names.iter().find(|(_, stored)| *stored == entry.name) {
                entry.name.clone_from(usual);
            }
        }
        Ok(entries)
    }

    fn stat(&self, name: &str) -> Result<Option<Entry>> {
        Ok(self.storage.stat(&self.stored(name))?.map(|entry| Entry { name: name.to_owned(), ..entry }))
    }

    fn read(&self, name: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        self.storage.read(&self.stored(name), limit)
    }

    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>> {
        self.storage.read_range(&self.stored(name), offset, len)
    }

    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.storage.publish(&self.stored(name), bytes)
    }

    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.storage.compare_and_swap(&self.stored(name), old, new)
    }

    fn replace(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.storage.replace(&self.stored(name), old, new)
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.storage.append(&self.stored(name), bytes)
    }

    fn flush(&self) -> Result<()> {
        self.storage.flush()
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.storage.rename(&self.stored(from), &self.stored(to))
    }

    fn replace_folder(&self, from: &str, to: &str, commit_file: &str) -> Result<()> {
        self.storage.replace_folder(&self.stored(from), &self.stored(to), &self.stored(commit_file))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.storage.delete(&self.stored(name))
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        self.storage.delete_folder(&self.stored(name))
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt> {
        self.storage.lock(&self.stored(name), sharing)
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        self.storage.is_locked(&self.stored(name))
    }
}

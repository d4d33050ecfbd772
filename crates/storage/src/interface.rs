//! What disks and buckets have in common.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;

use crate::pacing::Pacing;

pub type StorageHandle = Arc<dyn Storage>;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub is_folder: bool,
    pub size: u64,
    pub modified: SystemTime,
    /// Changes whenever the content may have.
    pub version: u64,
}

/// Held until it is dropped or its process ends, however that ends.
pub type Lock = Box<dyn Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Alone,
    /// Held together with other sharers, but not with a holder that is alone.
    Shared,
}

pub enum LockAttempt {
    Granted(Lock),
    /// Who holds it.
    Refused(String),
}

/// One file or folder cannot be reached, and trying again does not help. Others may be sound.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Inaccessible(pub(crate) String);

/// `None` always means that the thing does not exist; failing to find out is an error.
pub trait Storage: Send + Sync {
    /// Where `name` is, for messages.
    fn locate(&self, name: &str) -> String;

    fn pacing(&self) -> Pacing {
        Pacing::DISK
    }

    /// From now on a write fails with [`crate::Moved`] if the top folder is not there. A bucket's folders cannot move.
    fn never_make_again(&self) {}

    /// For a folder that its owner may delete. From now on a write waits while that goes on, and once the folder has been
    /// emptied fails with [`crate::Moved`], until this is called again. `own` are names that nobody else should remove.
    fn give_way_to_deletions(&self, _own: &[String]) {}

    /// Waits and fails as such a write would.
    fn wait_out_deletions(&self) -> Result<()> {
        Ok(())
    }

    /// For work that is ending: soon no request through this handle, from any thread, waits for a failing bucket.
    fn stop_waiting(&self) {}

    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>>;

    fn stat(&self, name: &str) -> Result<Option<Entry>>;

    /// Up to `len` bytes from `offset`; fewer at the end of the file.
    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>>;

    /// Replaces or creates a file, and its folders, so that readers and crashes see all of it
    /// or none.
    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Publishes `new` only if the file holds `old`, or with `None` does not exist. Returns whether it now holds
    /// `new`. Unlike the other writes, any number of processes may try this at once.
    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool>;

    /// The same for a file that has one writer, but that a person may save at any moment.
    fn replace(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.compare_and_swap(name, old, new)
    }

    /// Adds to the end of a file, creating it if need be. A crash may leave only a part, or none before a flush.
    fn append(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Makes a file hold `content`, of which it holds the first `stored_len` bytes already. Readers see the change at
    /// once. Where it can, it appends, so that `tail -f` and other readers with the file open go on working.
    fn extend(&self, name: &str, content: &[u8], stored_len: usize) -> Result<()> {
        if stored_len == content.len() {
            return Ok(());
        }
        // A read-only file can still be replaced.
        let is_appended = !self.pacing().is_object_store && self.append(name, &content[stored_len..]).is_ok();
        if !is_appended && !self.replace(name, Some(&content[..stored_len]), content)? {
            anyhow::bail!("{} was changed while it was being written", self.locate(name));
        }
        Ok(())
    }

    /// Returns once all that was appended is stored.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Renames a file or a folder.
    fn rename(&self, from: &str, to: &str) -> Result<()>;

    /// Puts the folder `from` in the place of `to`, so that readers and crashes see one or the
    /// other, and removes the old one. A bucket can only promise that `commit_file` is written after the others.
    fn replace_folder(&self, from: &str, to: &str, commit_file: &str) -> Result<()>;

    /// Succeeds if the file is gone already.
    fn delete(&self, name: &str) -> Result<()>;

    fn delete_folder(&self, name: &str) -> Result<()>;

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt>;

    fn is_locked(&self, name: &str) -> Result<bool>;

    /// A whole file, refused if it has more than `limit` bytes.
    fn read(&self, name: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.stat(name)? else { return Ok(None) };
        check_size(&self.locate(name), entry.size, limit)?;
        self.read_range(name, 0, limit)
    }
}

pub fn check_size(place: &str, size: u64, limit: u64) -> Result<()> {
    anyhow::ensure!(
        size <= limit,
        "{place} has {size} bytes, more than the limit of {limit} for such a file; move it away"
    );
    Ok(())
}

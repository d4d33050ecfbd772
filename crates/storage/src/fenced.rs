//! Storage that can be written only while a lease is held.

use anyhow::Result;

use super::lease::Lease;
use super::{Claim, Entry, SharedStorage, Sharing, Storage};

/// A bucket takes larger files in parts, and then takes no condition.
const LARGEST_CONDITIONAL: usize = 16 << 20;

/// A write that comes too late fails with [`super::lease::Lost`].
pub struct Fenced {
    pub storage: SharedStorage,
    pub lease: Lease,
}

impl Fenced {
    fn guarded<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.lease.confirm()?;
        // A successor's work is the likeliest cause of a failure.
        write().or_else(|error| self.lease.confirm().and(Err(error)))
    }
}

impl Storage for Fenced {
    fn locate(&self, name: &str) -> String {
        self.storage.locate(name)
    }

    fn is_bucket(&self) -> bool {
        self.storage.is_bucket()
    }

    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>> {
        self.storage.list(folder)
    }

    fn stat(&self, name: &str) -> Result<Option<Entry>> {
        self.storage.stat(name)
    }

    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>> {
        self.storage.read_range(name, offset, len)
    }

    /// The file is read before the lease is confirmed. So however long this process is paused, and wherever, it
    /// cannot replace what a successor has written.
    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if self.is_bucket() && bytes.len() > LARGEST_CONDITIONAL {
            return self.guarded(|| self.storage.publish(name, bytes));
        }
        while !self.swap(name, self.read_range(name, 0, u64::MAX)?.as_deref(), bytes)? {}
        Ok(())
    }

    fn swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.guarded(|| self.storage.swap(name, old, new))
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.guarded(|| self.storage.append(name, bytes))
    }

    fn flush(&self) -> Result<()> {
        self.storage.flush()
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        match self.is_bucket().then(|| self.list(from)).transpose()?.flatten() {
            // A bucket moves a folder file by file, and the lease may be lost between any two.
            Some(entries) => entries.iter().try_for_each(|Entry { name, is_folder, .. }| {
                let from = format!("{from}/{name}");
                // Some stores go on listing a folder that has been emptied.
                if *is_folder && self.stat(&from)?.is_none() {
                    Ok(())
                } else {
                    self.rename(&from, &format!("{to}/{name}"))
                }
            }),
            None => self.guarded(|| self.storage.rename(from, to)),
        }
    }

    fn replace_folder(&self, from: &str, to: &str, last: &str) -> Result<()> {
        self.guarded(|| self.storage.replace_folder(from, to, last))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.guarded(|| self.storage.delete(name))
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        self.guarded(|| self.storage.delete_folder(name))
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<Claim> {
        self.storage.lock(name, sharing)
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        self.storage.is_locked(name)
    }
}

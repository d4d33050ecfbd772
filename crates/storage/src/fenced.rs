//! Storage that can be written only while a lease is held.

use anyhow::Result;

use super::interface::{Entry, LockAttempt, Sharing, Storage, StorageHandle};
use super::lease::Lease;
use super::pacing::Pacing;

/// A bucket takes larger files in parts, and then takes no condition.
const LARGEST_CONDITIONAL: usize = 16 << 20;

/// A write that comes too late fails with [`super::lease::LeaseLost`].
pub struct Fenced {
    pub storage: StorageHandle,
    pub lease: Lease,
}

impl Fenced {
    fn guarded<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.lease.confirm()?;
        let outcome = write();
        if outcome.is_err() {
            // A successor's work is the likeliest cause of a failure, and the more useful one to report.
            self.lease.confirm()?;
        }
        outcome
    }
}

impl Storage for Fenced {
    fn locate(&self, name: &str) -> String {
        self.storage.locate(name)
    }

    fn pacing(&self) -> Pacing {
        self.storage.pacing()
    }

    fn wait_out_deletions(&self) -> Result<()> {
        self.storage.wait_out_deletions()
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
        if self.pacing().is_object_store && bytes.len() > LARGEST_CONDITIONAL {
            return self.guarded(|| self.storage.publish(name, bytes));
        }
        loop {
            let old = self.read_range(name, 0, u64::MAX)?;
            if self.compare_and_swap(name, old.as_deref(), bytes)? {
                return Ok(());
            }
        }
    }

    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.guarded(|| self.storage.compare_and_swap(name, old, new))
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.guarded(|| self.storage.append(name, bytes))
    }

    fn flush(&self) -> Result<()> {
        self.storage.flush()
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let entries = if self.pacing().is_object_store { self.list(from)? } else { None };
        let Some(entries) = entries else { return self.guarded(|| self.storage.rename(from, to)) };
        // A bucket moves a folder file by file, and the lease may be lost between any two.
        for entry in entries {
            let inner = format!("{from}/{}", entry.name);
            // Some stores go on listing a folder that has been emptied.
            if !entry.is_folder || self.stat(&inner)?.is_some() {
                self.rename(&inner, &format!("{to}/{}", entry.name))?;
            }
        }
        Ok(())
    }

    fn replace_folder(&self, from: &str, to: &str, commit_file: &str) -> Result<()> {
        self.guarded(|| self.storage.replace_folder(from, to, commit_file))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.guarded(|| self.storage.delete(name))
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        self.guarded(|| self.storage.delete_folder(name))
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt> {
        self.storage.lock(name, sharing)
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        self.storage.is_locked(name)
    }
}

//! A storage double that fails on request.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::{Result, ensure};
use dawnwatch_storage::{Entry, LocalDisk, LockAttempt, Sharing, Storage};

/// A local disk on which one write fails, and every later one: what a crash leaves behind.
/// The failing append is torn in half.
pub struct Faulty {
    disk: LocalDisk,
    fail_at: usize,
    writes: AtomicUsize,
    /// Of the model directory itself.
    pub fail_listings: AtomicBool,
}

impl Faulty {
    pub fn new(root: &Path, fail_at: usize) -> Arc<Self> {
        Arc::new(Self { disk: LocalDisk::new(root), fail_at, writes: 0.into(), fail_listings: false.into() })
    }

    pub fn has_failed(&self) -> bool {
        self.writes.load(SeqCst) > self.fail_at
    }

    fn write(&self) -> Result<()> {
        ensure!(self.writes.fetch_add(1, SeqCst) < self.fail_at, "injected write failure");
        Ok(())
    }
}

impl Storage for Faulty {
    fn locate(&self, name: &str) -> String {
        self.disk.locate(name)
    }

    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>> {
        ensure!(!(folder.is_empty() && self.fail_listings.load(SeqCst)), "injected listing failure");
        self.disk.list(folder)
    }

    fn stat(&self, name: &str) -> Result<Option<Entry>> {
        self.disk.stat(name)
    }

    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>> {
        self.disk.read_range(name, offset, len)
    }

    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write().and_then(|()| self.disk.publish(name, bytes))
    }

    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.write().and_then(|()| self.disk.compare_and_swap(name, old, new))
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if self.writes.load(SeqCst) == self.fail_at {
            self.disk.append(name, &bytes[..bytes.len() / 2])?;
        }
        self.write().and_then(|()| self.disk.append(name, bytes))
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.write().and_then(|()| self.disk.rename(from, to))
    }

    fn replace_folder(&self, from: &str, to: &str, commit_file: &str) -> Result<()> {
        self.write().and_then(|()| self.disk.replace_folder(from, to, commit_file))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.write().and_then(|()| self.disk.delete(name))
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        self.write().and_then(|()| self.disk.delete_folder(name))
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt> {
        self.disk.lock(name, sharing)
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        self.disk.is_locked(name)
    }
}

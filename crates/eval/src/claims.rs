//! Claims: leases in `.eval.claims/` by which evaluators with `--shared` say what they are working on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_storage::lease::{Lease, LeaseState, LeaseWatcher, OnRelease, WORST_CLOCK_SKEW};
use dawnwatch_storage::{Fenced, StorageHandle};

use crate::tick::WouldBlock;

pub struct Claims {
    storage: StorageHandle,
    folder: String,
    term: Duration,
    watcher: LeaseWatcher,
}

impl Claims {
    pub fn new(storage: StorageHandle, folder: String, term: Duration) -> Self {
        Self { storage, folder, term, watcher: LeaseWatcher::default() }
    }

    /// When to look again at another evaluator's claim.
    pub fn retry_time(&self) -> Instant {
        Instant::now() + self.retry_interval()
    }

    fn retry_interval(&self) -> Duration {
        (self.term / 4).min(self.storage.pacing().poll_interval)
    }

    /// Returns storage that can be written for as long as the claim holds. Dropping it gives the claim up.
    /// `None` if another evaluator has the claim.
    pub fn try_take(&mut self, subject: &str) -> Result<Option<StorageHandle>> {
        let name = self.file_name(subject);
        let found = self.watcher.look(&self.storage, &name, WORST_CLOCK_SKEW)?;
        if matches!(found.state, LeaseState::Held { .. }) {
            return Ok(None);
        }
        self.watcher.forget(&name);
        let lease = Lease::take(&self.storage, &name, found.content.as_deref(), self.term, OnRelease::Delete)?;
        let Some(lease) = lease else { return Ok(None) };
        if let LeaseState::Expired { holder } = found.state {
            log::info!("taking over the claim `{subject}` from {holder}");
        }
        Ok(Some(Arc::new(Fenced { storage: self.storage.clone(), lease })))
    }

    /// As [`Self::try_take`], for a claim that the evaluator cannot go on without. It fails with [`WouldBlock`].
    pub fn take(&mut self, subject: &str) -> Result<StorageHandle> {
        Ok(self.try_take(subject)?.ok_or(WouldBlock { retry_at: Instant::now() + self.retry_interval() / 4 })?)
    }

    /// Removes every claim whose subject `is_finished`, whoever holds it.
    pub fn remove(&self, is_finished: impl Fn(&str) -> bool) -> Result<()> {
        for claim in self.storage.list(&self.folder)?.unwrap_or_default() {
            if is_finished(&claim.name) {
                self.storage.delete(&self.file_name(&claim.name))?;
            }
        }
        Ok(())
    }

    fn file_name(&self, subject: &str) -> String {
        format!("{}/{subject}", self.folder)
    }
}

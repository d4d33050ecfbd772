//! Claims: leases in `.eval.claims/` by which evaluators with `--shared` say what they are working on.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_storage::lease::{Lease, LeaseState, LeaseWatcher, OnRelease, WORST_CLOCK_SKEW};
use dawnwatch_storage::{Fenced, StorageHandle};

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

    /// How long to leave another evaluator's claim before looking at it again.
    pub fn retry_interval(&self) -> Duration {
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

    /// As [`Self::try_take`], but it waits for the claim.
    pub fn take(&mut self, subject: &str) -> Result<StorageHandle> {
        loop {
            if let Some(claim) = self.try_take(subject)? {
                return Ok(claim);
            }
            std::thread::sleep(self.retry_interval() / 4);
        }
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

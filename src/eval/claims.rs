//! How evaluators with `--shared` divide the work: a lease for each step, and one for the exports and the report.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_storage::lease::{Ending, Lease, Onlooker, Standing, WORST_SKEW_SECS};
use dawnwatch_storage::{Fenced, SharedStorage};

use crate::run::names::Evaluation;

/// The claim on all that is derived from the scores, except the tables.
pub const OUTPUTS: &str = "outputs";

pub struct Claims {
    storage: SharedStorage,
    folder: String,
    seconds: f64,
    onlooker: Onlooker,
}

impl Claims {
    pub fn new(storage: SharedStorage, evaluation: &Evaluation, seconds: f64) -> Self {
        Self { storage, folder: evaluation.claims(), seconds, onlooker: Onlooker::default() }
    }

    /// How long to leave another's claim before looking at it again.
    pub fn patience_secs(&self) -> f64 {
        (self.seconds / 4.0).min(if self.storage.is_bucket() { 2.0 } else { 0.25 })
    }

    /// The storage, which can be written for as long as the claim holds; `None` if it is another's.
    pub fn try_take(&mut self, subject: &str) -> Result<Option<SharedStorage>> {
        let name = format!("{}/{subject}", self.folder);
        let (standing, found) = self.onlooker.look(&self.storage, &name, WORST_SKEW_SECS)?;
        if matches!(standing, Standing::Held { .. }) {
            return Ok(None);
        }
        self.onlooker.forget(&name);
        let lease = Lease::take(&self.storage, &name, found.as_deref(), self.seconds, Ending::Deleted)?;
        if let (Standing::Lapsed(holder), Some(_)) = (standing, &lease) {
            log::info!("taking over the claim `{subject}` from {holder}");
        }
        Ok(lease.map(|lease| Arc::new(Fenced { storage: self.storage.clone(), lease }) as SharedStorage))
    }

    pub fn take(&mut self, subject: &str) -> Result<SharedStorage> {
        loop {
            if let Some(claim) = self.try_take(subject)? {
                return Ok(claim);
            }
            std::thread::sleep(Duration::from_secs_f64(self.patience_secs() / 4.0));
        }
    }

    /// Removes the claims that were left by evaluators killed just after their work was done.
    pub fn sweep(&self, is_done: impl Fn(u64) -> bool) -> Result<()> {
        let entries = self.storage.list(&self.folder)?.unwrap_or_default();
        let mut left = entries.iter().filter(|entry| entry.name.parse().is_ok_and(&is_done));
        left.try_for_each(|entry| self.storage.delete(&format!("{}/{}", self.folder, entry.name)))
    }
}

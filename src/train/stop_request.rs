//! Looking for `STOP` on another thread, so that slow storage never holds up a step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::run::names;
use crate::storage::SharedStorage;

const INTERVAL: Duration = Duration::from_millis(250);

/// The thread ends when this is dropped.
pub struct StopRequest(Arc<AtomicBool>);

impl StopRequest {
    pub fn watch(storage: SharedStorage) -> Self {
        let request = Self(Arc::default());
        let seen = Arc::downgrade(&request.0);
        std::thread::spawn(move || {
            while let Some(seen) = seen.upgrade() {
                seen.fetch_or(matches!(storage.stat(names::STOP), Ok(Some(_))), Ordering::Relaxed);
                drop(seen);
                std::thread::sleep(INTERVAL);
            }
        });
        request
    }

    pub fn is_made(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

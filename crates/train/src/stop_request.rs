//! Looking for `STOP` on another thread, so that slow storage never holds up a step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dawnwatch_core::run::names;
use dawnwatch_storage::StorageHandle;

/// The thread ends when this is dropped.
pub struct StopRequest(Arc<AtomicBool>);

impl StopRequest {
    pub fn watch(storage: StorageHandle) -> Self {
        let request = Self(Arc::default());
        let seen = Arc::downgrade(&request.0);
        std::thread::spawn(move || {
            while let Some(seen) = seen.upgrade() {
                if let Ok(Some(_)) = storage.read_range(names::STOP, 0, 1) {
                    seen.store(true, Ordering::Relaxed);
                }
                drop(seen);
                std::thread::sleep(storage.pacing().background_poll_interval);
            }
        });
        request
    }

    pub fn is_made(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

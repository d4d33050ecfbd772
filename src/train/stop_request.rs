//! Looking for `STOP` on another thread, so that slow storage never holds up a step.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dawnwatch_storage::SharedStorage;

use crate::run::names;

const INTERVAL: Duration = Duration::from_millis(250);
/// Requests are paid for.
const BUCKET_INTERVAL: Duration = Duration::from_secs(5);

/// The thread ends when this is dropped.
pub struct StopRequest(Arc<AtomicBool>);

impl StopRequest {
    pub fn watch(storage: SharedStorage) -> Self {
        let request = Self(Arc::default());
        let seen = Arc::downgrade(&request.0);
        std::thread::spawn(move || {
            while let Some(seen) = seen.upgrade() {
                seen.fetch_or(matches!(storage.read_range(names::STOP, 0, 1), Ok(Some(_))), Ordering::Relaxed);
                drop(seen);
                std::thread::sleep(if storage.is_bucket() { BUCKET_INTERVAL } else { INTERVAL });
            }
        });
        request
    }

    pub fn is_made(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

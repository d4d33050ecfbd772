//! Files that grow, in a store that can only replace them: additions gather here, and go up together.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;

use crate::interface::Storage;
use crate::mutex::locked;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
/// The longer the files, the less often they are sent, so that the traffic stays level.
const BYTES_PER_SECOND: f64 = 100_000.0;

type Files = BTreeMap<String, Vec<u8>>;

/// Each file must have one writer.
#[derive(Default)]
pub struct Appends {
    /// Never held during a request, so that an outage does not hold up those who append.
    pending: Mutex<Files>,
    /// As they are in the store.
    stored: Mutex<Files>,
}

impl Appends {
    pub fn add(&self, name: &str, bytes: &[u8]) {
        locked(&self.pending).entry(name.to_owned()).or_default().extend_from_slice(bytes);
    }

    pub fn forget(&self, name: &str) {
        locked(&self.stored).remove(name);
        locked(&self.pending).remove(name);
    }

    pub fn interval(&self) -> Duration {
        let bytes: usize = locked(&self.stored).values().map(Vec::len).sum();
        SHORTEST_INTERVAL.max(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND))
    }

    pub fn flush(&self, storage: &dyn Storage, put: impl Fn(&str, &[u8]) -> Result<()>) -> Result<()> {
        let mut stored = locked(&self.stored);
        let pending = locked(&self.pending).clone();
        for (name, tail) in pending.into_iter().filter(|(_, tail)| !tail.is_empty()) {
            if !stored.contains_key(&name) {
                stored.insert(name.clone(), storage.read_range(&name, 0, u64::MAX)?.unwrap_or_default());
            }
            let whole = [&stored[&name][..], &tail].concat();
            put(&name, &whole)?;
            if let Some(pending) = locked(&self.pending).get_mut(&name) {
                pending.drain(..tail.len());
            }
            stored.insert(name, whole);
        }
        Ok(())
    }
}

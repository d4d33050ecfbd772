//! Leases: claims that expire unless their holder keeps rewriting a file.
//!
//! A lease has expired once a watcher has seen it unchanged for its whole term. That needs no common clock.

use std::collections::HashMap;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::interface::StorageHandle;
use crate::mutex::locked;

const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: u64 = 4096;
const RENEWALS_PER_TERM: u32 = 6;
/// S3 refuses a client whose clock is further off than this.
pub const WORST_CLOCK_SKEW: Duration = Duration::from_secs(900);

/// Identifies the boot and the namespace within which this process's ids have a meaning.
static PID_NAMESPACE: LazyLock<Option<String>> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
});

#[derive(Debug, thiserror::Error)]
#[error("another process has taken over {0} while this one was paused or cut off, so this one has not written")]
pub struct LeaseLost(pub String);

/// The content of a lease's file.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    format_version: u32,
    holder: String,
    #[serde(rename = "seconds")]
    term_seconds: f64,
    /// In Unix seconds, by the holder's clock.
    renewed_at: f64,
    /// Makes each renewal differ from every other.
    nonce: String,
    #[serde(rename = "neighbourhood")]
    pid_namespace: Option<String>,
    process: u32,
}

fn unix_seconds() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Record {
    fn renewed(&self) -> Vec<u8> {
        let nonce = format!("{:016x}", rand::random::<u64>());
        serde_json::to_vec(&Self { renewed_at: unix_seconds(), nonce, ..self.clone() }).expect("plain fields")
    }

    /// Only a holder on this machine can be seen to be dead.
    fn is_holder_dead(&self) -> bool {
        self.pid_namespace.is_some()
            && self.pid_namespace == *PID_NAMESPACE
            && cfg_select! {
                unix => rustix::process::Pid::from_raw(self.process.min(i32::MAX as u32) as i32)
                    .is_some_and(|id| rustix::process::test_kill_process(id) == Err(rustix::io::Errno::SRCH)),
                _ => false,
            }
    }
}

pub enum LeaseState {
    Free,
    Expired { holder: String },
    Held { holder: String, is_seen_renewed: bool },
}

pub struct FoundLease {
    pub state: LeaseState,
    /// The file's content, for [`Lease::take`].
    pub content: Option<Vec<u8>>,
}

struct LastSeen {
    content: Vec<u8>,
    unchanged_since: Instant,
    /// Whether the file was seen with other content before.
    is_renewal: bool,
}

/// What one process has seen of others' leases.
#[derive(Default)]
pub struct LeaseWatcher(HashMap<String, LastSeen>);

impl LeaseWatcher {
    /// Until it has seen a renewal it also goes by the holder's clock, which it takes to be within `skew` of its own.
    pub fn look(&mut self, storage: &StorageHandle, name: &str, skew: Duration) -> Result<FoundLease> {
        let content = storage.read(name, MAX_BYTES)?;
        let earlier = self.0.remove(name);
        let bytes = content.as_deref().unwrap_or_default();
        let Ok(record) = serde_json::from_slice::<Record>(bytes) else {
            return Ok(FoundLease { state: LeaseState::Free, content });
        };
        let seen = match earlier {
            Some(earlier) if earlier.content == bytes => earlier,
            _ => LastSeen { content: bytes.to_vec(), unchanged_since: Instant::now(), is_renewal: earlier.is_some() },
        };
        let is_seen_renewed = seen.is_renewal;
        let is_unchanged_for_a_term = seen.unchanged_since.elapsed().as_secs_f64() >= record.term_seconds;
        let is_old_by_its_clock = unix_seconds() - record.renewed_at > record.term_seconds + skew.as_secs_f64();
        self.0.insert(name.to_owned(), seen);
        let state = if is_unchanged_for_a_term || (is_old_by_its_clock && !is_seen_renewed) || record.is_holder_dead() {
            LeaseState::Expired { holder: record.holder }
        } else {
            LeaseState::Held { holder: record.holder, is_seen_renewed }
        };
        Ok(FoundLease { state, content })
    }

    pub fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}

/// What becomes of the file when a lease is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnRelease {
    /// A holder that is paused while it deletes the file may cost its successor the lease.
    Delete,
    /// The file is left with only the holder's name in it.
    LeaveName,
}

struct LastWrite {
    content: Vec<u8>,
    /// By the calendar's clock, because a steady clock stands still while the machine is suspended.
    sent_at: SystemTime,
}

/// The part of a lease that its renewing thread shares.
struct LeaseFile {
    storage: StorageHandle,
    name: String,
    record: Record,
    /// `None` once the lease is another's.
    last_write: Mutex<Option<LastWrite>>,
}

impl LeaseFile {
    fn renew_if_older_than(&self, age: Duration) -> Result<()> {
        let mut last_write = locked(&self.last_write);
        if let Some(last) = &*last_write
            && !last.sent_at.elapsed().is_ok_and(|elapsed| elapsed < age)
        {
            let next = LastWrite { sent_at: SystemTime::now(), content: self.record.renewed() };
            let is_renewed = self.storage.compare_and_swap(&self.name, Some(&last.content), &next.content)?;
            *last_write = is_renewed.then_some(next);
        }
        ensure!(last_write.is_some(), LeaseLost(self.storage.locate(&self.name)));
        Ok(())
    }

    fn release(&self, on_release: OnRelease) -> Result<()> {
        let Some(last) = locked(&self.last_write).take() else { return Ok(()) };
        match on_release {
            OnRelease::LeaveName => {
                self.storage.compare_and_swap(
                    &self.name,
                    Some(&last.content),
                    format!("{}\n", self.record.holder).as_bytes(),
                )?;
            }
            OnRelease::Delete => {
                if self.storage.read(&self.name, MAX_BYTES)? == Some(last.content) {
                    self.storage.delete(&self.name)?;
                }
            }
        }
        Ok(())
    }
}

/// A thread of its own renews it, until it is dropped.
pub struct Lease {
    file: Arc<LeaseFile>,
    term: Duration,
    on_release: OnRelease,
    /// Dropping this ends the thread.
    _keep_renewing: Sender<()>,
}

impl Lease {
    /// Replaces the content that was `found`. `None` if another process is quicker.
    pub fn take(
        storage: &StorageHandle,
        name: &str,
        found: Option<&[u8]>,
        term: Duration,
        on_release: OnRelease,
    ) -> Result<Option<Self>> {
        let record = Record {
            format_version: FORMAT_VERSION,
            holder: holder(),
            term_seconds: term.as_secs_f64(),
            renewed_at: unix_seconds(),
            nonce: String::new(),
            pid_namespace: PID_NAMESPACE.clone(),
            process: std::process::id(),
        };
        let first_write = LastWrite { sent_at: SystemTime::now(), content: record.renewed() };
        if !storage.compare_and_swap(name, found, &first_write.content)? {
            return Ok(None);
        }
        let last_write = Mutex::new(Some(first_write));
        let file = Arc::new(LeaseFile { storage: storage.clone(), name: name.to_owned(), record, last_write });
        let (keep_renewing, dropped) = channel();
        let renewed_file = file.clone();
        std::thread::spawn(move || {
            while dropped.recv_timeout(term / RENEWALS_PER_TERM) == Err(RecvTimeoutError::Timeout) {
                let _shows_at_the_next_write = renewed_file.renew_if_older_than(Duration::ZERO);
            }
        });
        Ok(Some(Self { file, term, on_release, _keep_renewing: keep_renewing }))
    }

    /// Fails with [`LeaseLost`] unless it is held at this moment.
    pub fn confirm(&self) -> Result<()> {
        let LeaseFile { storage, name, last_write, .. } = &*self.file;
        let last_write = locked(last_write);
        let found = storage.read(name, MAX_BYTES)?;
        let is_held = last_write.as_ref().is_some_and(|last| Some(&last.content) == found.as_ref());
        ensure!(is_held, LeaseLost(storage.locate(name)));
        Ok(())
    }

    /// Fails with [`LeaseLost`] unless half its term is left. That usually costs no request.
    pub fn ensure_time_left(&self) -> Result<()> {
        self.file.renew_if_older_than(self.term / 2)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _expires_otherwise = self.file.release(self.on_release);
    }
}

/// Who this process is, for those that find its lock.
pub(crate) fn holder() -> String {
    let since = chrono::Local::now().format("%Y-%m-%d %H:%M:%S");
    format!("process {} on {}, since {since}", std::process::id(), gethostname::gethostname().display())
}

//! Claims that expire: a file that its holder keeps changing.
//!
//! A lease has lapsed once an onlooker has seen it unchanged for its whole term. That needs no common clock.

use std::collections::HashMap;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{SharedStorage, holder};

const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: u64 = 4096;
const RENEWALS_PER_TERM: f64 = 6.0;
/// S3 refuses a client whose clock is further off than this.
pub const WORST_SKEW_SECS: f64 = 900.0;

/// The set of processes whose ids mean something to this one.
static NEIGHBOURHOOD: LazyLock<Option<String>> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
});

#[derive(Debug, thiserror::Error)]
#[error("another process has taken over {0} while this one was paused or cut off, so this one has not written")]
pub struct Lost(pub String);

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    format_version: u32,
    holder: String,
    /// The term.
    seconds: f64,
    /// In Unix seconds, by the holder's clock.
    renewed_at: f64,
    /// Makes each renewal differ from every other.
    nonce: String,
    neighbourhood: Option<String>,
    process: u32,
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Record {
    fn renewed(&self) -> Vec<u8> {
        let next = Self { renewed_at: now(), nonce: format!("{:016x}", rand::random::<u64>()), ..self.clone() };
        serde_json::to_vec(&next).expect("plain fields")
    }

    fn has_died_here(&self) -> bool {
        self.neighbourhood.is_some()
            && self.neighbourhood == *NEIGHBOURHOOD
            && cfg_select! {
                unix => rustix::process::Pid::from_raw(self.process.min(i32::MAX as u32) as i32)
                    .is_some_and(|id| rustix::process::test_kill_process(id) == Err(rustix::io::Errno::SRCH)),
                _ => false,
            }
    }
}

pub enum Standing {
    Free,
    /// Who held it.
    Lapsed(String),
    Held {
        holder: String,
        is_seen_renewed: bool,
    },
}

struct Sighting {
    content: Vec<u8>,
    since: Instant,
    is_renewal: bool,
}

/// What one process has seen of others' leases.
#[derive(Default)]
pub struct Onlooker(HashMap<String, Sighting>);

impl Onlooker {
    /// Also returns the content, for [`Lease::take`]. Until it has seen a renewal it goes by the holder's clock
    /// too, which it takes to be within `skew` seconds of its own.
    pub fn look(&mut self, storage: &SharedStorage, name: &str, skew: f64) -> Result<(Standing, Option<Vec<u8>>)> {
        let (content, earlier) = (storage.read(name, MAX_BYTES)?, self.0.remove(name));
        let Some((bytes, record)) =
            content.as_ref().and_then(|bytes| Some((bytes, serde_json::from_slice::<Record>(bytes).ok()?)))
        else {
            return Ok((Standing::Free, content));
        };
        let sighting = match earlier {
            Some(earlier) if earlier.content == *bytes => earlier,
            earlier => Sighting { content: bytes.clone(), since: Instant::now(), is_renewal: earlier.is_some() },
        };
        let is_seen_renewed = sighting.is_renewal;
        let has_lapsed = sighting.since.elapsed().as_secs_f64() >= record.seconds
            || (!is_seen_renewed && now() - record.renewed_at > record.seconds + skew)
            || record.has_died_here();
        self.0.insert(name.to_owned(), sighting);
        let holder = record.holder;
        Ok((if has_lapsed { Standing::Lapsed(holder) } else { Standing::Held { holder, is_seen_renewed } }, content))
    }

    pub fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }
}

/// What is left when a lease is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Nothing. One that is paused while it deletes may cost a successor its lease.
    Deleted,
    /// The holder's name.
    Signed,
}

struct Tenure {
    storage: SharedStorage,
    name: String,
    record: Record,
    /// What the file holds, and when that was sent; `None` once it is another's.
    written: Mutex<Option<(Vec<u8>, f64)>>,
}

impl Tenure {
    /// Renews it, unless that was done within `recently` seconds.
    fn renew(&self, recently: f64) -> Result<()> {
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((old, _)) = written.as_ref().filter(|(_, sent)| !(0.0..recently).contains(&(now() - sent))) {
            let (sent, new) = (now(), self.record.renewed());
            *written = self.storage.swap(&self.name, Some(old), &new)?.then_some((new, sent));
        }
        ensure!(written.is_some(), Lost(self.storage.locate(&self.name)));
        Ok(())
    }
}

/// Renewed by a thread of its own, until it is dropped.
pub struct Lease {
    tenure: Arc<Tenure>,
    ending: Ending,
    _ends_the_thread: Sender<()>,
}

impl Lease {
    /// In the place of what was `found`; `None` if another is quicker.
    pub fn take(
        storage: &SharedStorage,
        name: &str,
        found: Option<&[u8]>,
        seconds: f64,
        ending: Ending,
    ) -> Result<Option<Self>> {
        let record = Record {
            format_version: FORMAT_VERSION,
            holder: holder(),
            seconds,
            renewed_at: now(),
            nonce: String::new(),
            neighbourhood: NEIGHBOURHOOD.clone(),
            process: std::process::id(),
        };
        let content = record.renewed();
        if !storage.swap(name, found, &content)? {
            return Ok(None);
        }
        let written = Mutex::new(Some((content, record.renewed_at)));
        let tenure = Arc::new(Tenure { storage: storage.clone(), name: name.to_owned(), record, written });
        let ((_ends_the_thread, ended), renewed) = (channel(), tenure.clone());
        std::thread::spawn(move || {
            while ended.recv_timeout(Duration::from_secs_f64(seconds / RENEWALS_PER_TERM))
                == Err(RecvTimeoutError::Timeout)
            {
                let _shows_at_the_next_write = renewed.renew(0.0);
            }
        });
        Ok(Some(Self { tenure, ending, _ends_the_thread }))
    }

    /// Fails with [`Lost`] unless it is held at this moment.
    pub fn confirm(&self) -> Result<()> {
        let Tenure { storage, name, written, .. } = &*self.tenure;
        let written = written.lock().unwrap_or_else(PoisonError::into_inner);
        let found = storage.read(name, MAX_BYTES)?;
        ensure!(written.as_ref().is_some_and(|(ours, _)| Some(ours) == found.as_ref()), Lost(storage.locate(name)));
        Ok(())
    }

    /// Fails with [`Lost`] unless half its term is left, which usually costs no request.
    pub fn ensure_time_left(&self) -> Result<()> {
        self.tenure.renew(self.tenure.record.seconds / 2.0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Tenure { storage, name, record, written } = &*self.tenure;
        let Some((ours, _)) = written.lock().unwrap_or_else(PoisonError::into_inner).take() else { return };
        let _lapses_otherwise = match self.ending {
            Ending::Signed => storage.swap(name, Some(&ours), format!("{}\n", record.holder).as_bytes()).map(drop),
            Ending::Deleted => storage
                .read(name, MAX_BYTES)
                .and_then(|found| if found == Some(ours) { storage.delete(name) } else { Ok(()) }),
        };
    }
}

//! Locks in a bucket, which are leases: no operating system frees a dead holder's.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::Result;

use super::Bucket;
use crate::lease::{Ending, Lease, Onlooker, Standing, WORST_SKEW_SECS};
use crate::{Claim, SharedStorage, Sharing, Storage};

const TERM: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Locks {
    held: Mutex<Vec<Weak<Lease>>>,
    onlooker: Mutex<Onlooker>,
}

struct Held {
    bucket: Bucket,
    _lease: Arc<Lease>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let _reported_by_an_earlier_flush = self.bucket.flush();
    }
}

fn sharers(name: &str) -> String {
    format!("{name}.shared")
}

impl Locks {
    /// Fails once another process has taken over a lock that this one was granted.
    pub fn permit_write(&self) -> Result<()> {
        let held: Vec<_> =
            self.held.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect();
        held.iter().try_for_each(|lease| lease.ensure_time_left())
    }

    /// It may go by the holder's clock, since nothing is taken over on its word.
    pub fn is_locked(&self, bucket: &Bucket, name: &str) -> Result<bool> {
        let mut onlooker = self.onlooker.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match onlooker.look(&bucket.unlocked(), name, TERM.as_secs_f64())?.0 {
            Standing::Free => false,
            Standing::Lapsed(_) => bucket.client.has_failed_within(TERM),
            Standing::Held { .. } => true,
        })
    }

    pub fn lock(&self, bucket: &Bucket, name: &str, sharing: Sharing) -> Result<Claim> {
        let (storage, seconds) = (&bucket.unlocked(), TERM.as_secs_f64());
        // Each kind enters its own name and then looks for the other kind, so two cannot miss each other.
        let (own, ending) = match sharing {
            Sharing::Alone => (name.to_owned(), Ending::Signed),
            Sharing::Shared => (format!("{}/{:016x}", sharers(name), rand::random::<u64>()), Ending::Deleted),
        };
        let lease = loop {
            match outcome(bucket, storage, &own)? {
                Err(holder) => return Ok(Claim::Refused(holder)),
                Ok(found) => match Lease::take(storage, &own, found.as_deref(), seconds, ending)? {
                    Some(lease) => break Arc::new(lease),
                    None => continue,
                },
            }
        };
        let others = match sharing {
            Sharing::Alone => {
                let entries = storage.list(&sharers(name))?.unwrap_or_default();
                entries.iter().map(|entry| format!("{}/{}", sharers(name), entry.name)).collect()
            }
            Sharing::Shared => vec![name.to_owned()],
        };
        for other in others {
            match outcome(bucket, storage, &other)? {
                Err(holder) => return Ok(Claim::Refused(holder)),
                Ok(_) if sharing == Sharing::Alone => storage.delete(&other)?,
                // A holder that is only paused must find that it has lost its lock.
                Ok(Some(found)) => drop(storage.swap(&other, Some(&found), b"one with --shared\n")?),
                Ok(None) => {}
            }
        }
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&lease));
        Ok(Claim::Granted(Box::new(Held { bucket: bucket.clone(), _lease: lease })))
    }
}

/// Watches a lease until it shows its holder alive, or is free to take: then its content.
fn outcome(bucket: &Bucket, storage: &SharedStorage, name: &str) -> Result<Result<Option<Vec<u8>>, String>> {
    let (mut onlooker, mut has_told) = (Onlooker::default(), false);
    loop {
        match onlooker.look(storage, name, WORST_SKEW_SECS)? {
            (Standing::Held { holder, is_seen_renewed: true }, _) => return Ok(Err(holder)),
            (Standing::Held { holder, .. }, _) if !std::mem::replace(&mut has_told, true) => {
                log::info!(
                    "{} is held by {holder}; waiting up to {} s to see if it is alive",
                    storage.locate(name),
                    TERM.as_secs()
                );
            }
            (Standing::Held { .. }, _) => {}
            // Its holder could not renew it either.
            (Standing::Lapsed(_), _) if has_told && bucket.client.has_failed_within(TERM) => {}
            (_, found) => return Ok(Ok(found)),
        }
        std::thread::sleep(POLL);
    }
}

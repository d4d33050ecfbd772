//! Locks in a bucket. They are leases, because no operating system frees the lock of a holder that has died.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;

use super::client::Client;
use crate::interface::{Sharing, StorageHandle};
use crate::lease::{Lease, LeaseState, LeaseWatcher, OnRelease, WORST_CLOCK_SKEW};
use crate::mutex::locked;

const TERM: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The locks that one process holds in a bucket, and what it has seen of others'.
#[derive(Default)]
pub struct Locks {
    held: Mutex<Vec<Weak<Lease>>>,
    watcher: Mutex<LeaseWatcher>,
}

pub enum Acquired {
    Lease(Arc<Lease>),
    /// Who holds it.
    HeldBy(String),
}

/// What watching a lease showed.
enum Watched {
    /// It is free or has expired. This is the file's content.
    Available(Option<Vec<u8>>),
    HeldBy(String),
}

/// Each process that shares a lock has a lease in this folder.
fn sharers_folder(name: &str) -> String {
    format!("{name}.shared")
}

impl Locks {
    /// Fails once another process has taken over a lock that this one was granted.
    pub fn permit_write(&self) -> Result<()> {
        let held: Vec<_> = locked(&self.held).iter().filter_map(Weak::upgrade).collect();
        for lease in held {
            lease.ensure_time_left()?;
        }
        Ok(())
    }

    /// This may trust the holder's clock more than [`Self::acquire`] does, since nothing is taken over.
    pub fn is_locked(&self, storage: &StorageHandle, client: &Client, name: &str) -> Result<bool> {
        Ok(match locked(&self.watcher).look(storage, name, TERM)?.state {
            LeaseState::Free => false,
            // During an outage its holder could not renew it.
            LeaseState::Expired { .. } => client.has_failed_within(TERM),
            LeaseState::Held { .. } => true,
        })
    }

    /// Each kind of holder first takes its own lease, and then looks for the other kind. So two cannot miss each other.
    pub fn acquire(&self, storage: &StorageHandle, client: &Client, name: &str, sharing: Sharing) -> Result<Acquired> {
        let (own_name, on_release) = match sharing {
            Sharing::Alone => (name.to_owned(), OnRelease::LeaveName),
            Sharing::Shared => (format!("{}/{:016x}", sharers_folder(name), rand::random::<u64>()), OnRelease::Delete),
        };
        let lease = loop {
            let found = match watch(storage, client, &own_name)? {
                Watched::HeldBy(holder) => return Ok(Acquired::HeldBy(holder)),
                Watched::Available(found) => found,
            };
            if let Some(lease) = Lease::take(storage, &own_name, found.as_deref(), TERM, on_release)? {
                break Arc::new(lease);
            }
        };
        for rival in rival_leases(storage, name, sharing)? {
            match watch(storage, client, &rival)? {
                Watched::HeldBy(holder) => return Ok(Acquired::HeldBy(holder)),
                Watched::Available(_) if sharing == Sharing::Alone => storage.delete(&rival)?,
                // A holder that is only paused must find that it has lost its lock.
                Watched::Available(Some(found)) => {
                    storage.compare_and_swap(&rival, Some(&found), b"one with --shared\n")?;
                }
                Watched::Available(None) => {}
            }
        }
        locked(&self.held).push(Arc::downgrade(&lease));
        Ok(Acquired::Lease(lease))
    }
}

/// The leases of the other kind of holder.
fn rival_leases(storage: &StorageHandle, name: &str, sharing: Sharing) -> Result<Vec<String>> {
    if sharing == Sharing::Shared {
        return Ok(vec![name.to_owned()]);
    }
    let folder = sharers_folder(name);
    let entries = storage.list(&folder)?.unwrap_or_default();
    Ok(entries.iter().map(|entry| format!("{folder}/{}", entry.name)).collect())
}

/// Watches a lease until a renewal shows that its holder is alive, or until it can be taken.
fn watch(storage: &StorageHandle, client: &Client, name: &str) -> Result<Watched> {
    let mut watcher = LeaseWatcher::default();
    let mut was_held = false;
    loop {
        let found = watcher.look(storage, name, WORST_CLOCK_SKEW)?;
        match found.state {
            LeaseState::Held { holder, is_seen_renewed: true } => return Ok(Watched::HeldBy(holder)),
            LeaseState::Held { holder, .. } => {
                if !was_held {
                    let path = storage.locate(name);
                    log::info!("{path} is held by {holder}; waiting up to {} s to see if it is alive", TERM.as_secs());
                }
                was_held = true;
            }
            // During an outage its holder could not renew it.
            LeaseState::Expired { .. } if was_held && client.has_failed_within(TERM) => {}
            LeaseState::Expired { .. } | LeaseState::Free => return Ok(Watched::Available(found.content)),
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

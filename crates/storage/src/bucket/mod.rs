//! A prefix in an S3 or Google Cloud Storage bucket. A folder exists for as long as it holds something.

mod address;
mod appends;
mod client;
mod connect;
mod errors;
mod locks;
mod objects;
pub(crate) mod patience;

use std::path::Path;
use std::sync::{Arc, Once};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use address::{check_address, is_url};

use super::interface::{Entry, LockAttempt, Sharing, Storage, StorageHandle, check_size};
use super::pacing::Pacing;
use crate::lease::Lease;
use address::Address;
use appends::Appends;
use client::Client;
use errors::unless_absent;
use locks::{Acquired, Locks};
use patience::Deadline;

/// What work that is ending has left for its last requests to a failing bucket.
const LAST_WAIT: Duration = Duration::from_secs(5);

struct State {
    appends: Appends,
    flusher: Once,
    locks: Locks,
    deadline: Deadline,
}

#[derive(Clone)]
pub struct Bucket {
    client: Arc<Client>,
    address: Address,
    state: Arc<State>,
}

fn folder_entry(name: &str) -> Entry {
    Entry { name: name.to_owned(), is_folder: true, size: 0, modified: UNIX_EPOCH, version: 0 }
}

fn file_entry(name: &str, meta: &ObjectMeta) -> Entry {
    // Listings and single objects differ in the quotes, and in the time's precision.
    let seconds = meta.last_modified.timestamp().to_string();
    let stamp = meta.e_tag.as_deref().map_or(&*seconds, |tag| tag.trim_matches('"'));
    Entry {
        name: name.to_owned(),
        is_folder: false,
        size: meta.size,
        modified: UNIX_EPOCH + Duration::from_millis(meta.last_modified.timestamp_millis().max(0) as u64),
        version: xxh3_64_with_seed(stamp.as_bytes(), meta.size),
    }
}

/// What follows `folder` in `key`; `None` for the marker that some tools store for the folder itself.
fn below<'a>(folder: &Key, key: &'a Key) -> Option<&'a str> {
    Some(key.as_ref().strip_prefix(folder.as_ref())?.trim_start_matches('/')).filter(|name| !name.is_empty())
}

impl Bucket {
    pub fn open(url: &Path) -> Result<Self> {
        let address = Address::parse(url)?;
        Ok(Self::new(Client::of(&address)?, address, Deadline::default()))
    }

    fn new(client: Arc<Client>, address: Address, deadline: Deadline) -> Self {
        let state = State { appends: Appends::default(), flusher: Once::new(), locks: Locks::default(), deadline };
        Self { client, address, state: Arc::new(state) }
    }

    /// The same place, for writes that do not depend on this one's locks.
    pub fn unlocked(&self) -> StorageHandle {
        Arc::new(Self::new(self.client.clone(), self.address.clone(), self.state.deadline.clone()))
    }

    fn read_request<T>(
        &self,
        action: &str,
        name: &str,
        attempt: impl AsyncFn(&dyn ObjectStore, &Key) -> object_store::Result<T>,
    ) -> Result<T> {
        let key = self.address.key(name)?;
        self.client
            .request(action, &self.locate(name), None, &self.state.deadline, async |store| attempt(store, &key).await)
    }

    fn write_request<T>(
        &self,
        action: &str,
        name: &str,
        attempt: impl AsyncFn(&dyn ObjectStore, &Key) -> object_store::Result<T>,
    ) -> Result<T> {
        let key = self.address.key(name)?;
        let permit = || self.state.locks.permit_write();
        self.client.request(action, &self.locate(name), Some(&permit), &self.state.deadline, async |store| {
            attempt(store, &key).await
        })
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write_request("write", name, async |store, key| objects::write(store, key, bytes).await)
    }

    /// Every file at any depth, named from `folder` on.
    pub(crate) fn list_all(&self, folder: &str) -> Result<Vec<Entry>> {
        self.read_request("list", folder, async |store, key| {
            let entry = async |meta: ObjectMeta| Ok(below(key, &meta.location).map(|name| file_entry(name, &meta)));
            store.list(Some(key)).try_filter_map(entry).try_collect().await
        })
    }

    fn copy(&self, from: &str, to: &str) -> Result<()> {
        let source = self.address.key(from)?;
        let copied =
            self.write_request("write", to, async |store, key| unless_absent(store.copy(&source, key).await))?;
        ensure!(copied.is_some(), "cannot copy {}: it is no longer there", self.locate(from));
        Ok(())
    }

    /// Copies `commit_file` last, and returns the files' names.
    fn copy_folder(&self, from: &str, to: &str, commit_file: &str) -> Result<Vec<String>> {
        let mut names: Vec<_> = self.list_all(from)?.into_iter().map(|entry| entry.name).collect();
        ensure!(!names.is_empty(), "cannot copy {}: it is no longer there", self.locate(from));
        names.sort_by_key(|name| (name == commit_file, name.clone()));
        for name in &names {
            self.copy(&format!("{from}/{name}"), &format!("{to}/{name}"))?;
        }
        Ok(names)
    }

    /// Sends what is appended now and then, for as long as anyone has this bucket.
    fn start_flusher(&self) {
        let client = self.client.clone();
        let address = self.address.clone();
        let state = Arc::downgrade(&self.state);
        std::thread::spawn(move || {
            while let Some(interval) = state.upgrade().map(|state| state.appends.interval()) {
                std::thread::sleep(interval);
                if let Some(state) = state.upgrade() {
                    let bucket = Self { client: client.clone(), address: address.clone(), state };
                    let _shows_at_the_next_flush = bucket.flush();
                }
            }
        });
    }
}

/// What was appended under a lock is sent before the lock is given up.
struct HeldLock {
    bucket: Bucket,
    _lease: Arc<Lease>,
}

impl Drop for HeldLock {
    fn drop(&mut self) {
        let _reported_by_an_earlier_flush = self.bucket.flush();
    }
}

impl Storage for Bucket {
    fn locate(&self, name: &str) -> String {
        self.address.locate(name)
    }

    fn pacing(&self) -> Pacing {
        Pacing::BUCKET
    }

    fn stop_waiting(&self) {
        self.state.deadline.start(LAST_WAIT);
    }

    fn list(&self, name: &str) -> Result<Option<Vec<Entry>>> {
        let entries = self.read_request("list", name, async |store, key| {
            let listing = store.list_with_delimiter(Some(key)).await?;
            let folders = listing.common_prefixes.iter().filter_map(|prefix| below(key, prefix).map(folder_entry));
            let files = listing.objects.iter().filter_map(|meta| Some(file_entry(below(key, &meta.location)?, meta)));
            Ok(Vec::from_iter(folders.chain(files)))
        })?;
        Ok(Some(entries).filter(|entries| !entries.is_empty()))
    }

    fn stat(&self, name: &str) -> Result<Option<Entry>> {
        self.read_request("look at", name, async |store, key| {
            let has_content = async || Ok::<_, Error>(store.list(Some(key)).next().await.transpose()?.is_some());
            // The prefix is usually a folder, and a policy for what is in it does not cover its own name.
            if name.is_empty() && has_content().await? {
                return Ok(Some(folder_entry(name)));
            }
            let meta = match if key.is_root() { Ok(None) } else { unless_absent(store.head(key).await) } {
                Err(Error::PermissionDenied { .. }) if name.is_empty() => None,
                meta => meta?,
            };
            // Some stores show a folder as an empty object.
            let is_folder =
                !name.is_empty() && meta.as_ref().is_none_or(|meta| meta.size == 0) && has_content().await?;
            Ok(if is_folder { Some(folder_entry(name)) } else { meta.map(|meta| file_entry(name, &meta)) })
        })
    }

    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>> {
        Ok(self
            .read_request("read", name, async |store, key| objects::read(store, key, offset, len).await)?
            .map(|(bytes, _)| bytes))
    }

    /// One request for a small file, where the usual way takes two.
    fn read(&self, name: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        const SMALL: u64 = 1 << 20;
        let start = self.read_request("read", name, async |store, key| objects::read(store, key, 0, SMALL).await)?;
        let Some((bytes, meta)) = start else { return Ok(None) };
        check_size(&self.locate(name), meta.size, limit)?;
        if meta.size <= SMALL { Ok(Some(bytes)) } else { self.read_range(name, 0, limit) }
    }

    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.state.appends.forget(name);
        self.put(name, bytes)
    }

    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.write_request("write", name, async |store, key| objects::swap(store, key, old, new).await)
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.state.appends.add(name, bytes);
        self.state.flusher.call_once(|| self.start_flusher());
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        self.state.appends.flush(self, |name, bytes| self.put(name, bytes))
    }

    /// A copy and a deletion; a crash in between leaves both.
    fn rename(&self, from: &str, to: &str) -> Result<()> {
        if self.stat(from)?.is_some_and(|entry| entry.is_folder) {
            self.copy_folder(from, to, "")?;
            self.delete_folder(from)
        } else {
            self.copy(from, to)?;
            self.delete(from)
        }
    }

    fn replace_folder(&self, from: &str, to: &str, commit_file: &str) -> Result<()> {
        let new = self.copy_folder(from, to, commit_file)?;
        for entry in self.list_all(to)? {
            if !new.contains(&entry.name) {
                self.delete(&format!("{to}/{}", entry.name))?;
            }
        }
        self.delete_folder(from)
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.state.appends.forget(name);
        self.write_request("delete", name, async |store, key| unless_absent(store.delete(key).await))?;
        Ok(())
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        for entry in self.list_all(name)? {
            self.delete(&format!("{name}/{}", entry.name))?;
        }
        Ok(())
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt> {
        Ok(match self.state.locks.acquire(&self.unlocked(), &self.client, name, sharing)? {
            Acquired::Lease(lease) => LockAttempt::Granted(Box::new(HeldLock { bucket: self.clone(), _lease: lease })),
            Acquired::HeldBy(holder) => LockAttempt::Refused(holder),
        })
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        self.state.locks.is_locked(&self.unlocked(), &self.client, name)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    impl Bucket {
        /// A new, empty one in this process's memory.
        pub fn in_memory() -> Self {
            let address = Address::parse(Path::new("s3://memory/run")).unwrap();
            let store = Arc::new(object_store::memory::InMemory::new());
            Self::new(
                Arc::new(Client::new(connect::Stores { for_reading: store.clone(), for_writing: store }, &address)),
                address,
                Deadline::default(),
            )
        }
    }

    fn read_through_a_short_outage(bucket: &Bucket) -> Result<()> {
        let is_back = Cell::new(false);
        let silence = || Error::Generic { store: "S3", source: "error sending request".into() };
        bucket.read_request("read", "file", async |_, _| if is_back.replace(true) { Ok(()) } else { Err(silence()) })
    }

    #[test]
    fn one_run_that_stops_waiting_leaves_another_in_its_bucket_patient() {
        let ending = Bucket::in_memory();
        let other = Bucket::new(ending.client.clone(), ending.address.clone(), Deadline::default());
        ending.list("").unwrap();
        ending.state.deadline.start(Duration::ZERO);
        assert!(read_through_a_short_outage(&ending).unwrap_err().to_string().contains("does not answer"));
        assert!(ending.unlocked().list("").is_err(), "its leases must not hold it up either");
        read_through_a_short_outage(&other).unwrap();
    }
}

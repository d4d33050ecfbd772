//! The only way to a model directory. Names are relative, with `/` between their parts.

pub mod bucket;
mod fenced;
pub mod lease;
mod local;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

pub use bucket::is_url;
pub use fenced::Fenced;
pub use local::LocalDisk;

pub type SharedStorage = Arc<dyn Storage>;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub is_folder: bool,
    pub size: u64,
    /// Unix seconds.
    pub modified: f64,
    /// Changes whenever the content may have.
    pub version: u64,
}

/// Held until it is dropped or its process ends, however that ends.
pub type Lock = Box<dyn Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Alone,
    /// With others that share, but not with one that is alone.
    Shared,
}

pub enum Claim {
    Granted(Lock),
    /// Who holds it.
    Refused(String),
}

/// `None` always means that the thing does not exist; failing to find out is an error.
pub trait Storage: Send + Sync {
    /// Where `name` is, for messages.
    fn locate(&self, name: &str) -> String;

    /// Whether each call is a request to a server, and changing a file means sending all of it.
    fn is_bucket(&self) -> bool {
        false
    }

    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>>;

    fn stat(&self, name: &str) -> Result<Option<Entry>>;

    /// Up to `len` bytes from `offset`; fewer at the end of the file.
    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>>;

    /// Replaces or creates a file, and its folders, so that readers and crashes see all of it
    /// or none.
    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Publishes `new` only if the file holds `old`, or with `None` does not exist. Returns whether it now holds
    /// `new`. Unlike the other writes, any number of processes may try this at once.
    fn swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool>;

    /// Adds to the end of a file, creating it if need be. A crash may leave only a part, or none before a flush.
    fn append(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Returns once all that was appended is stored.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Renames a file or a folder.
    fn rename(&self, from: &str, to: &str) -> Result<()>;

    /// Puts the folder `from` in the place of `to`, so that readers and crashes see one or the
    /// other, and removes the old one. A bucket can only promise that the file `last` changes last.
    fn replace_folder(&self, from: &str, to: &str, last: &str) -> Result<()>;

    /// Succeeds if the file is gone already.
    fn delete(&self, name: &str) -> Result<()>;

    fn delete_folder(&self, name: &str) -> Result<()>;

    fn lock(&self, name: &str, sharing: Sharing) -> Result<Claim>;

    fn is_locked(&self, name: &str) -> Result<bool>;

    /// A whole file, refused if it has more than `limit` bytes.
    fn read(&self, name: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.stat(name)? else { return Ok(None) };
        check_size(&self.locate(name), entry.size, limit)?;
        self.read_range(name, 0, limit)
    }
}

fn check_size(place: &str, size: u64, limit: u64) -> Result<()> {
    anyhow::ensure!(
        size <= limit,
        "{place} has {size} bytes, more than the limit of {limit} for such a file; move it away"
    );
    Ok(())
}

/// A directory, or the prefix of an `s3://` or `gs://` address.
pub fn open(path: &Path) -> Result<SharedStorage> {
    Ok(if is_url(path) { Arc::new(bucket::Bucket::open(path)?) } else { Arc::new(LocalDisk::new(path)) })
}

/// The folder that `path` is in, and its name there.
pub fn open_parent(path: &Path) -> Result<(SharedStorage, String)> {
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.with_context(|| format!("{} is not the name of a file, or not valid Unicode", path.display()))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((open(folder)?, name.to_owned()))
}

/// Whether `path` is a folder; `None` if nothing is there.
pub fn is_folder(path: &Path) -> Result<Option<bool>> {
    Ok(if is_url(path) {
        open(path)?.stat("")?.map(|entry| entry.is_folder)
    } else {
        path.metadata().ok().map(|found| found.is_dir())
    })
}

/// Who this process is, for those that find its lock.
fn holder() -> String {
    let since = chrono::Local::now().format("%Y-%m-%d %H:%M:%S");
    format!("process {} on {}, since {since}", std::process::id(), gethostname::gethostname().display())
}

/// The name that an unfinished [`Storage::publish`] was for, if `name` is the remains of one.
pub fn unfinished_target(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".tmp")
}

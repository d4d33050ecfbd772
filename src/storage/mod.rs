//! The only way to a model directory. Names are relative, with `/` between their parts.

#[cfg(test)]
pub mod faulty;
mod local;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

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

pub enum Claim {
    Granted(Lock),
    /// Who holds it.
    Refused(String),
}

/// `None` always means that the thing does not exist; failing to find out is an error.
pub trait Storage: Send + Sync {
    /// Where `name` is, for messages.
    fn locate(&self, name: &str) -> String;

    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>>;

    fn stat(&self, name: &str) -> Result<Option<Entry>>;

    /// Up to `len` bytes from `offset`; fewer at the end of the file.
    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>>;

    /// Replaces or creates a file, and its folders, so that readers and crashes see all of it
    /// or none.
    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Adds to the end of a file, creating it if need be. A crash may leave only a part.
    fn append(&self, name: &str, bytes: &[u8]) -> Result<()>;

    /// Returns once all that was appended is stored.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Renames a file or a folder.
    fn rename(&self, from: &str, to: &str) -> Result<()>;

    /// Puts the folder `from` in the place of `to`, so that readers and crashes see one or the
    /// other, and removes the old one.
    fn replace_folder(&self, from: &str, to: &str) -> Result<()>;

    /// Succeeds if the file is gone already.
    fn delete(&self, name: &str) -> Result<()>;

    fn lock(&self, name: &str) -> Result<Claim>;

    fn is_locked(&self, name: &str) -> Result<bool>;

    /// A whole file, refused if it has more than `limit` bytes.
    fn read(&self, name: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.stat(name)? else { return Ok(None) };
        anyhow::ensure!(
            entry.size <= limit,
            "{} has {} bytes, more than the limit of {limit} for such a file; move it away",
            self.locate(name),
            entry.size
        );
        self.read_range(name, 0, limit)
    }
}

pub fn open(path: &Path) -> Result<SharedStorage> {
    Ok(Arc::new(LocalDisk::new(path)))
}

/// The name that an unfinished [`Storage::publish`] was for, if `name` is the remains of one.
pub fn unfinished_target(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".tmp")
}

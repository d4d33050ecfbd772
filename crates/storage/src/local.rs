//! A directory on a local or network file system.

mod files;
mod lock;
mod swap;

use std::fs::{self, DirEntry, File, Metadata, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use anyhow::{Result, anyhow};
use xxhash_rust::xxh3::xxh3_64;

use super::interface::{Entry, LockAttempt, Sharing, Storage};
pub use files::final_name_of_temp_file;
use files::{append, folder_of, publish, remove_folder, replace_folder, sync_folder, unless_absent};

#[derive(Debug, thiserror::Error)]
#[error("{0} has been moved or deleted, and is not made again; to go on, give its new path as --model_dir")]
pub struct Moved(String);

pub struct LocalDisk {
    root: PathBuf,
    must_root_exist: AtomicBool,
}

impl LocalDisk {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), must_root_exist: false.into() }
    }

    fn path(&self, name: &str) -> PathBuf {
        if name.is_empty() { self.root.clone() } else { self.root.join(name) }
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        if folder.is_dir() {
            return Ok(());
        }
        if folder == self.root && self.must_root_exist.load(Ordering::Relaxed) {
            return Err(ErrorKind::NotFound.into());
        }
        let parent = folder_of(folder);
        if parent != folder {
            self.create_folder(parent)?;
        }
        match fs::create_dir(folder) {
            Err(_) if folder.is_dir() => Ok(()),
            created => created.and_then(|()| sync_folder(parent)),
        }
    }

    /// Makes the folder that `name` is in, and then calls `write` with its path.
    fn write<T>(&self, name: &str, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let path = self.path(name);
        let written = self.create_folder(folder_of(&path)).and_then(|()| write(&path));
        written.map_err(|error| self.explain("write", name, error))
    }

    fn explain(&self, action: &str, name: &str, error: io::Error) -> anyhow::Error {
        if self.must_root_exist.load(Ordering::Relaxed) && error.kind() == ErrorKind::NotFound && !self.root.exists() {
            return Moved(self.locate("")).into();
        }
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                ". The disk is full; everything written earlier is intact. Free some space and run \
                 the same command again"
            }
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => ". Check its permissions",
            ErrorKind::NotADirectory | ErrorKind::AlreadyExists => {
                ". A file stands where a directory should be; check the path"
            }
            _ => "",
        };
        anyhow!("cannot {action} {}: {error}{remedy}", self.locate(name))
    }

    fn unless_absent<T>(&self, action: &str, name: &str, result: io::Result<T>) -> Result<Option<T>> {
        unless_absent(result).map_err(|error| self.explain(action, name, error))
    }
}

fn entry(name: String, metadata: &Metadata) -> Entry {
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let modified = modified.unwrap_or_default();
    // `cp -p` and `rsync` restore the modification time, but cannot restore these.
    #[cfg(unix)]
    let identity = {
        use std::os::unix::fs::MetadataExt;
        [metadata.ino(), metadata.ctime() as u64, metadata.ctime_nsec() as u64]
    };
    #[cfg(not(unix))]
    let identity = [0; 3];
    let stamp = [metadata.len(), modified.as_nanos() as u64, identity[0], identity[1], identity[2]];
    Entry {
        name,
        is_folder: metadata.is_dir(),
        size: metadata.len(),
        modified: UNIX_EPOCH + modified,
        version: xxh3_64(bytemuck::bytes_of(&stamp)),
    }
}

/// A link that leads nowhere is listed as itself, and fails when it is read.
fn metadata_of_target(item: &DirEntry) -> io::Result<Metadata> {
    let metadata = item.metadata()?;
    if metadata.is_symlink() { Ok(fs::metadata(item.path()).unwrap_or(metadata)) } else { Ok(metadata) }
}

impl Storage for LocalDisk {
    fn locate(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    fn never_make_again(&self) {
        self.must_root_exist.store(true, Ordering::Relaxed);
    }

    fn list(&self, folder: &str) -> Result<Option<Vec<Entry>>> {
        let Some(items) = self.unless_absent("list", folder, fs::read_dir(self.path(folder)))? else {
            return Ok(None);
        };
        let mut entries = Vec::new();
        for item in items {
            let item = item.map_err(|error| self.explain("list", folder, error))?;
            let Ok(name) = item.file_name().into_string() else { continue };
            if let Some(metadata) = self.unless_absent("list", folder, metadata_of_target(&item))? {
                entries.push(entry(name, &metadata));
            }
        }
        Ok(Some(entries))
    }

    fn stat(&self, name: &str) -> Result<Option<Entry>> {
        let metadata = self.unless_absent("look at", name, fs::metadata(self.path(name)))?;
        Ok(metadata.map(|metadata| entry(name.to_owned(), &metadata)))
    }

    fn read_range(&self, name: &str, offset: u64, len: u64) -> Result<Option<Vec<u8>>> {
        let bytes = File::open(self.path(name)).and_then(|mut file| {
            let available = file.metadata()?.len().saturating_sub(offset).min(len);
            let mut bytes = Vec::with_capacity(available as usize);
            if available > 0 {
                file.seek(SeekFrom::Start(offset))?;
                file.take(available).read_to_end(&mut bytes)?;
            }
            Ok(bytes)
        });
        self.unless_absent("read", name, bytes)
    }

    fn publish(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(name, |path| publish(path, bytes))
    }

    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        swap::swap(&self.root, name, old, new, |folder| self.create_folder(folder))
            .map_err(|error| self.explain("write", name, error))
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(name, |path| append(path, bytes))
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let target = self.path(to);
        self.create_folder(folder_of(&target))
            .and_then(|()| fs::rename(self.path(from), &target))
            .and_then(|()| sync_folder(folder_of(&target)))
            .map_err(|error| self.explain("rename", from, error))
    }

    fn replace_folder(&self, from: &str, to: &str, _: &str) -> Result<()> {
        replace_folder(&self.path(from), &self.path(to)).map_err(|error| self.explain("replace", to, error))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.unless_absent("delete", name, fs::remove_file(self.path(name)))?;
        Ok(())
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        remove_folder(&self.path(name)).map_err(|error| self.explain("delete", name, error))
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt> {
        self.write(name, |path| lock::lock(path, sharing))
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        let file = self.unless_absent("read", name, File::open(self.path(name)))?;
        Ok(file.is_some_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))))
    }
}

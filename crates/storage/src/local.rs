//! A directory on a local or network file system.

mod deletions;
mod files;
mod lock;
mod swap;

use std::fs::{self, DirEntry, File, Metadata, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use anyhow::{Result, anyhow};
use xxhash_rust::xxh3::xxh3_64;

use super::interface::{Entry, Inaccessible, LockAttempt, Sharing, Storage};
use super::mutex::locked;
use deletions::Deletions;
pub use files::final_name_of_temp_file;
use files::{append, folder_of, remove_folder, replace_folder, sync_folder, unless_absent};

#[derive(Debug, thiserror::Error)]
#[error("{0} has been moved or deleted, and is not made again; to go on, give its new path as --model_dir")]
pub struct Moved(String);

pub struct LocalDisk {
    root: PathBuf,
    must_root_exist: AtomicBool,
    /// `None` unless writes give way to them.
    deletions: Mutex<Option<Deletions>>,
}

impl LocalDisk {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), must_root_exist: false.into(), deletions: Mutex::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        if name.is_empty() { self.root.clone() } else { self.root.join(name) }
    }

    fn is_emptied(&self) -> bool {
        locked(&self.deletions).as_ref().is_some_and(Deletions::is_emptied)
    }

    /// To be called just before a name is made or removed.
    fn give_way(&self) -> io::Result<()> {
        locked(&self.deletions).iter_mut().for_each(Deletions::wait);
        if self.is_emptied() { Err(ErrorKind::NotFound.into()) } else { Ok(()) }
    }

    /// The same, before `name` is removed. Returns its path.
    fn give_way_to_remove(&self, name: &str) -> io::Result<PathBuf> {
        self.give_way()?;
        let path = self.path(name);
        locked(&self.deletions).iter_mut().for_each(|deletions| deletions.forget(&path));
        Ok(path)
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
        self.give_way()?;
        match fs::create_dir(folder) {
            Err(_) if folder.is_dir() => Ok(()),
            created => created.and_then(|()| sync_folder(parent)),
        }
    }

    /// Makes the folder that `name` is in, and then calls `write` with its path.
    fn write<T>(&self, name: &str, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let path = self.path(name);
        let written = self.create_folder(folder_of(&path)).and_then(|()| self.give_way()).and_then(|()| write(&path));
        written.map_err(|error| self.explain("write", name, error))
    }

    /// Writes a temporary file, which `rename` may then give the path of `name`. Returns whether it has.
    fn publish_by(
        &self,
        name: &str,
        bytes: &[u8],
        rename: impl FnOnce(&Path, &Path) -> io::Result<bool>,
    ) -> Result<bool> {
        let gives_way = locked(&self.deletions).is_some();
        self.write(name, |path| {
            let temporary = files::temporary_name(path);
            let written = match gives_way {
                true => files::write_then_name(&temporary, bytes, || self.give_way()),
                false => files::write_durably(&temporary, bytes),
            };
            let renamed = written.and_then(|()| rename(&temporary, path));
            if let Ok(true) = renamed {
                return sync_folder(folder_of(path)).map(|()| true);
            }
            let _best_effort = fs::remove_file(&temporary);
            renamed
        })
    }

    fn explain(&self, action: &str, name: &str, error: io::Error) -> anyhow::Error {
        let is_gone = || self.is_emptied() || (self.must_root_exist.load(Ordering::Relaxed) && !self.root.exists());
        if error.kind() == ErrorKind::NotFound && is_gone() {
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
        let message = format!("cannot {action} {}: {error}{remedy}", self.locate(name));
        if is_lasting(&error) { Inaccessible(message).into() } else { anyhow!(message) }
    }

    fn unless_absent<T>(&self, action: &str, name: &str, result: io::Result<T>) -> Result<Option<T>> {
        unless_absent(result).map_err(|error| self.explain(action, name, error))
    }
}

/// Whether only a person can remove the cause.
fn is_lasting(error: &io::Error) -> bool {
    use ErrorKind::{InvalidFilename, IsADirectory, NotADirectory, PermissionDenied};

    #[cfg(unix)]
    if rustix::io::Errno::from_io_error(error) == Some(rustix::io::Errno::LOOP) {
        return true;
    }
    matches!(error.kind(), PermissionDenied | IsADirectory | NotADirectory | InvalidFilename)
}

/// As [`Entry::version`]. `None` if the file cannot be looked at.
pub fn file_version(path: &Path) -> Option<u64> {
    Some(entry(String::new(), &path.metadata().ok()?).version)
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

    fn give_way_to_deletions(&self, own: &[String]) {
        if self.give_way().is_err() || locked(&self.deletions).is_none() {
            *locked(&self.deletions) = Some(Deletions::watch(&self.root, own));
        }
    }

    fn wait_out_deletions(&self) -> Result<()> {
        self.give_way().map_err(|error| self.explain("write", "", error))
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
        self.publish_by(name, bytes, |from, to| fs::rename(from, to).map(|()| true)).map(drop)
    }

    fn replace(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.publish_by(name, new, |from, to| files::rename_over(from, to, old))
    }

    fn compare_and_swap(&self, name: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.wait_out_deletions()?;
        swap::swap(&self.root, name, old, new, |folder| self.create_folder(folder))
            .map_err(|error| self.explain("write", name, error))
    }

    fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write(name, |path| append(path, bytes))
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let target = self.path(to);
        self.create_folder(folder_of(&target))
            .and_then(|()| fs::rename(self.give_way_to_remove(from)?, &target))
            .and_then(|()| sync_folder(folder_of(&target)))
            .map_err(|error| self.explain("rename", from, error))
    }

    fn replace_folder(&self, from: &str, to: &str, _: &str) -> Result<()> {
        let replaced = self.give_way_to_remove(from).and_then(|from| replace_folder(&from, &self.path(to)));
        replaced.map_err(|error| self.explain("replace", to, error))
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.unless_absent("delete", name, self.give_way_to_remove(name).and_then(fs::remove_file))?;
        Ok(())
    }

    fn delete_folder(&self, name: &str) -> Result<()> {
        let removed = self.give_way_to_remove(name).and_then(|path| remove_folder(&path));
        removed.map_err(|error| self.explain("delete", name, error))
    }

    fn lock(&self, name: &str, sharing: Sharing) -> Result<LockAttempt> {
        self.write(name, |path| lock::lock(path, sharing))
    }

    fn is_locked(&self, name: &str) -> Result<bool> {
        let file = self.unless_absent("read", name, File::open(self.path(name)))?;
        Ok(file.is_some_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))))
    }
}

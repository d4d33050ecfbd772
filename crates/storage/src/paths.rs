//! From a path or an address that a person gives to its storage.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::bucket::{Bucket, is_url};
use crate::interface::{Entry, Storage, StorageHandle};
use crate::local::LocalDisk;
use crate::mirror::{download_all, download_as};
use crate::temporary::TemporaryFolder;

/// A directory, or the prefix of an `s3://` or `gs://` address.
pub fn open(path: &Path) -> Result<StorageHandle> {
    Ok(if is_url(path) { Arc::new(Bucket::open(path)?) } else { Arc::new(LocalDisk::new(path)) })
}

/// The folder that `path` is in, and its name there.
pub fn open_parent(path: &Path) -> Result<(StorageHandle, String)> {
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.with_context(|| format!("{} is not the name of a file, or not valid Unicode", path.display()))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((open(folder)?, name.to_owned()))
}

/// A folder within a storage, as a storage of its own.
pub fn open_folder(storage: &dyn Storage, folder: &str) -> Result<StorageHandle> {
    open(Path::new(&storage.locate(folder)))
}

/// `None` in a bucket.
pub fn local_path(storage: &dyn Storage, name: &str) -> Option<PathBuf> {
    Some(PathBuf::from(storage.locate(name))).filter(|path| !is_url(path))
}

/// Copies a file, with its modification time.
pub fn copy_to_disk(storage: &dyn Storage, file: &Entry, copy: &Path) -> Result<()> {
    let copied = match local_path(storage, &file.name) {
        Some(original) => {
            File::open(original).and_then(|mut original| io::copy(&mut original, &mut File::create(copy)?))
        }
        None => Ok(download_as(storage, file, copy).map(|()| file.size)?),
    };
    let dated = copied.and_then(|_bytes| File::options().write(true).open(copy)?.set_modified(file.modified));
    dated.with_context(|| format!("cannot copy {} to {}", storage.locate(&file.name), copy.display()))
}

/// As [`copy_to_disk`], but by a hard link where one can be made. The link shows later writes to the file.
pub fn link_to_disk(storage: &dyn Storage, file: &Entry, link: &Path) -> Result<()> {
    // A hard link to a symbolic link would not keep its target.
    let original = local_path(storage, &file.name).and_then(|path| path.canonicalize().ok());
    match original {
        Some(original) if fs::hard_link(&original, link).is_ok() => Ok(()),
        _ => copy_to_disk(storage, file, link),
    }
}

/// The folder that is this many levels above a storage. `None` above the top of a bucket.
pub fn open_ancestor(storage: &dyn Storage, levels: usize) -> Option<StorageHandle> {
    let root = PathBuf::from(storage.locate(""));
    if is_url(&root) {
        open(root.ancestors().nth(levels).filter(|ancestor| is_url(ancestor))?).ok()
    } else {
        open(&root.join(vec![".."; levels].join("/"))).ok()
    }
}

/// Whether `path` is a folder; `None` if nothing is there.
pub fn is_folder(path: &Path) -> Result<Option<bool>> {
    Ok(if is_url(path) {
        open(path)?.stat("")?.map(|entry| entry.is_folder)
    } else {
        path.metadata().ok().map(|found| found.is_dir())
    })
}

/// Whether two paths lead to one existing file or folder, or are one address.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    match (a.canonicalize(), b.canonicalize()) {
        (Ok(a), Ok(b)) => a == b,
        _ => is_url(a) && a == b,
    }
}

/// A file or folder as a local path, for a reader that cannot use a [`Storage`].
pub struct LocalCopy {
    path: PathBuf,
    _temporary_folder: Option<TemporaryFolder>,
}

impl LocalCopy {
    /// What is on a disk stays where it is. What is in a bucket is downloaded for as long as this lives, with each
    /// neighbour for which `belongs_with(name, neighbour)` holds.
    pub fn of(path: &Path, belongs_with: impl Fn(&str, &str) -> bool) -> Result<Self> {
        if !is_url(path) {
            return Ok(Self { path: path.to_owned(), _temporary_folder: None });
        }
        let (parent, name) = open_parent(path)?;
        let folder = TemporaryFolder::new().context("cannot make a temporary folder; set TMPDIR")?;
        for entry in parent.list("")?.unwrap_or_default() {
            if entry.name == name || belongs_with(&name, &entry.name) {
                download_all(&*parent, &entry, folder.path())?;
            }
        }
        Ok(Self { path: folder.path().join(name), _temporary_folder: Some(folder) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

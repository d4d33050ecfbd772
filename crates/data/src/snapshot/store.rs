//! The cache's folders for what a training leaves: snapshots and pickles. Together they have one limit.
//!
//! Nothing is ever evicted, since a run's checkpoints may need it years later.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::cache_folder;
use dawnwatch_core::run::pickles;
use dawnwatch_core::run::private::GITIGNORE;
use dawnwatch_storage::ensure_room;
use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

pub const SNAPSHOTS: &str = "snapshots";
const MAX_BYTES: u64 = 32 << 30;
const DRAFT: &str = "_draft-";
const LOCK: &str = ".lock";
/// A draft is locked long before it is this old.
const YOUNG: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Store {
    pub(super) cache: PathBuf,
    pub(super) max_bytes: u64,
    /// The size of the trainer's own checkpoints, which room is left for.
    pub checkpoint_bytes: u64,
}

/// A folder that is being filled. It is removed when it is dropped, or after a kill by the next one.
pub struct Draft {
    folder: TempDir,
    _lock: File,
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn is_abandoned(draft: &fs::DirEntry) -> bool {
    let is_old =
        || draft.metadata().and_then(|it| it.modified()).is_ok_and(|it| it.elapsed().is_ok_and(|it| it > YOUNG));
    let is_unlocked = || File::create(draft.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok());
    draft.file_name().to_string_lossy().starts_with(DRAFT) && is_old() && is_unlocked()
}

impl Store {
    pub fn in_cache(checkpoint_bytes: u64) -> Result<Self> {
        Ok(Self { cache: cache_folder()?, max_bytes: MAX_BYTES, checkpoint_bytes })
    }

    pub(super) fn draft(&self, kind: &str) -> Result<Draft> {
        let parent = self.cache.join(kind);
        let make = || {
            fs::create_dir_all(&parent)?;
            // The cache may have been put inside a repository.
            fs::write(parent.join(GITIGNORE), "*\n")?;
            for draft in entries(&parent).filter(is_abandoned) {
                let _another_may_be_first = fs::remove_dir_all(draft.path());
            }
            let mut builder = tempfile::Builder::new();
            #[cfg(unix)]
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
            let folder = builder.prefix(DRAFT).tempdir_in(&parent)?;
            let lock = File::create(folder.path().join(LOCK))?;
            let _not_on_every_file_system = lock.try_lock();
            std::io::Result::Ok(Draft { folder, _lock: lock })
        };
        make().with_context(|| format!("cannot write in {}; set DAWNWATCH_CACHE to another folder", parent.display()))
    }

    pub(super) fn ensure_room(&self, bytes: u64) -> Result<()> {
        let folders = [SNAPSHOTS, pickles::FOLDER].into_iter().flat_map(|kind| entries(&self.cache.join(kind)));
        let files = folders.flat_map(|folder| entries(&folder.path()));
        let used: u64 = files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
        ensure!(
            used + bytes <= self.max_bytes,
            "snapshots may take {} GiB in all; delete some from {}, or set DAWNWATCH_CACHE to another folder",
            self.max_bytes >> 30,
            self.cache.join(SNAPSHOTS).display()
        );
        ensure_room(&self.cache, bytes, self.checkpoint_bytes)
            .map_err(|error| anyhow::anyhow!("{error}; make room, or set DAWNWATCH_CACHE to another disk"))
    }

    /// Returns its id. `python` is the one that can load it.
    pub fn add_pickle(&self, pickle: &[u8], python: &str) -> Result<String> {
        let mut hash = Xxh3::new();
        hash.update(pickle);
        hash.update(python.as_bytes());
        let id = format!("{:032x}", hash.digest128());
        let target = self.cache.join(pickles::FOLDER).join(&id);
        let is_whole =
            |folder: &Path| folder.join(pickles::OBJECT).metadata().is_ok_and(|it| it.len() == pickle.len() as u64);
        if !is_whole(&target) {
            let draft = self.draft(pickles::FOLDER)?;
            self.ensure_room(pickle.len() as u64)?;
            fs::write(draft.path().join(pickles::OBJECT), pickle)?;
            fs::write(draft.path().join(pickles::PYTHON), python)?;
            draft.publish(&target, is_whole)?;
        }
        Ok(id)
    }
}

impl Draft {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// A folder of that name has the same content, so it stays if it `is_whole`.
    pub fn publish(self, target: &Path, is_whole: impl Fn(&Path) -> bool) -> Result<()> {
        if is_whole(target) {
            return Ok(());
        }
        let _mostly_absent = fs::remove_dir_all(target);
        match fs::rename(self.path(), target) {
            Err(error) if !is_whole(target) => Err(error).with_context(|| format!("cannot make {}", target.display())),
            _ => Ok(()),
        }
    }
}

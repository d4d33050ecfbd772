//! Files and folders in `TMPDIR` that do not outlive the process.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tempfile::TempDir;

use crate::mutex::locked;

static FOLDERS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// A file without a name, which the system frees however the process ends.
pub fn unnamed_file() -> io::Result<File> {
    #[cfg(unix)]
    allow_many_open_files();
    tempfile::tempfile()
}

/// Such a file has to stay open, and ImageNet has more shards than the usual limit of 1,024.
#[cfg(unix)]
fn allow_many_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    /// The second is the most that macOS gives.
    const LIMITS: [u64; 2] = [1 << 16, 10_240];
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    for wanted in LIMITS.map(|wanted| maximum.map_or(wanted, |most| wanted.min(most))) {
        let is_enough = current.is_none_or(|limit| limit >= wanted);
        if is_enough || setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok() {
            return;
        }
    }
}

/// For files that need names. It is removed when it is dropped, or by [`remove_temporary_folders`].
pub struct TemporaryFolder(TempDir);

impl TemporaryFolder {
    pub fn new() -> io::Result<Self> {
        let mut folders = locked(&FOLDERS);
        let folder = tempfile::Builder::new().prefix("dawnwatch-").tempdir()?;
        folders.insert(folder.path().to_owned());
        Ok(Self(folder))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        let mut folders = locked(&FOLDERS);
        let _best_effort = fs::remove_dir_all(self.path());
        folders.remove(self.path());
    }
}

/// For a process that is about to end without dropping them. Any thread that makes or drops another then waits for ever.
pub fn remove_temporary_folders() {
    let folders = locked(&FOLDERS);
    for folder in folders.iter() {
        let _best_effort = fs::remove_dir_all(folder);
    }
    std::mem::forget(folders);
}

//! The folder that holds checkpoints for the evaluator.
//!
//! Each is in a folder named `STEP-VERSION`. Its files are called `0`, `1` and so on, so that no search of the trainer's
//! finds them, and `index` has their names. They are read through links with those names, in `TMPDIR`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::cache_folder;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::names::{EvalNames, PRIVATE};
use dawnwatch_core::run::{parse_versioned, private, versioned};
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Entry, LocalDisk, Storage, StorageHandle, TemporaryFolder, link_to_disk, local_path, locked};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const INDEX: &str = "index";
const MAX_INDEX_BYTES: u64 = 16 << 20;

/// Every such folder that this process has looked in.
static PLACES: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// A stored format.
#[derive(Serialize, Deserialize)]
struct Index {
    /// The run's folder, where several runs take turns in one `--output_dir`.
    run: Option<String>,
    /// Each file's path in the run.
    files: Vec<String>,
}

pub struct HeldFolder {
    disk: StorageHandle,
    /// Its name on that.
    name: String,
    /// Where release 2 held checkpoints, under their own names.
    earlier_name: String,
    run: Option<String>,
    is_used: bool,
}

/// One checkpoint's files.
pub struct HeldFiles {
    pub name: String,
    pub version: u64,
    pub bytes: u64,
    links: TemporaryFolder,
}

fn parse_name(name: &str) -> Option<(Step, u64)> {
    let (step, version) = name.split_once('-')?;
    Some((step.parse().ok()?, u64::from_str_radix(version, 16).ok()?))
}

impl HeldFiles {
    /// The step that it had when it was held. Other flags may give it another.
    pub fn step(&self) -> Option<Step> {
        parse_name(&self.name).map(|(step, _)| step)
    }

    /// Has the files under their paths in the run.
    pub fn storage(&self) -> StorageHandle {
        Arc::new(LocalDisk::new(self.links.path()))
    }
}

/// Makes `name` in `links` lead to `target`, and returns its size.
fn link(target: &Path, links: &Path, name: &str) -> io::Result<u64> {
    let path = links.join(name);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    #[cfg(unix)]
    std::os::unix::fs::symlink(target, &path)?;
    #[cfg(not(unix))]
    fs::hard_link(target, &path).or_else(|_| fs::copy(target, &path).map(drop))?;
    let file = target.metadata()?;
    // A checkpoint that is a folder must not seem to have been saved just now.
    for folder in path.ancestors().skip(1).take_while(|folder| *folder != links) {
        let _where_folders_can_be_opened = File::open(folder).and_then(|folder| folder.set_modified(file.modified()?));
    }
    Ok(file.len())
}

fn all_files(disk: &dyn Storage, folder: &str, files: &mut Vec<Entry>) -> Result<()> {
    for entry in disk.list(folder)?.unwrap_or_default() {
        let name = if folder.is_empty() { entry.name } else { format!("{folder}/{}", entry.name) };
        if entry.is_folder { all_files(disk, &name, files)? } else { files.push(Entry { name, ..entry }) }
    }
    Ok(())
}

impl HeldFolder {
    /// For outputs in a bucket it is in the cache, where the next start finds it again.
    pub fn new(outputs: &StorageHandle, names: &EvalNames, run: Option<String>) -> Self {
        let disk = match local_path(&**outputs, "") {
            Some(_) => outputs.clone(),
            None => {
                let cache = cache_folder().unwrap_or_else(|_| std::env::temp_dir().join("dawnwatch"));
                let key = format!("{:016x}", xxh3_64(outputs.locate("").as_bytes()));
                Arc::new(LocalDisk::new(cache.join("held").join(key)))
            }
        };
        let folder =
            Self { disk, name: names.held(), earlier_name: format!(".{}.held", names.folder()), run, is_used: false };
        locked(&PLACES).extend([folder.path(), folder.disk.locate(&folder.earlier_name).into()]);
        folder
    }

    pub fn path(&self) -> PathBuf {
        self.disk.locate(&self.name).into()
    }

    /// What an earlier evaluator of this run has left.
    pub fn left_over(&mut self) -> Result<Vec<HeldFiles>> {
        self.take_in_earlier_format()?;
        let mut found = Vec::new();
        for Entry { name, .. } in self.disk.list(&self.name)?.unwrap_or_default() {
            self.is_used = true;
            if parse_name(&name).is_none() {
                // It is a copy that a crash left unfinished.
                self.remove(&name);
                continue;
            }
            match self.open(&name) {
                Ok(files) => found.extend(files),
                Err(error) => log::warn!("cannot use {}: {error:#}", self.path().join(name).display()),
            }
        }
        Ok(found)
    }

    fn take_in_earlier_format(&mut self) -> Result<()> {
        let Some(entries) = self.disk.list(&self.earlier_name)? else { return Ok(()) };
        for Entry { name, .. } in entries.iter().filter(|entry| entry.is_folder && parse_name(&entry.name).is_some()) {
            let old = LocalDisk::new(self.disk.locate(&format!("{}/{name}", self.earlier_name)));
            let mut files = Vec::new();
            all_files(&old, "", &mut files)?;
            self.add(name, &files, |file, path| link_to_disk(&old, file, path).map(|()| true))?;
        }
        self.disk.delete_folder(&self.earlier_name)
    }

    /// `None` if it is another run's, or has just been released.
    fn open(&self, name: &str) -> Result<Option<HeldFiles>> {
        let index = self.disk.read(&format!("{}/{name}/{INDEX}", self.name), MAX_INDEX_BYTES)?;
        let index = index.map(|bytes| parse_versioned::<Index>(&bytes)).transpose()?;
        let Some((index, (_, version))) = index.filter(|index| index.run == self.run).zip(parse_name(name)) else {
            return Ok(None);
        };
        let folder = std::path::absolute(self.path().join(name))?;
        let links = TemporaryFolder::new().context("cannot make a temporary folder; set TMPDIR")?;
        let mut bytes = 0;
        for (number, file) in index.files.iter().enumerate() {
            let is_within = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_within, "its index names {file}, which is outside the run");
            bytes += link(&folder.join(number.to_string()), links.path(), file)
                .with_context(|| format!("cannot make a link to its {file} in {}", links.path().display()))?;
        }
        Ok(Some(HeldFiles { name: name.to_owned(), version, bytes, links }))
    }

    pub fn make(&mut self) -> Result<()> {
        self.is_used = true;
        private::make_folder(&*self.disk)?;
        self.disk.wait_out_deletions()?;
        match fs::create_dir(self.path()) {
            Err(_) if self.path().is_dir() => Ok(()),
            made => made.with_context(|| format!("cannot make {}", self.path().display())),
        }
    }

    /// `keep` puts one file at a path. If it answers false, nothing is held.
    pub fn add(
        &mut self,
        name: &str,
        files: &[Entry],
        keep: impl Fn(&Entry, &Path) -> Result<bool>,
    ) -> Result<Option<HeldFiles>> {
        self.make()?;
        let root = self.path();
        let unwritable = || format!("cannot write in {}", root.display());
        let unfinished = tempfile::tempdir_in(&root).with_context(unwritable)?;
        let index = Index { run: self.run.clone(), files: files.iter().map(|file| file.name.clone()).collect() };
        fs::write(unfinished.path().join(INDEX), serde_json::to_vec(&versioned(&index))?).with_context(unwritable)?;
        let mut kept =
            files.iter().enumerate().map(|(number, file)| keep(file, &unfinished.path().join(number.to_string())));
        let failure = kept.find(|kept| !matches!(kept, Ok(true)));
        self.disk.wait_out_deletions()?;
        if let Some(failure) = failure {
            return failure.map(|_| None);
        }
        // With `--shared`, another evaluator may have been quicker.
        if let Err(error) = fs::rename(unfinished.path(), root.join(name)) {
            ensure!(root.join(name).is_dir(), "cannot make {}: {error}", root.join(name).display());
        }
        self.open(name)
    }

    /// A folder that stays is taken over at the next start.
    pub fn remove(&self, name: &str) {
        let _best_effort = self.disk.delete_folder(&format!("{}/{name}", self.name));
    }
}

impl Drop for HeldFolder {
    /// Leaves no empty folders behind.
    fn drop(&mut self) {
        if !self.is_used || self.disk.wait_out_deletions().is_err() || fs::remove_dir(self.path()).is_err() {
            return;
        }
        if self.disk.list(PRIVATE).is_ok_and(|entries| entries.is_some_and(|entries| entries.len() == 1)) {
            let ignore_file = self.disk.locate(&format!("{PRIVATE}/{}", private::GITIGNORE));
            let _best_effort = fs::remove_file(ignore_file).and_then(|()| fs::remove_dir(self.disk.locate(PRIVATE)));
        }
    }
}

fn in_words(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ ..1e6 => format!("{:.0} kB", (bytes / 1e3).ceil()),
        bytes @ ..1e9 => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.1} GB", bytes / 1e9),
    }
}

/// For a process that is ending. They take up room where no search for checkpoints finds them.
pub fn warn_of_held_checkpoints() {
    for place in std::mem::take(&mut *locked(&PLACES)) {
        let disk = LocalDisk::new(&place);
        let entries = disk.list("").ok().flatten().unwrap_or_default();
        let count = entries.iter().filter(|entry| parse_name(&entry.name).is_some()).count();
        let mut files = Vec::new();
        let _counted_as_far_as_it_can_be = all_files(&disk, "", &mut files);
        if count > 0 {
            log::warn!(
                "{} still holds {} ({}) without a row. The next `dawnwatch eval` of this run takes over from there; to \
                 do without those rows, delete the folder",
                place.display(),
                counted(count, "checkpoint"),
                in_words(files.iter().map(|file| file.size).sum())
            );
        }
    }
}

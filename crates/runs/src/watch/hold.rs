//! Links and copies of checkpoints that wait for a score, so that the trainer may delete or overwrite its own.
//!
//! Each is in a folder named `STEP-VERSION`, under the same path as in the run. The trainer's files are only read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::sidecar::{CONFIG, PREPROCESSOR, PROCESSOR};
use dawnwatch_models::checkpoint::{folder_of, parts};
use dawnwatch_storage::{Entry, LocalDisk, Storage, StorageHandle, copy_to_disk, link_to_disk, local_path};
use tempfile::TempDir;

use super::discovery::{CheckpointFile, Discovery, list_unhidden};
use super::numbering::{NumberedFile, Numbering};

const MAX_BYTES: u64 = 32 << 30;
/// The trainer needs room for its next checkpoint more than we need a copy of its last.
const RESERVE_BYTES: u64 = 1 << 30;
const RESERVE_CHECKPOINTS: u64 = 4;
/// What a checkpoint's folder holds only for resuming.
const NOT_NEEDED: [&str; 3] = ["optimizer", "rng_state", "scheduler"];
const MAX_FOLDER_DEPTH: usize = 8;

pub struct Hold {
    root: PathBuf,
    /// If the outputs are in a bucket.
    _temporary_root: Option<TempDir>,
    held: BTreeMap<Step, Held>,
    held_bytes: u64,
}

struct Held {
    folder: PathBuf,
    found: NumberedFile,
    bytes: u64,
}

fn parse_folder_name(name: &str) -> Option<(Step, u64)> {
    let (step, version) = name.split_once('-')?;
    Some((step.parse().ok()?, u64::from_str_radix(version, 16).ok()?))
}

/// The files in and below a folder, without those that scoring cannot need.
fn files_below(run: &dyn Storage, folder: &str, files: &mut Vec<Entry>) -> Result<()> {
    for entry in list_unhidden(run, folder)?.unwrap_or_default() {
        let name = &entry.name[folder_of(&entry.name).len()..];
        if NOT_NEEDED.iter().any(|start| name.starts_with(start)) {
            continue;
        }
        if !entry.is_folder {
            files.push(entry);
        } else if entry.name.matches('/').count() < MAX_FOLDER_DEPTH {
            files_below(run, &entry.name, files)?;
        }
    }
    Ok(())
}

/// The checkpoint's own files, and the configuration that it may fall back on.
fn files_of(run: &dyn Storage, file: &CheckpointFile) -> Result<Vec<Entry>> {
    let checkpoint = &file.entry;
    let folder = folder_of(&checkpoint.name);
    let mut files = Vec::new();
    let mut names = Vec::new();
    if checkpoint.is_folder {
        files_below(run, &checkpoint.name, &mut files)?;
    } else if is_folder_of_its_own(folder) {
        files_below(run, folder, &mut files)?;
    } else {
        names.push(checkpoint.name.clone());
        names.extend(file.parts.iter().cloned());
        names.extend(parts::named_by(run, &checkpoint.name)?);
    }
    names.extend(
        [CONFIG, PREPROCESSOR, PROCESSOR].into_iter().flat_map(|name| [name.to_owned(), format!("{folder}{name}")]),
    );
    for name in names {
        if !files.iter().any(|file| file.name == name) {
            files.extend(run.stat(&name)?);
        }
    }
    Ok(files)
}

fn is_folder_of_its_own(folder: &str) -> bool {
    folder.contains(|c: char| c.is_ascii_digit())
}

/// A bucket gives one object's time in whole seconds, and a listing's more finely.
fn are_same_write(first: &Entry, second: &Entry) -> bool {
    let times = [first, second].map(|file| file.modified.duration_since(UNIX_EPOCH).unwrap_or_default());
    let is_rounded = times.iter().any(|time| time.subsec_nanos() == 0);
    first.size == second.size && (times[0] == times[1] || (is_rounded && times[0].as_secs() == times[1].as_secs()))
}

/// Whether the trainer's file is still the one that was listed.
fn is_unchanged(run: &dyn Storage, file: &Entry) -> Result<bool> {
    Ok(run.stat(&file.name)?.is_some_and(|now| are_same_write(&now, file)))
}

/// Whether the trainer has saved another checkpoint under this name since it was listed. One that is read after that
/// would get the earlier one's time and record.
pub fn is_replaced(run: &dyn Storage, file: &CheckpointFile) -> Result<bool> {
    if file.entry.is_folder {
        return Ok(false);
    }
    let Some(mut now) = run.stat(&file.entry.name)? else { return Ok(file.is_overwritten()) };
    for part in &file.parts {
        let Some(part) = run.stat(part)? else { return Ok(file.is_overwritten()) };
        now.modified = now.modified.max(part.modified);
    }
    Ok(!are_same_write(&now, &file.entry))
}

#[cfg(unix)]
fn free_bytes(folder: &Path) -> Option<u64> {
    let system = rustix::fs::statvfs(folder).ok()?;
    Some(system.f_bavail.saturating_mul(system.f_frsize))
}

#[cfg(not(unix))]
fn free_bytes(_folder: &Path) -> Option<u64> {
    None
}

impl Hold {
    /// Takes over what an earlier evaluator left.
    pub fn open(outputs: &dyn Storage, names: &EvalNames, discovery: &Discovery, numbering: Numbering) -> Result<Self> {
        let (root, temporary_root) = match local_path(outputs, &names.held()) {
            Some(root) => (root, None),
            None => {
                let folder = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
                (folder.path().join("held"), Some(folder))
            }
        };
        let mut hold = Self { root, _temporary_root: temporary_root, held: BTreeMap::new(), held_bytes: 0 };
        for entry in LocalDisk::new(&hold.root).list("")?.unwrap_or_default() {
            let folder = hold.root.join(&entry.name);
            let scan = discovery.clone().scan(&LocalDisk::new(&folder))?;
            let mut checkpoints = numbering.number(&scan.files).checkpoints;
            let named = parse_folder_name(&entry.name);
            match named.and_then(|(step, version)| Some((step, version, checkpoints.remove(&step)?))) {
                Some((step, version, mut found)) => {
                    found.file.entry.version = version;
                    let bytes = files_of(&LocalDisk::new(&folder), &found.file)?.iter().map(|file| file.size).sum();
                    hold.insert(step, Held { folder, found, bytes });
                }
                // It is a copy that a crash left unfinished.
                None if named.is_none() => remove(&folder),
                // Other flags have numbered it, and may be given again.
                None => {}
            }
        }
        Ok(hold)
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = (Step, &NumberedFile)> {
        self.held.iter().map(|(&step, held)| (step, &held.found))
    }

    /// A storage that has the checkpoint in this version, and its name there.
    pub fn get(&self, step: Step, version: u64) -> Option<(StorageHandle, String)> {
        let held = self.held.get(&step).filter(|held| held.found.file.entry.version == version)?;
        Some((Arc::new(LocalDisk::new(&held.folder)), held.found.file.entry.name.clone()))
    }

    /// Does nothing if the trainer changes or deletes the checkpoint meanwhile.
    pub fn secure(&mut self, run: &dyn Storage, step: Step, found: &NumberedFile) -> Result<()> {
        let file = &found.file.entry;
        let files = files_of(run, &found.file)?;
        if !files.iter().any(|part| part.name.starts_with(&file.name)) || is_replaced(run, &found.file)? {
            return Ok(());
        }
        let bytes: u64 = files.iter().map(|file| file.size).sum();
        if fs::create_dir(&self.root).is_err() && !self.root.is_dir() {
            // A run that has just been renamed must not be made again.
            if run.stat("")?.is_none() {
                return Ok(());
            }
            fs::create_dir_all(&self.root).with_context(|| format!("cannot make {}", self.root.display()))?;
        }
        self.check_room(bytes)?;

        let unfinished =
            tempfile::tempdir_in(&self.root).with_context(|| format!("cannot write in {}", self.root.display()))?;
        let is_written_in_place = found.file.is_overwritten() && !found.file.trainer.conventions().replaces_files;
        for part in &files {
            let keep = if is_written_in_place { copy_to_disk } else { link_to_disk };
            let kept = keep(run, part, unfinished.path());
            if !is_unchanged(run, part)? {
                return Ok(());
            }
            kept?;
        }
        let folder = self.root.join(format!("{step}-{:016x}", file.version));
        // With `--shared`, another evaluator may have been quicker.
        if let Err(error) = fs::rename(unfinished.path(), &folder) {
            ensure!(folder.is_dir(), "cannot make {}: {error}", folder.display());
        }
        self.insert(step, Held { folder, found: found.clone(), bytes });
        Ok(())
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        ensure!(
            self.held_bytes + bytes <= MAX_BYTES,
            "{} GiB of checkpoints are waiting, which is the limit",
            MAX_BYTES >> 30
        );
        let needed = RESERVE_BYTES + RESERVE_CHECKPOINTS * bytes;
        ensure!(
            free_bytes(&self.root).is_none_or(|free| free >= needed),
            "the disk of {} is nearly full",
            self.root.display()
        );
        Ok(())
    }

    fn insert(&mut self, step: Step, held: Held) {
        let folder = held.folder.clone();
        self.held_bytes += held.bytes;
        if let Some(replaced) = self.held.insert(step, held) {
            self.held_bytes -= replaced.bytes;
            if replaced.folder != folder {
                remove(&replaced.folder);
            }
        }
    }

    pub fn release(&mut self, step: Step) {
        if let Some(held) = self.held.remove(&step) {
            self.held_bytes -= held.bytes;
            remove(&held.folder);
        }
    }
}

/// A folder that stays is taken over at the next start.
fn remove(folder: &Path) {
    let _best_effort = fs::remove_dir_all(folder);
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _unless_it_holds_something = fs::remove_dir(&self.root);
    }
}

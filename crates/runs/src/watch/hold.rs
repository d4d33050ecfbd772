//! Links and copies of checkpoints that wait for a score, so that the trainer may delete or overwrite its own.
//!
//! The trainer's files are only read.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use dawnwatch_core::progress::counted;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::sidecar::{CONFIG, PREPROCESSOR, PROCESSOR};
use dawnwatch_models::checkpoint::{folder_of, parts};
use dawnwatch_storage::{Entry, Moved, Storage, StorageHandle, copy_to_disk, ensure_room, link_to_disk};

use super::discovery::{CheckpointFile, Discovery, list_unhidden};
use super::held_folder::{HeldFiles, HeldFolder};
use super::numbering::{NumberedFile, Numbering};

const MAX_BYTES: u64 = 32 << 30;
/// What a checkpoint's folder holds only for resuming.
const NOT_NEEDED: [&str; 3] = ["optimizer", "rng_state", "scheduler"];
const MAX_FOLDER_DEPTH: usize = 8;

pub struct Hold {
    folder: HeldFolder,
    held: BTreeMap<Step, Held>,
    held_bytes: u64,
    /// What an earlier evaluator left and the checkpoints in each, until they are numbered.
    left_over: Vec<(HeldFiles, Vec<CheckpointFile>)>,
}

struct Held {
    files: HeldFiles,
    found: NumberedFile,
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

impl Hold {
    pub fn new(folder: HeldFolder) -> Self {
        Self { folder, held: BTreeMap::new(), held_bytes: 0, left_over: Vec::new() }
    }

    /// Finds what an earlier evaluator left, and lets go of what `is_of_earlier_run`. Returns the rest.
    pub fn take_over(
        &mut self,
        discovery: &Discovery,
        is_of_earlier_run: impl Fn(&Entry) -> bool,
    ) -> Result<Vec<CheckpointFile>> {
        let mut released = 0;
        for files in self.folder.left_over()? {
            let found = discovery.clone().scan(&*files.storage())?.files;
            if found.iter().any(|file| is_of_earlier_run(&file.entry)) {
                self.folder.remove(&files.name);
                released += 1;
            } else {
                self.left_over.push((files, found));
            }
        }
        if released > 0 {
            log::info!("letting go of {} from an earlier run", counted(released, "held checkpoint"));
        }
        // Of two for one step, the later save stays.
        self.left_over.sort_by_key(|(_, found)| found.first().map(CheckpointFile::modified));
        Ok(self.left_over.iter().flat_map(|(_, found)| found.clone()).collect())
    }

    /// Gives those their steps. One that these flags do not recognise stays on the disk, for the flags that do.
    pub fn number(&mut self, numbering: Numbering) {
        for (files, found) in std::mem::take(&mut self.left_over) {
            let mut checkpoints = numbering.number(&found).checkpoints;
            let as_held = files.step().and_then(|step| checkpoints.remove_entry(&step));
            if let Some((step, mut found)) = as_held.or_else(|| checkpoints.pop_first()) {
                found.file.entry.version = files.version;
                self.insert(step, Held { files, found });
            }
        }
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = (Step, &NumberedFile)> {
        self.held.iter().map(|(&step, held)| (step, &held.found))
    }

    /// A storage that has the checkpoint in this version, and its name there.
    pub fn get(&self, step: Step, version: u64) -> Option<(StorageHandle, String)> {
        let held = self.held.get(&step).filter(|held| held.found.file.entry.version == version)?;
        Some((held.files.storage(), held.found.file.entry.name.clone()))
    }

    /// Does nothing if the trainer changes or deletes the checkpoint meanwhile.
    pub fn secure(&mut self, run: &dyn Storage, step: Step, found: &NumberedFile) -> Result<()> {
        let file = &found.file.entry;
        let files = files_of(run, &found.file)?;
        if !files.iter().any(|part| part.name.starts_with(&file.name)) || is_replaced(run, &found.file)? {
            return Ok(());
        }
        let is_written_in_place = found.file.is_overwritten() && !found.file.trainer.conventions().replaces_files;
        let keep = |part: &Entry, path: &Path| {
            let kept = if is_written_in_place { copy_to_disk(run, part, path) } else { link_to_disk(run, part, path) };
            if is_unchanged(run, part)? { kept.map(|()| true) } else { Ok(false) }
        };
        let name = format!("{step}-{:016x}", file.version);
        let has_room = self.folder.make().and_then(|()| self.check_room(files.iter().map(|file| file.size).sum()));
        match has_room.and_then(|()| self.folder.add(&name, &files, keep)) {
            Ok(Some(files)) => self.insert(step, Held { files, found: found.clone() }),
            // The evaluator's own listing finds that the run has gone.
            Err(error) if !error.is::<Moved>() => return Err(error),
            Ok(None) | Err(_) => {}
        }
        Ok(())
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        ensure!(
            self.held_bytes + bytes <= MAX_BYTES,
            "{} GiB of checkpoints are waiting, which is the limit",
            MAX_BYTES >> 30
        );
        ensure_room(&self.folder.path(), 0, bytes)
    }

    fn insert(&mut self, step: Step, held: Held) {
        let name = held.files.name.clone();
        self.held_bytes += held.files.bytes;
        if let Some(Held { files: replaced, .. }) = self.held.insert(step, held) {
            self.held_bytes -= replaced.bytes;
            if replaced.name != name {
                self.folder.remove(&replaced.name);
            }
        }
    }

    pub fn release(&mut self, step: Step) {
        if let Some(held) = self.held.remove(&step) {
            self.held_bytes -= held.files.bytes;
            self.folder.remove(&held.files.name);
        }
    }
}

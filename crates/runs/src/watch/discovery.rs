//! Finding the files that may be checkpoints, and what each says of itself.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use dawnwatch_core::units::WallTime;
use dawnwatch_models::checkpoint::folder_of;
use dawnwatch_models::checkpoint::parts::owner;
use dawnwatch_storage::{Entry, Storage, without_waiting};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::checkpoint_names::{CheckpointNames, NameKind, ParsedName, format_rank};
use crate::layout::{
    is_evaluator_folder, is_numbered_folder, is_step_folder, layouts, may_hold_checkpoints, step_folder,
};
use crate::pattern::Pattern;
use crate::record::{Reading, Record};
use crate::trainers::interface::{Facts, Trainer};
use crate::trainers::{UNKNOWN, python_run};

/// How long after the weights a trainer may write the files that describe them.
pub const CONFIG_DELAY: Duration = Duration::from_secs(3);
/// Each try at a stalled download holds up the listing.
const RETRY_STALLED: Duration = Duration::from_secs(30);

/// A file or folder that is named like a checkpoint.
#[derive(Clone)]
pub struct CheckpointFile {
    /// Its time and version also cover the files that belong with it.
    pub entry: Entry,
    /// The names of those files.
    pub parts: Vec<String>,
    pub name: ParsedName,
    /// Whether it was written so lately, when it was seen, that its writer may not have finished.
    pub is_fresh: bool,
    pub state: State,
    pub trainer: &'static dyn Trainer,
    pub facts: Facts,
}

/// What is kept of a file's record.
type Summary = (State, &'static dyn Trainer, Facts);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// As far as can be told without reading the weights.
    Whole,
    /// Or still being written.
    Damaged,
    /// The files that describe it are still to come, or cannot be downloaded now.
    Undescribed,
}

impl CheckpointFile {
    pub fn modified(&self) -> WallTime {
        self.entry.modified.into()
    }

    pub fn age(&self) -> Duration {
        age_of(&self.entry)
    }

    pub fn is_signed(&self) -> bool {
        self.trainer.conventions().signs_its_records
    }

    pub fn is_overwritten(&self) -> bool {
        self.name.kind == NameKind::Overwritten
    }
}

/// What one look through the directory found.
pub struct Scan {
    pub directory_exists: bool,
    /// False if some file could not be downloaded.
    pub is_complete: bool,
    pub files: Vec<CheckpointFile>,
    /// Files of weights that are not named like checkpoints.
    pub unrecognised: Vec<String>,
    /// When the trainer last wrote a checkpoint or a log.
    pub last_change: Option<WallTime>,
    /// The part of its time that every look takes. Reading a new checkpoint's record is not in it.
    pub listing_time: Duration,
}

#[derive(Clone)]
pub struct Discovery {
    names: CheckpointNames,
    /// How many folders deep `--checkpoint_pattern` reaches.
    depth: Option<usize>,
    /// Whether a folder can be a checkpoint.
    takes_folders: bool,
    settle_time: Duration,
    /// By name, with the version that was read.
    summaries: HashMap<String, (u64, Summary)>,
    /// By name, when a download last stalled.
    stalled: HashMap<String, Instant>,
}

/// A version from the size and the time alone. The storage's own also changes when a hard link is made or removed.
pub fn stamp(file: &Entry) -> u64 {
    let nanoseconds = file.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    xxh3_64(bytemuck::bytes_of(&[file.size, nanoseconds]))
}

/// A time in the future counts too, since the writer's clock may be ahead.
fn age_of(file: &Entry) -> Duration {
    WallTime::now().abs_diff(file.modified.into())
}

fn is_unfinished(name: &str) -> bool {
    [".tmp", ".part", ".partial", ".meta"].iter().any(|end| name.ends_with(end))
}

/// Makes a change in the part show as a change in the whole.
fn merge_part(whole: &mut Entry, part: &Entry) {
    whole.version ^= xxh3_64_with_seed(part.name.as_bytes(), part.version);
    whole.modified = whole.modified.max(part.modified);
}

/// With paths from the top of the storage. `None` if the folder does not exist.
pub fn list_unhidden(storage: &dyn Storage, folder: &str) -> Result<Option<Vec<Entry>>> {
    let folder = folder.trim_end_matches('/');
    let Some(entries) = storage.list(folder)? else { return Ok(None) };
    let separator = if folder.is_empty() { "" } else { "/" };
    let with_path =
        |entry: Entry| Entry { name: format!("{folder}{separator}{}", entry.name), version: stamp(&entry), ..entry };
    Ok(Some(entries.into_iter().filter(|entry| !entry.name.starts_with('.')).map(with_path).collect()))
}

/// Whether the checkpoint has a folder to itself that was written to so lately that more may come.
fn is_folder_being_filled(storage: &dyn Storage, file: &Entry) -> Result<bool> {
    let folder = if file.is_folder { &file.name } else { folder_of(&file.name) };
    let kind = step_folder(folder);
    if kind.is_none() && !is_numbered_folder(folder) {
        return Ok(false);
    }
    let entries = list_unhidden(storage, folder)?.unwrap_or_default();
    let awaiting_record = kind.filter(|kind| entries.iter().any(|entry| entry.name.ends_with(kind.marker)));
    let delay = awaiting_record.map_or(CONFIG_DELAY, |kind| kind.record_delay);
    Ok(entries.iter().any(|entry| age_of(entry) < delay))
}

fn read_summary(storage: &dyn Storage, file: &Entry) -> Result<Summary> {
    let (state, trainer, facts) = match Record::read(storage, file)? {
        Reading::Whole(record) => (State::Whole, record.trainer, record.facts(&file.name)),
        Reading::Damaged(unusable_record) => (State::Damaged, UNKNOWN, Facts { unusable_record, ..Facts::default() }),
    };
    let is_undescribed = !trainer.conventions().signs_its_records && is_folder_being_filled(storage, file)?;
    Ok((if is_undescribed { State::Undescribed } else { state }, trainer, facts))
}

impl Discovery {
    pub fn new(pattern: Option<&Pattern>, takes_folders: bool, settle_time: Duration) -> Self {
        let names = match pattern {
            Some(pattern) => CheckpointNames::given(pattern.regex()),
            None => CheckpointNames::usual(takes_folders),
        };
        let depth = pattern.map(Pattern::depth);
        Self { names, depth, takes_folders, settle_time, summaries: HashMap::new(), stalled: HashMap::new() }
    }

    fn may_hold_checkpoints(&self, folder: &str) -> bool {
        match self.depth {
            Some(depth) => folder.matches('/').count() < depth,
            None => may_hold_checkpoints(folder) || (is_step_folder(folder) && !is_step_folder(folder_of(folder))),
        }
    }

    /// Everything that could be a checkpoint or a part of one, by its path. `None` if there is no directory.
    fn candidates(&self, storage: &dyn Storage) -> Result<Option<BTreeMap<String, Entry>>> {
        let Some(mut pending) = list_unhidden(storage, "")? else { return Ok(None) };
        let mut candidates = BTreeMap::new();
        while let Some(mut entry) = pending.pop() {
            if !entry.is_folder {
                candidates.insert(entry.name.clone(), entry);
            } else if self.takes_folders && self.names.recognise(&entry.name).is_some() {
                for part in list_unhidden(storage, &entry.name)?.unwrap_or_default() {
                    merge_part(&mut entry, &part);
                }
                candidates.insert(entry.name.clone(), entry);
            } else if self.may_hold_checkpoints(&entry.name) {
                pending.extend(list_unhidden(storage, &entry.name)?.unwrap_or_default());
            }
        }
        Ok(Some(candidates))
    }

    /// A `--checkpoint_pattern` may pick a shard itself, for `--eval_command`.
    fn is_part(&self, name: &str) -> bool {
        let is_given = |name: &str| self.names.recognise(name).is_some_and(|name| name.kind == NameKind::Given);
        owner(name).is_some_and(|owner| !is_given(name) || is_given(&owner))
    }

    pub fn scan(&mut self, storage: &dyn Storage) -> Result<Scan> {
        let began = Instant::now();
        let candidates = self.candidates(storage)?;
        let listing_time = began.elapsed();
        let directory_exists = candidates.is_some();
        let mut files = candidates.unwrap_or_default();
        let mut last_change = None;
        let parts: Vec<_> = files.extract_if(.., |name, _| self.is_part(name)).collect();
        let mut parts_by_owner: HashMap<String, Vec<String>> = HashMap::new();
        for (name, part) in parts {
            last_change = last_change.max(Some(part.modified));
            if let Some(whole) = owner(&name).and_then(|owner| files.get_mut(&owner)) {
                merge_part(whole, &part);
                parts_by_owner.entry(whole.name.clone()).or_default().push(name);
            }
        }
        self.summaries.retain(|name, (version, _)| files.get(name).is_some_and(|file| file.version == *version));

        self.stalled.retain(|name, time| files.contains_key(name) && time.elapsed() < RETRY_STALLED);
        let mut found = Vec::new();
        let mut unrecognised = Vec::new();
        for entry in files.into_values().filter(|file| !is_unfinished(&file.name)) {
            let path = entry.name.as_str();
            if let Some(name) = self.names.recognise(path) {
                last_change = last_change.max(Some(entry.modified));
                let parts = parts_by_owner.remove(path).unwrap_or_default();
                let (state, trainer, facts) = self.summary_of(storage, &entry);
                let is_fresh = age_of(&entry) < self.settle_time;
                found.push(CheckpointFile { entry, parts, name, is_fresh, state, trainer, facts });
            } else if layouts().any(|layout| layout.progress_files.contains(&path)) {
                last_change = last_change.max(Some(entry.modified));
            } else if format_rank(path).is_some()
                && !layouts().filter_map(|layout| layout.step_folders).any(|kind| kind.marker == path)
                && !is_evaluator_folder(folder_of(path).trim_end_matches('/'))
            {
                unrecognised.push(entry.name);
            }
        }
        if self.depth.is_none() && found.iter().any(|file| python_run::is_it(file.trainer)) {
            found.retain(|file| python_run::is_it(file.trainer) || python_run::is_checkpoint_name(&file.entry.name));
            unrecognised.clear();
        }
        // What lies beside a checkpoint in a numbered folder, such as `optimizer.pt`, is not worth a mention.
        let folders = found.iter().map(|file| folder_of(&file.entry.name));
        let numbered: HashSet<_> = folders.filter(|folder| folder.contains(|c: char| c.is_ascii_digit())).collect();
        unrecognised.retain(|name| !numbered.contains(folder_of(name)));
        Ok(Scan {
            directory_exists,
            is_complete: self.stalled.is_empty(),
            files: found,
            unrecognised,
            last_change: last_change.map(WallTime::from),
            listing_time,
        })
    }

    /// A file that cannot be read counts as damaged for now. It must not hide the others, and opening it tells why.
    fn summary_of(&mut self, storage: &dyn Storage, file: &Entry) -> Summary {
        if let Some((_, summary)) = self.summaries.get(&file.name) {
            return summary.clone();
        }
        let unread = |state| (state, UNKNOWN, Facts::default());
        if self.stalled.contains_key(&file.name) {
            return unread(State::Undescribed);
        }
        let summary @ (state, trainer, _) = &match without_waiting(|| read_summary(storage, file)) {
            (Ok(summary), None) => summary,
            (Err(error), None) => {
                let facts = Facts { unusable_record: Some(format!("{error:#}")), ..Facts::default() };
                return (State::Damaged, UNKNOWN, facts);
            }
            (_, Some(_outage)) => {
                self.stalled.insert(file.name.clone(), Instant::now());
                return unread(State::Undescribed);
            }
        };
        // A folder's record can be written or mended while its weights stay as they are.
        let is_final = trainer.conventions().signs_its_records || !is_step_folder(folder_of(&file.name));
        if is_final && *state != State::Undescribed {
            self.summaries.insert(file.name.clone(), (file.version, summary.clone()));
        }
        summary.clone()
    }
}

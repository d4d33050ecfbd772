//! Finding the files that may be checkpoints, and what each says of itself.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use dawnwatch_core::run::names::START;
use dawnwatch_core::units::WallTime;
use dawnwatch_models::checkpoint::folder_of;
use dawnwatch_models::checkpoint::parts::owner;
use dawnwatch_runs::checkpoint_names::{
    CHECKPOINTS_FOLDER, CheckpointNames, NameKind, Named, format_rank, is_folder_of_one_step,
};
use dawnwatch_runs::search::is_evaluator_folder;
use dawnwatch_runs::trainers::{Facts, Record, TRAINING_ARGS, Trainer};
use dawnwatch_storage::{Entry, Storage, without_waiting};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::pattern::Pattern;
use crate::settings::ScoringSettings;

/// How long after the weights a trainer may write the files that describe them.
pub const CONFIG_DELAY: Duration = Duration::from_secs(3);
/// The same, where the folder shows that Hugging Face's `Trainer` is still to write its state.
const STATE_DELAY: Duration = Duration::from_secs(60);
/// Each try at a stalled download holds up the listing.
const RETRY_STALLED: Duration = Duration::from_secs(30);
/// Files that a trainer changes between checkpoints.
const PROGRESS_FILES: [&str; 5] = [START, "args.yaml", "summary.csv", "metrics.csv", "tmp.pth.tar"];

/// A file or folder that is named like a checkpoint.
#[derive(Clone)]
pub struct Sighting {
    /// Its time and version also cover the files that belong with it.
    pub file: Entry,
    /// The names of those files.
    pub parts: Vec<String>,
    pub named: Named,
    pub content: Content,
}

#[derive(Clone)]
pub struct Content {
    pub state: State,
    pub trainer: &'static dyn Trainer,
    pub is_of_known_trainer: bool,
    pub facts: Facts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// As far as can be told without reading the weights.
    Whole,
    /// Or still being written.
    Damaged,
    /// The files that describe it are still to come, or cannot be downloaded now.
    Undescribed,
}

impl Sighting {
    pub fn modified(&self) -> WallTime {
        self.file.modified.into()
    }

    /// A time in the future counts too, since the writer's clock may be ahead.
    pub fn age(&self) -> Duration {
        WallTime::now().abs_diff(self.modified())
    }

    pub fn is_overwritten(&self) -> bool {
        self.named.kind == NameKind::Overwritten
    }
}

/// What one look through the directory found.
pub struct Scan {
    pub directory_exists: bool,
    /// False if some file could not be downloaded.
    pub is_complete: bool,
    pub sightings: Vec<Sighting>,
    /// Files of weights that are not named like checkpoints.
    pub unrecognised: Vec<String>,
    /// When the trainer last wrote a checkpoint or a log.
    pub last_change: Option<WallTime>,
}

#[derive(Clone)]
pub struct Discovery {
    names: CheckpointNames,
    /// How many folders deep `--checkpoint_pattern` reaches.
    depth: Option<usize>,
    /// Whether a folder can be a checkpoint.
    takes_folders: bool,
    /// By name, with the version that was read.
    contents: HashMap<String, (u64, Content)>,
    /// By name, when a download last stalled.
    stalled: HashMap<String, Instant>,
}

/// A version from the size and the time alone. The storage's own also changes when a hard link is made or removed.
pub fn stamp(file: &Entry) -> u64 {
    let nanoseconds = file.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    xxh3_64(bytemuck::bytes_of(&[file.size, nanoseconds]))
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
    if !is_folder_of_one_step(folder) {
        return Ok(false);
    }
    let entries = list_unhidden(storage, folder)?.unwrap_or_default();
    let delay =
        if entries.iter().any(|entry| entry.name.ends_with(TRAINING_ARGS)) { STATE_DELAY } else { CONFIG_DELAY };
    Ok(entries.iter().any(|entry| WallTime::now().abs_diff(entry.modified.into()) < delay))
}

fn read_content(storage: &dyn Storage, file: &Entry) -> Result<Content> {
    let record = Record::read(storage, file)?;
    let is_of_known_trainer = record.as_ref().is_some_and(Record::is_of_known_trainer);
    let state = match record {
        _ if !is_of_known_trainer && is_folder_being_filled(storage, file)? => State::Undescribed,
        Some(_) => State::Whole,
        None => State::Damaged,
    };
    let record = record.unwrap_or_else(Record::empty);
    Ok(Content { state, trainer: record.trainer, is_of_known_trainer, facts: record.facts(&file.name) })
}

impl Discovery {
    pub fn new(pattern: Option<&Pattern>, scoring: &ScoringSettings) -> Self {
        let takes_folders = scoring.command.is_some();
        let names = match pattern {
            Some(pattern) => CheckpointNames::given(pattern.regex()),
            None => CheckpointNames::usual(takes_folders),
        };
        Self {
            names,
            depth: pattern.map(Pattern::depth),
            takes_folders,
            contents: HashMap::new(),
            stalled: HashMap::new(),
        }
    }

    fn may_hold_checkpoints(&self, folder: &str) -> bool {
        match self.depth {
            Some(depth) => folder.matches('/').count() < depth,
            None => {
                folder == CHECKPOINTS_FOLDER
                    || (is_folder_of_one_step(folder) && !is_folder_of_one_step(folder_of(folder)))
            }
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
        let is_given = |name: &str| self.names.recognise(name).is_some_and(|named| named.kind == NameKind::Given);
        owner(name).is_some_and(|owner| !is_given(name) || is_given(&owner))
    }

    pub fn scan(&mut self, storage: &dyn Storage) -> Result<Scan> {
        let candidates = self.candidates(storage)?;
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
        self.contents.retain(|name, (version, _)| files.get(name).is_some_and(|file| file.version == *version));

        self.stalled.retain(|name, time| files.contains_key(name) && time.elapsed() < RETRY_STALLED);
        let mut sightings = Vec::new();
        let mut unrecognised = Vec::new();
        for file in files.into_values().filter(|file| !is_unfinished(&file.name)) {
            if let Some(named) = self.names.recognise(&file.name) {
                last_change = last_change.max(Some(file.modified));
                let parts = parts_by_owner.remove(&file.name).unwrap_or_default();
                sightings.push(Sighting { content: self.content_of(storage, &file), file, parts, named });
            } else if PROGRESS_FILES.contains(&file.name.as_str()) {
                last_change = last_change.max(Some(file.modified));
            } else if format_rank(&file.name).is_some()
                && file.name != TRAINING_ARGS
                && !is_evaluator_folder(folder_of(&file.name).trim_end_matches('/'))
            {
                unrecognised.push(file.name);
            }
        }
        // What lies beside a checkpoint in a numbered folder, such as `optimizer.pt`, is not worth a mention.
        let folders = sightings.iter().map(|sighting| folder_of(&sighting.file.name));
        let numbered: HashSet<_> = folders.filter(|folder| folder.contains(|c: char| c.is_ascii_digit())).collect();
        unrecognised.retain(|name| !numbered.contains(folder_of(name)));
        Ok(Scan {
            directory_exists,
            is_complete: self.stalled.is_empty(),
            sightings,
            unrecognised,
            last_change: last_change.map(WallTime::from),
        })
    }

    /// A file that cannot be read counts as damaged for now. It must not hide the others, and opening it tells why.
    fn content_of(&mut self, storage: &dyn Storage, file: &Entry) -> Content {
        if let Some((_, content)) = self.contents.get(&file.name) {
            return content.clone();
        }
        let unread = |state| Content {
            state,
            trainer: Record::empty().trainer,
            is_of_known_trainer: false,
            facts: Facts::default(),
        };
        if self.stalled.contains_key(&file.name) {
            return unread(State::Undescribed);
        }
        let content = match without_waiting(|| read_content(storage, file)) {
            (Ok(content), None) => content,
            (Err(_), None) => return unread(State::Damaged),
            (_, Some(_outage)) => {
                self.stalled.insert(file.name.clone(), Instant::now());
                return unread(State::Undescribed);
            }
        };
        // A folder's state can be written or mended while its weights stay as they are.
        let is_final = content.is_of_known_trainer || !is_folder_of_one_step(folder_of(&file.name));
        if is_final && content.state != State::Undescribed {
            self.contents.insert(file.name.clone(), (file.version, content.clone()));
        }
        content
    }
}

//! Finding the runs in the folders below a directory.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use dawnwatch_core::run::names::PRIVATE;
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::{Entry, Storage, local_path};

use crate::checkpoint_names::CheckpointNames;
use crate::layout::{
    is_checkpoints_folder, is_evaluator_folder, is_first_file, is_step_folder, layouts, may_hold_checkpoints,
};

const MAX_DEPTH: usize = 4;
/// The search may be started in a folder that also holds the data, so it is kept short. Newer folders come first. This
/// counts the entries of the folders that are no runs.
const MAX_ENTRIES: usize = 20_000;
const MAX_FOLDERS: usize = 2000;
/// Each run that is found allows for so many more entries, and for the folders above it.
const ENTRIES_PER_RUN: usize = 20;
/// A run that has saved nothing for this long has been given up.
const FIRST_CHECKPOINT_PATIENCE: Duration = Duration::from_secs(3600);
/// A folder that has changed so lately may change again without getting another time.
const TIME_RESOLUTION: Duration = Duration::from_secs(2);
const NEVER_RUNS: [&str; 8] =
    ["eval", "export", "__pycache__", "node_modules", "site-packages", "venv", "wandb", PRIVATE];

#[derive(Clone)]
pub struct FoundRun {
    /// Relative to the directory that was searched.
    pub folder: String,
    pub checkpoints: usize,
    /// Whether it is being trained, or has been. Otherwise only an evaluator's results are left.
    pub has_trainers_files: bool,
    /// When its trainer last began or saved.
    pub last_change: WallTime,
    /// The earliest sign of it that is left.
    pub first_change: WallTime,
}

#[derive(Default)]
pub struct Found {
    /// The newest first.
    pub runs: Vec<FoundRun>,
    /// The other folders that were looked into.
    pub others: Vec<String>,
    /// Whether the search reached its limit.
    pub is_cut_short: bool,
}

impl Found {
    pub fn warn_if_cut_short(&self, storage: &dyn Storage) {
        if self.is_cut_short {
            log::warn!(
                "the search for runs below {} stopped at its limit of {MAX_FOLDERS} other folders or {MAX_ENTRIES} \
                 entries in them, so some may be missed. Name the folders that hold the runs",
                storage.locate("")
            );
        }
    }
}

/// Whether a trainer has begun to write in the directory itself.
pub fn has_first_file(storage: &dyn Storage) -> Result<bool> {
    let entries = storage.list("")?.unwrap_or_default();
    Ok(entries.iter().any(|entry| is_first_file(&entry.name)))
}

/// When the checkpoints among `entries` were saved. They are in `inner`, which is empty or ends in `/`, in `run`.
fn save_times(storage: &dyn Storage, run: &str, inner: &str, entries: &[Entry]) -> Result<Vec<SystemTime>> {
    static NAMES: LazyLock<CheckpointNames> = LazyLock::new(|| CheckpointNames::usual(false));
    let mut times = Vec::new();
    for entry in entries {
        let path = format!("{inner}{}", entry.name);
        let is_checkpoint = if entry.is_folder { is_step_folder(&path) } else { NAMES.recognise(&path).is_some() };
        if is_checkpoint {
            times.push(entry.modified);
        } else if entry.is_folder && may_hold_checkpoints(&path) {
            let entries = match storage.list(format!("{run}/{path}").trim_start_matches('/')) {
                Err(_) if !is_checkpoints_folder(&path) => continue,
                entries => entries?.unwrap_or_default(),
            };
            times.extend(save_times(storage, run, &format!("{path}/"), &entries)?);
        }
    }
    Ok(times)
}

/// `entries` are the folder's own.
fn run_in(storage: &dyn Storage, folder: &str, entries: &[Entry]) -> Result<Option<FoundRun>> {
    let saved = save_times(storage, folder, "", entries)?;
    let times_of = |is_it: fn(&str) -> bool| entries.iter().filter(move |it| is_it(&it.name)).map(|it| it.modified);
    let is_recent = |time: &_| WallTime::from(*time).elapsed() < FIRST_CHECKPOINT_PATIENCE;
    let by_trainer = saved.iter().copied().chain(times_of(is_first_file).filter(is_recent)).max();
    // A `results.tsv` alone may be the user's summary of the runs below.
    let has_scores = entries.iter().any(|entry| entry.is_folder && entry.name.starts_with("eval"));
    let by_evaluator = times_of(is_results).max();
    Ok(by_trainer.or(by_evaluator.filter(|_| has_scores)).map(|last_change| FoundRun {
        folder: folder.to_owned(),
        checkpoints: saved.len(),
        has_trainers_files: by_trainer.is_some(),
        last_change: last_change.into(),
        first_change: saved.iter().copied().chain(times_of(is_first_file)).fold(last_change, Ord::min).into(),
    }))
}

/// The run in the directory itself, as far as names show one.
pub fn run_at(storage: &dyn Storage) -> Result<Option<FoundRun>> {
    run_in(storage, "", &storage.list("")?.unwrap_or_default())
}

pub fn runs_below(storage: &dyn Storage) -> Result<Found> {
    Search::default().look(storage)
}

/// A search that is made again and again. It does not list a run whose folder has kept its time, so it may miss a
/// change deeper in that run. A new `Search` sees everything.
#[derive(Default)]
pub struct Search {
    /// By folder: its time, and the run that it is. A folder that is none is here only if it has no folders in it.
    known: HashMap<String, (SystemTime, Option<FoundRun>)>,
}

impl Search {
    pub fn look(&mut self, storage: &dyn Storage) -> Result<Found> {
        let has_folder_times = local_path(storage, "").is_some();
        let (mut found, mut walk) = (Found::default(), Walk::new(MAX_DEPTH));
        while let Some((folder, modified)) = walk.next() {
            let name = folder.rsplit('/').next().unwrap_or_default();
            if is_step_folder(name) {
                continue;
            }
            let run = match self.known.get(&folder).filter(|(time, _)| Some(*time) == modified) {
                Some((_, run)) => run.clone(),
                None => {
                    let entries = walk.list(storage, &folder)?;
                    // A `checkpoints` folder belongs to the run above it.
                    let may_be_run = !folder.is_empty() && !is_checkpoints_folder(name);
                    let run = if may_be_run { run_in(storage, &folder, &entries).unwrap_or_default() } else { None };
                    let is_leaf =
                        run.is_some() || (entries.len() < ENTRIES_PER_RUN && !entries.iter().any(may_hold_runs));
                    let is_settled = |time: &_| WallTime::from(*time).elapsed() > TIME_RESOLUTION;
                    if let Some(time) = modified.filter(|time| has_folder_times && is_leaf && is_settled(time)) {
                        self.known.insert(folder.clone(), (time, run.clone()));
                    }
                    if run.is_none() {
                        walk.enter(&folder, entries);
                    }
                    run
                }
            };
            match run {
                Some(run) => {
                    walk.allow_for_run();
                    found.runs.push(run);
                }
                None => found.others.push(folder),
            }
        }
        found.is_cut_short = !walk.pending.is_empty();
        found.runs.sort_by_key(|run| Reverse(run.last_change));
        Ok(found)
    }
}

/// The directory, and then the folders below it that may hold runs.
pub(crate) struct Walk {
    max_depth: usize,
    /// With their times.
    pending: VecDeque<(String, Option<SystemTime>)>,
    folders_left: usize,
    entries_left: usize,
}

impl Walk {
    pub fn new(max_depth: usize) -> Self {
        let pending = VecDeque::from([(String::new(), None)]);
        Self { max_depth, pending, folders_left: MAX_FOLDERS, entries_left: MAX_ENTRIES }
    }

    pub fn next(&mut self) -> Option<(String, Option<SystemTime>)> {
        self.folders_left = self.folders_left.checked_sub(1).filter(|_| self.entries_left > 0)?;
        self.pending.pop_front()
    }

    pub fn list(&self, storage: &dyn Storage, folder: &str) -> Result<Vec<Entry>> {
        match storage.list(folder) {
            // Another user's folder is no reason to stop.
            Err(_) if !folder.is_empty() => Ok(Vec::new()),
            entries => Ok(entries?.unwrap_or_default()),
        }
    }

    pub fn enter(&mut self, folder: &str, mut entries: Vec<Entry>) {
        // The directory itself may have any number of runs in it.
        if !folder.is_empty() {
            self.entries_left = self.entries_left.saturating_sub(entries.len());
        }
        if folder.split_terminator('/').count() >= self.max_depth {
            return;
        }
        // Only beside results is a name such as `eval_lr0.1` an evaluator's.
        let has_results = entries.iter().any(|entry| is_results(&entry.name));
        entries.retain(|entry| may_hold_runs(entry) && !(has_results && is_evaluator_folder(&entry.name)));
        entries.sort_by_key(|entry| Reverse(entry.modified));
        let separator = if folder.is_empty() { "" } else { "/" };
        let paths = entries.iter().map(|entry| (format!("{folder}{separator}{}", entry.name), Some(entry.modified)));
        let (likely, others): (Vec<_>, Vec<_>) = paths.partition(|(path, _)| is_where_trainers_write(path));
        for path in likely.into_iter().rev() {
            self.pending.push_front(path);
        }
        self.pending.extend(others);
    }

    fn allow_for_run(&mut self) {
        self.folders_left += MAX_DEPTH;
        self.entries_left += ENTRIES_PER_RUN;
    }
}

fn is_results(name: &str) -> bool {
    name.starts_with("results") && name.ends_with(".tsv")
}

fn may_hold_runs(entry: &Entry) -> bool {
    let name = entry.name.as_str();
    entry.is_folder && !name.starts_with('.') && !NEVER_RUNS.contains(&name)
}

fn is_where_trainers_write(path: &str) -> bool {
    let is_a_default = |name| layouts().any(|layout| layout.output_folder == Some(name));
    path.split('/').any(|name| ["outputs", "runs", "logs"].contains(&name) || is_a_default(name))
}

//! Finding the runs in the folders below a directory.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::{Entry, Storage};

use crate::checkpoint_names::CheckpointNames;
use crate::layout::{is_checkpoints_folder, is_evaluator_folder, is_first_file, is_step_folder, layouts};

const MAX_DEPTH: usize = 4;
/// The search may be started in a folder that also holds the data, so it is kept short. Newer folders come first.
const MAX_FOLDERS: usize = 400;
const MAX_ENTRIES: usize = 20_000;
/// A run that has saved nothing for this long is no reason to pass over one that has.
const FIRST_CHECKPOINT_PATIENCE: Duration = Duration::from_secs(3600);
const NEVER_RUNS: [&str; 5] = ["__pycache__", "node_modules", "site-packages", "venv", "wandb"];

pub struct FoundRun {
    /// Relative to the directory that was searched.
    pub folder: String,
    pub has_checkpoints: bool,
    last_change: WallTime,
}

/// Whether a trainer has begun to write in the directory itself.
pub fn has_first_file(storage: &dyn Storage) -> Result<bool> {
    let entries = storage.list("")?.unwrap_or_default();
    Ok(entries.iter().any(|entry| is_first_file(&entry.name)))
}

fn is_checkpoint(entry: &Entry) -> bool {
    static NAMES: LazyLock<CheckpointNames> = LazyLock::new(|| CheckpointNames::usual(false));
    if entry.is_folder { is_step_folder(&entry.name) } else { NAMES.recognise(&entry.name).is_some() }
}

/// `entries` are the folder's own.
fn run_in(storage: &dyn Storage, folder: &str, entries: &[Entry]) -> Result<Option<FoundRun>> {
    let mut inner = Vec::new();
    for entry in entries.iter().filter(|entry| entry.is_folder && is_checkpoints_folder(&entry.name)) {
        inner.extend(storage.list(&format!("{folder}/{}", entry.name))?.unwrap_or_default());
    }
    let last_saved =
        entries.iter().chain(&inner).filter(|entry| is_checkpoint(entry)).map(|entry| entry.modified).max();
    let first_files = entries.iter().filter(|entry| is_first_file(&entry.name));
    let began = first_files.map(|entry| entry.modified).max();
    let is_recent = |time: &_| WallTime::from(*time).elapsed() < FIRST_CHECKPOINT_PATIENCE;
    let last_change = last_saved.max(began.filter(is_recent));
    let run = |time| FoundRun { folder: folder.to_owned(), has_checkpoints: last_saved.is_some(), last_change: time };
    Ok(last_change.map(WallTime::from).map(run))
}

/// The newest run first.
pub fn runs_below(storage: &dyn Storage) -> Result<Vec<FoundRun>> {
    let mut runs = Vec::new();
    let mut pending = VecDeque::from([String::new()]);
    let mut entries_seen = 0;
    for _ in 0..MAX_FOLDERS {
        let Some(folder) = pending.pop_front().filter(|_| entries_seen < MAX_ENTRIES) else { break };
        let mut entries = match storage.list(&folder) {
            Ok(entries) => entries.unwrap_or_default(),
            // Another user's folder is no reason to stop.
            Err(_) if !folder.is_empty() => continue,
            Err(error) => return Err(error),
        };
        entries_seen += entries.len();
        // A `checkpoints` folder belongs to the run above it.
        let may_be_run = !folder.is_empty() && !folder.rsplit('/').next().is_some_and(is_checkpoints_folder);
        if may_be_run && let Some(run) = run_in(storage, &folder, &entries)? {
            runs.push(run);
        } else if folder.split_terminator('/').count() < MAX_DEPTH {
            entries.retain(may_hold_runs);
            entries.sort_by_key(|entry| Reverse(entry.modified));
            let separator = if folder.is_empty() { "" } else { "/" };
            let paths = entries.iter().map(|entry| format!("{folder}{separator}{}", entry.name));
            let (likely, others): (Vec<_>, Vec<_>) = paths.partition(|path| is_where_trainers_write(path));
            for path in likely.into_iter().rev() {
                pending.push_front(path);
            }
            pending.extend(others);
        }
    }
    runs.sort_by_key(|run| Reverse(run.last_change));
    Ok(runs)
}

fn may_hold_runs(entry: &Entry) -> bool {
    let name = entry.name.as_str();
    let is_other_kind = is_evaluator_folder(name) || is_step_folder(name) || NEVER_RUNS.contains(&name);
    entry.is_folder && !name.starts_with('.') && !is_other_kind
}

fn is_where_trainers_write(path: &str) -> bool {
    let is_a_default = |name| layouts().any(|layout| layout.output_folder == Some(name));
    path.split('/').any(|name| ["outputs", "runs", "logs"].contains(&name) || is_a_default(name))
}

//! Finding the runs in the folders below a directory.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::{Entry, Storage};

use crate::checkpoint_names::CheckpointNames;
use crate::layout::{
    is_checkpoints_folder, is_evaluator_folder, is_first_file, is_step_folder, layouts, may_hold_checkpoints,
};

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

/// When the last of the checkpoints among `entries` was saved. They are in `inner`, which is empty or ends in `/`, in `run`.
fn last_saved(storage: &dyn Storage, run: &str, inner: &str, entries: &[Entry]) -> Result<Option<SystemTime>> {
    static NAMES: LazyLock<CheckpointNames> = LazyLock::new(|| CheckpointNames::usual(false));
    let mut last = None;
    for entry in entries {
        let path = format!("{inner}{}", entry.name);
        let is_checkpoint = if entry.is_folder { is_step_folder(&path) } else { NAMES.recognise(&path).is_some() };
        if is_checkpoint {
            last = last.max(Some(entry.modified));
        } else if entry.is_folder && may_hold_checkpoints(&path) {
            let entries = match storage.list(&format!("{run}/{path}")) {
                Err(_) if !is_checkpoints_folder(&path) => continue,
                entries => entries?.unwrap_or_default(),
            };
            last = last.max(last_saved(storage, run, &format!("{path}/"), &entries)?);
        }
    }
    Ok(last)
}

/// `entries` are the folder's own.
fn run_in(storage: &dyn Storage, folder: &str, entries: &[Entry]) -> Result<Option<FoundRun>> {
    let last_saved = last_saved(storage, folder, "", entries)?;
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
    walk(storage, MAX_DEPTH, |folder, entries| {
        let name = folder.rsplit('/').next().unwrap_or_default();
        if is_step_folder(name) {
            return Ok(Next::Skip);
        }
        // A `checkpoints` folder belongs to the run above it.
        let may_be_run = !folder.is_empty() && !is_checkpoints_folder(name);
        let run = if may_be_run { run_in(storage, folder, entries)? } else { None };
        let next = if run.is_some() { Next::Skip } else { Next::Enter };
        runs.extend(run);
        Ok(next)
    })?;
    runs.sort_by_key(|run| Reverse(run.last_change));
    Ok(runs)
}

/// What to do after a folder.
#[derive(PartialEq, Eq)]
pub(crate) enum Next {
    Enter,
    Skip,
    Stop,
}

/// Shows `visit` the path and the entries of the directory, and then of the folders below it that may hold runs.
pub(crate) fn walk(
    storage: &dyn Storage,
    max_depth: usize,
    mut visit: impl FnMut(&str, &[Entry]) -> Result<Next>,
) -> Result<()> {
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
        let next = visit(&folder, &entries)?;
        if next == Next::Stop {
            break;
        }
        if next == Next::Enter && folder.split_terminator('/').count() < max_depth {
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
    Ok(())
}

fn may_hold_runs(entry: &Entry) -> bool {
    let name = entry.name.as_str();
    let is_other_kind = is_evaluator_folder(name) || NEVER_RUNS.contains(&name);
    entry.is_folder && !name.starts_with('.') && !is_other_kind
}

fn is_where_trainers_write(path: &str) -> bool {
    let is_a_default = |name| layouts().any(|layout| layout.output_folder == Some(name));
    path.split('/').any(|name| ["outputs", "runs", "logs"].contains(&name) || is_a_default(name))
}

//! Which of the runs that a folder has held is the present one.
//!
//! `START` says so. Without it, a run ends where the trainer goes back to before its first checkpoint.

use anyhow::{Context, Result};
use dawnwatch_core::run::names::{DONE, EvalNames, PRIVATE};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::{JsonError, parse_versioned, private, versioned};
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::{Entry, Storage, StorageHandle};
use serde::{Deserialize, Serialize};

use super::markers::{DoneFile, StartFile};

const MAX_BYTES: u64 = 1 << 16;
const BEGUN_AGAIN: &str = ", begun again at ";

/// A stored format. It tells the other evaluations, and this one until it has a score of the new run.
#[derive(Serialize, Deserialize)]
struct Restart {
    run_id: String,
}

fn restart_file() -> String {
    format!("{PRIVATE}/restart.json")
}

#[derive(Clone)]
pub struct RunIdentity {
    outputs: StorageHandle,
    start_file: Option<StartFile>,
    /// The id of the folder's first run, or of the one that `START` names.
    first_id: String,
    /// When the first checkpoint was saved, if an earlier run came before it and no `START` tells them apart.
    pub begun_again_at: Option<WallTime>,
}

impl RunIdentity {
    /// `folder` is the run's, where the runs below one directory take turns in the same `--output_dir`.
    pub fn read(run: &dyn Storage, outputs: &StorageHandle, names: &EvalNames, folder: Option<&str>) -> Result<Self> {
        let start_file = StartFile::read(run)?;
        let first_id = match (start_file, folder) {
            (Some(start), _) => format!("START {}", start.content),
            (None, Some(folder)) => format!("without START, in {folder}"),
            (None, None) => "without START".to_owned(),
        };
        let mut identity = Self { outputs: outputs.clone(), start_file, first_id, begun_again_at: None };
        if start_file.is_none() {
            // A run may have been copied without its private folder.
            let first = Score::steps(&**outputs, names)?.first().map(|&step| Score::read(&**outputs, names, step));
            let by_scores = first.transpose()?.flatten().and_then(|score| identity.time_in(&score.conditions.run_id));
            identity.begun_again_at = identity.stored_restart()?.max(by_scores);
        }
        Ok(identity)
    }

    /// Scores store this, so its form must not change.
    pub fn run_id(&self) -> String {
        let restart = self.begun_again_at.map(|time| format!("{BEGUN_AGAIN}{}", time.unix_seconds()));
        format!("{}{}", self.first_id, restart.unwrap_or_default())
    }

    fn time_in(&self, run_id: &str) -> Option<WallTime> {
        let seconds = run_id.strip_prefix(&self.first_id)?.strip_prefix(BEGUN_AGAIN)?;
        seconds.parse().ok().map(WallTime::from_unix_seconds)
    }

    fn stored_restart(&self) -> Result<Option<WallTime>> {
        let name = restart_file();
        match self.outputs.read(&name, MAX_BYTES)?.map(|bytes| parse_versioned::<Restart>(&bytes)) {
            Some(Ok(restart)) => Ok(self.time_in(&restart.run_id)),
            Some(Err(error @ JsonError::Newer(_))) => {
                Err(error).with_context(|| format!("cannot use {}", self.outputs.locate(&name)))
            }
            Some(Err(_)) | None => Ok(None),
        }
    }

    /// Whether another evaluator has found a later run.
    pub fn is_superseded(&self) -> Result<bool> {
        Ok(self.start_file.is_none() && self.stored_restart()? > self.begun_again_at)
    }

    /// Records that a new run's first checkpoint was saved at this time. False if that is no news, or `START` decides.
    pub fn begin_again(&self, time: WallTime) -> Result<bool> {
        if self.start_file.is_some() || Some(time) <= self.begun_again_at {
            return Ok(false);
        }
        let restart = Restart { run_id: Self { begun_again_at: Some(time), ..self.clone() }.run_id() };
        private::make_folder(&*self.outputs)?;
        self.outputs.publish(&restart_file(), &serde_json::to_vec(&versioned(&restart))?)?;
        Ok(true)
    }

    pub fn is_before_restart(&self, file: &Entry) -> bool {
        Some(file.modified.into()) < self.begun_again_at
    }

    /// Whether a checkpoint that is held cannot be this run's.
    pub fn is_before_run(&self, file: &Entry) -> bool {
        self.is_before_restart(file) || self.start_file.is_some_and(|start| start.is_later_than(file))
    }

    pub fn done_file(&self, run: &dyn Storage) -> Result<DoneFile> {
        let done = DoneFile::read(run)?;
        let may_be_older = done == DoneFile::Present && self.begun_again_at.is_some();
        let is_older = may_be_older && run.stat(DONE)?.is_some_and(|file| self.is_before_restart(&file));
        Ok(if is_older { DoneFile::OlderThanStart } else { done })
    }
}

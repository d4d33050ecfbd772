//! What the evaluator needs to know of a model directory, whoever writes it.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::Entry;

use super::examiner::Examiner;
use super::reading::Read;
use super::{Job, foreign, own_run};
use crate::compute::Compute;
use crate::run::run_file::RunFile;
use crate::run::score::Conditions;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainerState {
    Running,
    Finished,
    /// Ended before the last step; it may resume.
    Gone,
}

/// The directory at one moment. The listing is taken last, so it shows all that the rest implies.
pub struct Look {
    pub trainer: TrainerState,
    /// Steps newly known to have been saved.
    pub saved: Vec<u64>,
    pub checkpoints: BTreeMap<u64, Entry>,
}

pub struct Loaded {
    pub read: Read,
    pub epoch: f64,
    pub image_size: usize,
    /// What `wall_hours` count from.
    pub started_at: f64,
    pub wall_hours: Option<f64>,
    pub train_hours: Option<f64>,
}

pub enum LoadError {
    /// Deleted since the listing.
    Gone,
    /// Damaged, or not whole yet.
    Damaged(String),
    /// Whole, but not something that can be scored.
    Unsuitable(String),
    /// The files that describe it are yet to come.
    Early,
    /// `--eval_command` gave no score.
    Failed(String),
    /// The fault may lie outside the file, and pass.
    Unreadable(anyhow::Error),
    /// Only the user can put it right.
    Fatal(anyhow::Error),
}

pub trait Source {
    /// `None` if the directory no longer holds this run.
    fn look(&mut self) -> Result<Option<Look>>;

    fn epoch(&self, step: u64) -> f64;

    /// The size to score a step at.
    fn image_size(&self, step: u64) -> usize;

    fn load(&mut self, step: u64, file: &Entry) -> Result<Loaded, LoadError>;
}

/// A run, and what to score it on.
pub struct Subject {
    pub source: Box<dyn Source>,
    pub examiner: Examiner,
    pub conditions: Conditions,
    /// If the run is ours, and so has a journal.
    pub steps_per_epoch: Option<u64>,
}

pub enum Arrival {
    Ready(Box<Subject>),
    /// What is not there yet.
    Missing(String),
}

pub fn recognise(job: Job, compute: &Compute, has_waited: bool) -> Result<Arrival> {
    let storage = job.model_dir;
    match RunFile::read_if_ours(&**storage)?.filter(|_| job.settings.told.pattern.is_none()) {
        Some(run) => Ok(Arrival::Ready(Box::new(own_run::open(storage.clone(), run, job.settings, compute)?))),
        None if storage.stat("")?.is_none() => Ok(Arrival::Missing(format!("{} does not exist", storage.locate("")))),
        None => foreign::open(job, compute, has_waited),
    }
}

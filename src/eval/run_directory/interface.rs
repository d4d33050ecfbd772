//! What the evaluator needs to know of a model directory, whichever trainer writes it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_storage::{Entry, StorageHandle};

use crate::compute::Compute;
use crate::eval::error::CheckpointError;
use crate::eval::open::Checkpoint;
use crate::eval::scoring::Scorer;
use crate::eval::settings::{OutputSettings, RunSettings, ScoringSettings};
use crate::run::conditions::Conditions;
use crate::units::{Step, WallTime};

/// One kind of trainer's model directory.
pub trait RunDirectory {
    /// `None` if the directory no longer holds this run.
    fn list(&mut self) -> Result<Option<Listing>>;

    /// A step's epoch, as far as it is known without opening the checkpoint.
    fn epoch(&self, step: Step) -> f64;

    /// The size to score a step at, as far as it is known without opening the checkpoint.
    fn image_size(&self, step: Step) -> usize;

    /// Opens a listed checkpoint through [`crate::eval::open::open`], and says how far the run had come.
    fn open(&mut self, step: Step, file: &Entry) -> Result<(Checkpoint, RunProgress), CheckpointError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainerState {
    Running,
    Finished,
    /// It ended before the last step, and may resume.
    Dead,
}

/// The directory at one moment. The checkpoints are listed last, so a step that is reported as saved is among them
/// unless it has been deleted.
pub struct Listing {
    pub trainer: TrainerState,
    /// Steps that the trainer has reported as saved since the last listing.
    pub newly_saved: Vec<Step>,
    pub checkpoints: BTreeMap<Step, Entry>,
}

/// How far the run had come when a checkpoint was saved.
pub struct RunProgress {
    pub epoch: f64,
    pub image_size: usize,
    /// What `wall_hours` count from.
    pub run_start: WallTime,
    pub wall_hours: Option<f64>,
    pub train_hours: Option<f64>,
}

/// What is needed to recognise a run and to prepare its scoring.
pub struct RunContext<'a> {
    pub model_dir: &'a StorageHandle,
    pub output_dir: &'a StorageHandle,
    pub settings: &'a RunSettings,
    pub scoring: &'a ScoringSettings,
    pub outputs: &'a OutputSettings,
    /// `--settle_secs`.
    pub settle_time: Duration,
    pub compute: &'a Compute,
    /// Whether the evaluator has already looked once, and found no run.
    pub has_waited: bool,
}

pub enum Detected {
    Run(Box<OpenedRun>),
    /// Says what is not there yet.
    Nothing(String),
}

/// A run, and what to score it with.
pub struct OpenedRun {
    pub directory: Box<dyn RunDirectory>,
    pub scorer: Scorer,
    pub conditions: Conditions,
    /// `None` unless the run is ours, and so has a journal of its training.
    pub journal_steps_per_epoch: Option<u64>,
}

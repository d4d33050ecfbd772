//! What the evaluator needs to know of a model directory, whichever trainer writes it.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::config::ImageSize;
use dawnwatch_core::run::lineage::LaterFile;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_models::checkpoint::native::Metadata;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_storage::{Entry, Storage};

use crate::error::CheckpointError;
use crate::trainers::interface::{ReportedAccuracy, TrainerMetrics};

/// One kind of trainer's model directory.
pub trait RunDirectory {
    /// `None` if the directory no longer holds this run.
    fn list(&mut self) -> Result<Option<Listing>>;

    /// A step's epoch, as far as it is known without opening the checkpoint.
    fn epoch(&self, step: Step) -> f64;

    /// The size to score a step at, as far as it is known without opening the checkpoint.
    fn image_size(&self, step: Step) -> ImageSize;

    /// Has `load` open a listed checkpoint, and says how far the run had come.
    fn read(&mut self, step: Step, file: &Entry, load: Load) -> Result<RunProgress, CheckpointError>;

    /// The checkpoints of later steps that have been seen, in order. `None` where checkpoints hold their own times.
    fn later_files(&self, _step: Step) -> Option<Vec<LaterFile>> {
        None
    }

    /// The first and the latest checkpoints, `most` in all, as far as the trainer reports its own validation of them.
    fn validated(&mut self, _most: usize) -> Vec<(Step, ReportedAccuracy)> {
        Vec::new()
    }

    /// Has `load` open a checkpoint out of turn. Returns the size to score it at, if that is its own and not the run's.
    fn peek(&mut self, _step: Step, _load: Load) -> Result<Option<ImageSize>, CheckpointError> {
        Err(CheckpointError::Gone)
    }

    /// For the checkpoints that have no size of their own.
    fn set_image_size(&mut self, _size: ImageSize) {}

    /// Says that this version of a step's file has a stored score, and need not be kept any longer.
    fn release(&mut self, _step: Step, _version: u64) {}

    /// Says that the trainer went back to this step, and left no row standing. Returns whether that makes it a new run.
    fn begin_again(&mut self, _step: Step) -> Result<bool> {
        Ok(false)
    }

    /// Fails if this step's checkpoint shows that two trainers are writing to the directory.
    fn ensure_one_trainer(&self, _step: Step, _is_abandoned: &dyn Fn(Step) -> bool) -> Result<()> {
        Ok(())
    }

    /// Whether a trainer that we do not know saves files like those of our exports, and so may take those for its own.
    fn may_claim_exports(&self) -> bool {
        false
    }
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
    /// As far as it is known without `final_step`.
    pub trainer: TrainerState,
    /// The checkpoint that the run ends with, if it is there. The run is then finished, unless that is abandoned.
    pub final_step: Option<Step>,
    /// Steps that the trainer has reported as saved since the last listing.
    pub newly_saved: Vec<Step>,
    pub checkpoints: BTreeMap<Step, Entry>,
}

/// How far the run had come when a checkpoint was saved.
pub struct RunProgress {
    pub epoch: f64,
    pub image_size: ImageSize,
    /// What `wall_hours` count from.
    pub run_start: WallTime,
    pub wall_hours: Option<f64>,
    pub train_hours: Option<f64>,
    /// What another trainer measured.
    pub reported: Option<ReportedAccuracy>,
    pub trainer_metrics: TrainerMetrics,
    /// Whether another trainer is known to end with it.
    pub ends_run: bool,
}

/// Opens the checkpoint of this name, which has this configuration beside it.
pub type Load<'a> = &'a mut dyn FnMut(&dyn Storage, &str, &Sidecar) -> Result<Header, CheckpointError>;

/// What opening a checkpoint tells of it.
pub struct Header {
    /// The size that it was trained at, or the only one that it takes.
    pub image_size: Option<ImageSize>,
    /// If our trainer wrote it.
    pub native: Option<Metadata>,
}

pub enum Detected<Run> {
    Run(Box<Run>),
    /// Says what is not there yet.
    Nothing(String),
    /// The same, where the directory has the beginnings of a run.
    Starting(String),
    /// The same, where a file is being written. Even `--once` looks again, after a tenth of a second.
    Settling(String),
}

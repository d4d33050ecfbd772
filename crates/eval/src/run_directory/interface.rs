//! What the evaluator needs to know of a model directory, whichever trainer writes it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::config::FloatType;
use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_models::device::Device;
use dawnwatch_storage::{Entry, StorageHandle};

use crate::error::CheckpointError;
use crate::open::Checkpoint;
use crate::scoring::Scorer;
use crate::settings::{OutputSettings, RunSettings, ScoringSettings};

/// One kind of trainer's model directory.
pub trait RunDirectory {
    /// `None` if the directory no longer holds this run.
    fn list(&mut self) -> Result<Option<Listing>>;

    /// A step's epoch, as far as it is known without opening the checkpoint.
    fn epoch(&self, step: Step) -> f64;

    /// The size to score a step at, as far as it is known without opening the checkpoint.
    fn image_size(&self, step: Step) -> usize;

    /// Opens a listed checkpoint through [`crate::open::open`], and says how far the run had come.
    fn open(&mut self, step: Step, file: &Entry) -> Result<(Checkpoint, RunProgress), CheckpointError>;

    /// The checkpoints of later steps that have been seen, in order. `None` where checkpoints hold their own times.
    fn later_files(&self, _step: Step) -> Option<Vec<LaterFile>> {
        None
    }

    /// Says that this version of a step's file has a stored score, and need not be kept any longer.
    fn release(&mut self, _step: Step, _version: u64) {}

    /// Whether an idle evaluator should leave this run for a newer one below `--model_dir`.
    fn has_successor(&mut self) -> bool {
        false
    }
}

/// A checkpoint of a later step than some other.
#[derive(Clone, Copy)]
pub struct LaterFile {
    /// Whether it was written no later than that other.
    pub is_older: bool,
    /// Whether the trainer still has it.
    pub is_present: bool,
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
    pub image_size: usize,
    /// What `wall_hours` count from.
    pub run_start: WallTime,
    pub wall_hours: Option<f64>,
    pub train_hours: Option<f64>,
    /// What another trainer measured, if its score should be the same.
    pub trainer_top1: Option<f64>,
    /// Whether another trainer is known to end with it.
    pub ends_run: bool,
}

/// What is needed to recognise a run and to prepare its scoring.
#[derive(Clone, Copy)]
pub struct RunContext<'a> {
    pub model_dir: &'a StorageHandle,
    pub output_dir: &'a StorageHandle,
    /// Whether `--output_dir` names another folder than `--model_dir`.
    pub has_own_output_dir: bool,
    /// `None` if `model_dir` is `--model_dir` itself.
    pub found_in: Option<&'a FoundIn>,
    pub settings: &'a RunSettings,
    pub scoring: &'a ScoringSettings,
    pub outputs: &'a OutputSettings,
    /// `--settle_secs`.
    pub settle_time: Duration,
    pub device: &'a Device,
    /// `--once`.
    pub is_once: bool,
    /// Whether the evaluator has already looked once, and found no run.
    pub has_waited: bool,
}

/// Where a run was found, if not in `--model_dir` itself.
pub struct FoundIn {
    /// `--model_dir`.
    pub parent: StorageHandle,
    pub folder: String,
}

pub enum Detected {
    Run(Box<OpenedRun>),
    /// Says what is not there yet.
    Nothing(String),
    /// The same, where the directory has the beginnings of a run.
    Starting(String),
    /// The same, where a file is being written. Even `--once` looks again, after a tenth of a second.
    Settling(String),
}

/// A run, and what to score it with.
pub struct OpenedRun {
    pub directory: Box<dyn RunDirectory>,
    pub scorer: Scorer,
    pub conditions: Conditions,
    /// `None` for our own run.
    pub basis: Option<Basis>,
    /// Why stored scores without a basis are wrong, if they are.
    pub outdated: Option<&'static str>,
    /// `None` unless the run is ours, and so has a journal of its training.
    pub journal_steps_per_epoch: Option<u64>,
}

impl RunContext<'_> {
    /// Earlier releases ignored `--dtype`, except for a ResNet on Burn. The same command line must go on adding to the
    /// rows that they left in fp32, and not be refused for its method.
    pub fn continuing(&self, device: Device, earlier: Option<&Conditions>, is_resnet: bool) -> Device {
        let was_ignored = !is_resnet || device.backend.is_none();
        let has_rows_in_fp32 = earlier.is_some_and(|earlier| earlier.dtype() == Some(FloatType::Fp32));
        if was_ignored && has_rows_in_fp32 && !self.outputs.rescore {
            return device.in_fp32("the earlier rows are in fp32; add --rescore, or give another --eval_name");
        }
        device
    }
}

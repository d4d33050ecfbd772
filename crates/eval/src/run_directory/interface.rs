//! What is needed to open a run, and what that gives.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::units::Step;
use dawnwatch_models::device::Device;
use dawnwatch_runs::directory::{FoundIn, Header, RunDirectory, RunProgress};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_runs::flags::RunSettings;
use dawnwatch_storage::{Entry, StorageHandle};

use crate::open::{Checkpoint, Loader};
use crate::scoring::Scorer;
use crate::settings::{OutputSettings, ScoringSettings};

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

pub type Detected = dawnwatch_runs::directory::Detected<OpenedRun>;

/// A run, and what to score it with.
pub struct OpenedRun {
    pub directory: Run,
    pub scorer: Scorer,
    pub conditions: Conditions,
    /// `None` for our own run.
    pub basis: Option<Basis>,
    /// Why `--rescore` sets aside the stored scores that have no basis, whatever their conditions.
    pub outdated: Option<&'static str>,
    /// `None` unless the run is ours, and so has a journal of its training.
    pub journal_steps_per_epoch: Option<u64>,
}

/// A run's directory, and how its checkpoints are opened.
pub struct Run {
    pub directory: Box<dyn RunDirectory>,
    pub loader: Loader,
}

impl Run {
    pub fn open(&mut self, step: Step, file: &Entry) -> Result<(Checkpoint, RunProgress), CheckpointError> {
        let mut opened = None;
        let progress = self.directory.read(step, file, &mut |storage, name, sidecar| {
            let checkpoint = opened.insert(self.loader.load(storage, name, sidecar)?);
            Ok(Header { image_size: checkpoint.own_image_size(), native: checkpoint.native.clone() })
        })?;
        Ok((opened.ok_or(CheckpointError::Gone)?, progress))
    }
}

impl Deref for Run {
    type Target = dyn RunDirectory;

    fn deref(&self) -> &Self::Target {
        &*self.directory
    }
}

impl DerefMut for Run {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.directory
    }
}

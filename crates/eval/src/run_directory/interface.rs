//! A run that is ready to score.

use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::units::Step;
use dawnwatch_runs::directory::{Header, RunDirectory, RunProgress};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_storage::Entry;

use crate::open::{Checkpoint, Loader};
use crate::scoring::Scorer;

pub type Detected = dawnwatch_runs::directory::Detected<OpenedRun>;

/// A run, and what to score it with.
pub struct OpenedRun {
    pub run: Run,
    pub scorer: Scorer,
    pub conditions: Conditions,
    /// `None` for our own run.
    pub basis: Option<Basis>,
    /// Why new rows cannot stand with the stored ones that have no basis, whatever their conditions.
    pub misfit: Option<&'static str>,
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

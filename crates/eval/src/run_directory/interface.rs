//! A run that is ready to score.

use anyhow::Result;
use dawnwatch_core::config::ImageSize;
use dawnwatch_core::run::conditions::DataId;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_core::units::Step;
use dawnwatch_runs::directory::{Header, RunDirectory, RunProgress};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_runs::training_images::TrainingPlace;
use dawnwatch_storage::Entry;

use super::matching::Matcher;
use crate::confirmation::Search;
use crate::engines::Model;
use crate::open::{Checkpoint, Loader};
use crate::scoring::Scorer;
use crate::terms::Terms;

pub type Detected = dawnwatch_runs::directory::Detected<OpenedRun>;

/// A run, and what to score it with.
pub struct OpenedRun {
    pub run: Run,
    pub scorer: Scorer,
    pub terms: Terms,
    /// `None` unless the run is ours, and so has a journal of its training.
    pub journal_steps_per_epoch: Option<u64>,
    pub hyperparameters: Hyperparameters,
    pub image_place: Option<ImagePlace>,
    pub training: Option<TrainingPlace>,
    /// Whether its trainer is known never to look for `STOP`.
    pub ignores_stop: bool,
}

/// A run's directory, and how its checkpoints are opened.
pub struct Run {
    pub directory: Box<dyn RunDirectory>,
    pub loader: Loader,
    /// While the trainer's numbers may still confirm or correct how the run is scored.
    pub matcher: Option<Matcher>,
}

impl Run {
    pub fn open(&mut self, step: Step, file: &Entry) -> Result<(Checkpoint, RunProgress), CheckpointError> {
        let mut opened = None;
        let progress = self.directory.read(step, file, &mut |storage, name, sidecar| {
            Ok(header(opened.insert(self.loader.load(storage, name, sidecar)?)))
        })?;
        Ok((opened.ok_or(CheckpointError::Gone)?, progress))
    }

    /// A checkpoint's weights, if they are the ones that have this hash in their score.
    pub fn weights(&mut self, step: Step, file: Option<&Entry>, hash: &str) -> Result<Checkpoint, CheckpointError> {
        let mut opened = None;
        self.directory.read(step, file.ok_or(CheckpointError::Gone)?, &mut |storage, name, sidecar| {
            Ok(header(opened.insert(self.loader.load_weights(storage, name, sidecar)?)))
        })?;
        opened.filter(|checkpoint| checkpoint.hash == hash).ok_or(CheckpointError::Gone)
    }

    /// Matches on the checkpoints that have arrived. Returns new terms if `scorer` and the run now follow those.
    pub fn match_again(&mut self, scorer: &mut Scorer, data: &DataId) -> Result<Option<Terms>> {
        let Self { directory, loader, matcher: Some(matcher) } = self else { return Ok(None) };
        let validated = directory.validated(Search::MOST_CHECKPOINTS);
        let mut open = |loader: &Loader, step| peek(&mut **directory, loader, step);
        let spec = matcher.advance(&validated, loader, &mut open, scorer)?;
        self.matcher.take_if(|matcher| !matcher.is_open());
        let Some(spec) = spec else { return Ok(None) };
        self.directory.set_image_size(spec.transform.size.value);
        Terms::new(&spec, data.clone(), scorer.scored_by()).map(Some)
    }
}

/// Opens a checkpoint out of turn. Also returns the size to score it at, if that is its own and not the run's.
pub fn peek(directory: &mut dyn RunDirectory, loader: &Loader, step: Step) -> Option<(Model, Option<ImageSize>)> {
    let mut opened = None;
    let size = directory
        .peek(step, &mut |storage, name, sidecar| Ok(header(opened.insert(loader.load(storage, name, sidecar)?))));
    Some((opened?.model, size.ok()?))
}

fn header(checkpoint: &Checkpoint) -> Header {
    Header { image_size: checkpoint.own_image_size(), native: checkpoint.native.clone() }
}

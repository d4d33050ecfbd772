//! A run that is ready to score.

use anyhow::{Context, Result};
use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::conditions::{Conditions, DataId};
use dawnwatch_core::units::Step;
use dawnwatch_runs::directory::{Header, RunDirectory, RunProgress};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_runs::resolve::spec::{Checks, RunSpec};
use dawnwatch_storage::Entry;

use super::matching::Matcher;
use crate::confirmation::Search;
use crate::open::{Checkpoint, Loader};
use crate::scoring::Scorer;

pub type Detected = dawnwatch_runs::directory::Detected<OpenedRun>;

/// A run, and what to score it with.
pub struct OpenedRun {
    pub run: Run,
    pub scorer: Scorer,
    pub terms: Terms,
    /// `None` unless the run is ours, and so has a journal of its training.
    pub journal_steps_per_epoch: Option<u64>,
}

/// How new scores are made, and what they have to pass.
#[derive(Clone)]
pub struct Terms {
    pub conditions: Conditions,
    /// `None` for our own run.
    pub basis: Option<Basis>,
    /// Why new rows cannot stand with the stored ones that have no basis, whatever their conditions.
    pub misfit: Option<&'static str>,
    pub checks: Checks,
}

impl Terms {
    pub fn new(spec: &RunSpec, data: DataId, scorer: &Scorer) -> Result<Self> {
        let table = spec.table.as_ref().context("one checkpoint has no table")?;
        Ok(Self {
            conditions: table.conditions(data, scorer.scored_by()),
            basis: table.basis.clone(),
            misfit: table.misfit,
            checks: spec.checks.clone(),
        })
    }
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

    /// Matches on the checkpoints that have arrived. Returns new terms if `scorer` and the run now follow those.
    pub fn match_again(&mut self, scorer: &mut Scorer, data: &DataId) -> Result<Option<Terms>> {
        let Self { directory, loader, matcher: Some(matcher) } = self else { return Ok(None) };
        let validated = directory.validated(Search::MOST_CHECKPOINTS);
        let mut open = |loader: &Loader, step| {
            let mut opened = None;
            let size = directory.peek(step, &mut |storage, name, sidecar| {
                Ok(header(opened.insert(loader.load(storage, name, sidecar)?)))
            });
            Some((opened?.model, size.ok()?))
        };
        let spec = matcher.advance(&validated, loader, &mut open, scorer)?;
        self.matcher.take_if(|matcher| !matcher.is_open());
        let Some(spec) = spec else { return Ok(None) };
        self.directory.set_image_size(spec.transform.size.value);
        Terms::new(&spec, data.clone(), scorer).map(Some)
    }
}

fn header(checkpoint: &Checkpoint) -> Header {
    Header { image_size: checkpoint.own_image_size(), native: checkpoint.native.clone() }
}

//! Reading the checkpoints that the tracker has, and the accuracy that the trainer reports for each.

use std::time::Duration;

use anyhow::{Result, ensure};
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::adapter;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_storage::{Storage, StorageHandle};

use super::discovery::{CONFIG_DELAY, State};
use super::events::Events;
use super::hold::is_replaced;
use super::numbering::NumberedFile;
use super::tracker::SharedTracker;
use crate::error::CheckpointError;
use crate::flags::Flags;
use crate::trainers::interface::{Facts, ReportedAccuracy, TrainerMetrics};
use crate::trainers::logs::Logs;
use crate::trainers::metrics::metrics_among;

pub struct RunFiles {
    pub storage: StorageHandle,
    pub tracker: SharedTracker,
    pub events: Events,
    pub logs: Logs,
    pub flags: Flags,
    pub settle_time: Duration,
}

/// The JSON files beside a checkpoint. `--eval_command` is left to read them itself.
pub fn read_sidecar(
    run: &dyn Storage,
    storage: &dyn Storage,
    name: &str,
    facts: &Facts,
    flags: &Flags,
) -> Result<Sidecar> {
    if flags.has_command() || facts.is_self_contained {
        return Ok(Sidecar::default());
    }
    if adapter::is_adapter(name) {
        return adapter::sidecar(run, storage, name, flags.preprocessing.ignore_saved);
    }
    Sidecar::of(storage, name, flags.preprocessing.ignore_saved)
}

/// Where the trainer's events have its validation of the checkpoint, if they have it.
fn step_in_events(found: &NumberedFile) -> Option<Step> {
    let conventions = found.file.trainer.conventions();
    found.step?.0.checked_sub(conventions.event_lag).map(Step).filter(|_| conventions.logs_accuracy_as_events)
}

impl RunFiles {
    pub fn found(&self, step: Step) -> Option<NumberedFile> {
        self.tracker.lock().seen().get(&step).cloned()
    }

    pub fn refresh_events(&mut self) {
        if let Err(error) = self.events.refresh(&*self.storage) {
            log::warn!("{error:#}; TensorBoard events may be missed");
        }
    }

    pub fn reported_accuracy(&mut self, step: Step, found: &NumberedFile) -> Option<ReportedAccuracy> {
        let file = &found.file;
        let in_events = || self.events.accuracy_at(step_in_events(found)?);
        // A best accuracy that has risen since the last epoch is this epoch's.
        let by_rise = || {
            let best = file.facts.best_top1?;
            let tracker = self.tracker.lock();
            let (_, before) = tracker.seen().range(..step).next_back()?;
            let is_last_epoch = before.epochs.map(|epochs| epochs + 1.0) == found.epochs;
            let has_risen = is_last_epoch && before.file.facts.best_top1? < best;
            has_risen.then_some(ReportedAccuracy { top1: best, loss: None })
        };
        let logged = file.trainer.logged_accuracy(&file.facts, &*self.storage, &mut self.logs).or_else(in_events);
        logged.or(file.facts.accuracy).or_else(by_rise)
    }

    pub fn trainer_metrics(&mut self, found: &NumberedFile) -> TrainerMetrics {
        let file = &found.file;
        let logged = file.trainer.logged_metrics(&file.facts, &*self.storage, &mut self.logs);
        let in_events = step_in_events(found).into_iter().flat_map(|step| self.events.numbers_at(step));
        metrics_among(file.facts.metrics.clone().into_iter().chain(logged).chain(in_events))
    }

    /// Gives `load` the checkpoint's place and configuration, which must ask for the same images as `first` does.
    pub fn read<T>(
        &self,
        step: Step,
        found: &NumberedFile,
        first: &Sidecar,
        load: impl FnOnce(&dyn Storage, &str, &Sidecar) -> Result<T, CheckpointError>,
    ) -> Result<T, CheckpointError> {
        let file = &found.file;
        if file.state == State::Undescribed {
            return Err(CheckpointError::ConfigPending);
        }
        let source = self.tracker.lock().source(step, self.flags.has_command()).ok_or(CheckpointError::Gone)?;
        let sidecar = match file.state {
            // What it says of itself is not known, so the first checkpoint's word stands.
            State::Damaged if *first == Sidecar::default() => Ok(Sidecar::default()),
            _ => read_sidecar(&*self.storage, &*source.storage, &source.name, &file.facts, &self.flags)
                .and_then(|own| alike(own, first)),
        };
        // Beside fresh weights, the JSON files may still be missing or half written.
        let sidecar = sidecar.map_err(|error| match file.age() < self.settle_time.max(CONFIG_DELAY) {
            true => CheckpointError::ConfigPending,
            false => CheckpointError::Unsuitable(format!("{error:#}")),
        })?;
        let loaded = load(&*source.storage, &source.name, &sidecar);
        if !source.is_held && is_replaced(&*self.storage, file).map_err(CheckpointError::StorageFailed)? {
            return Err(CheckpointError::Gone);
        }
        if let Some(cause) = file.facts.unusable_record.as_ref().filter(|_| loaded.is_ok()) {
            log::warn!("{} is scored without the trainer's record of it: {cause}", file.entry.name);
        }
        loaded
    }
}

fn alike(own: Sidecar, first: &Sidecar) -> Result<Sidecar> {
    let preprocessing_of = |sidecar: &Sidecar| sidecar.preprocessing.map(|(preprocessing, _origin)| preprocessing);
    ensure!(
        preprocessing_of(&own) == preprocessing_of(first)
            && own.image_size == first.image_size
            && own.classes == first.classes,
        "its configuration gives other preprocessing or classes than the first checkpoint's did; score it with --checkpoint"
    );
    Ok(own)
}

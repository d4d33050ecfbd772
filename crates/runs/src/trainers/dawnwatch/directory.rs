//! Following a directory that our trainer writes.

use anyhow::{Result, anyhow};
use dawnwatch_core::config::{ImageSize, PhaseBoundary};
use dawnwatch_core::run::journal::{self, Event};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::{clock, names};
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_storage::{Entry, StorageHandle};

use crate::directory::{Listing, Load, RunDirectory, RunProgress, TrainerState};
use crate::error::CheckpointError;
use crate::flags::Flags;

pub struct OwnRun {
    storage: StorageHandle,
    run: RunFile,
    /// The version of `run.json` when it was last read.
    run_version: Option<u64>,
    journal: journal::Reader,
    /// Read from the journal, but not yet passed on with a listing.
    newly_saved: Vec<Step>,
    /// `--image_size`.
    fixed_size: Option<ImageSize>,
    boundary: PhaseBoundary,
}

impl OwnRun {
    pub fn new(storage: StorageHandle, run: RunFile, flags: &Flags) -> Result<Self> {
        // A `START` that cannot be read is refused before anything is written.
        clock::read_start(&*storage)?;
        Ok(Self {
            storage,
            run,
            run_version: None,
            journal: journal::Reader::default(),
            newly_saved: Vec::new(),
            fixed_size: flags.image_size,
            boundary: flags.boundary,
        })
    }

    /// Reads `run.json` again if it has changed, as it does when the run is extended. False if it is another run's.
    fn refresh_run_file(&mut self) -> Result<bool> {
        let version = self.storage.stat(names::RUN)?.map(|entry| entry.version);
        if version.is_some() && version == self.run_version {
            return Ok(true);
        }
        match RunFile::read(&*self.storage)? {
            Some(run) if run.run_id == self.run.run_id => {
                self.run = run;
                self.run_version = version;
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}

impl RunDirectory for OwnRun {
    fn list(&mut self) -> Result<Option<Listing>> {
        let is_running = self.storage.is_locked(names::TRAINER_LOCK)?;
        let done = clock::read_done(&*self.storage)?;
        self.journal.read_new(&*self.storage, |event| {
            if let Event::Saved { step } = event {
                self.newly_saved.push(step);
            }
        })?;
        let checkpoints = names::checkpoints_among(self.storage.list("")?.unwrap_or_default());
        // This comes last, so that nothing that was read above can belong to a later run.
        if !self.refresh_run_file()? {
            return Ok(None);
        }
        let trainer = if is_running {
            TrainerState::Running
        } else if done.is_some() {
            TrainerState::Finished
        } else {
            TrainerState::Dead
        };
        self.newly_saved.extend(done.and_then(|done| done.last_step));
        let final_step = Some(self.run.config.total_steps).filter(|last| !is_running && checkpoints.contains_key(last));
        Ok(Some(Listing { trainer, final_step, newly_saved: std::mem::take(&mut self.newly_saved), checkpoints }))
    }

    fn epoch(&self, step: Step) -> f64 {
        self.run.config.epoch(step)
    }

    fn image_size(&self, step: Step) -> ImageSize {
        self.fixed_size.unwrap_or_else(|| ImageSize::square(self.run.config.phases.size_at(step, self.boundary)))
    }

    fn read(&mut self, step: Step, file: &Entry, load: Load) -> Result<RunProgress, CheckpointError> {
        let header = match load(&*self.storage, &file.name, &Sidecar::default()) {
            // All of a run's checkpoints are alike, so the flags or the release must be at fault.
            Err(CheckpointError::Unsuitable(cause)) => {
                let path = self.storage.locate(&file.name);
                return Err(CheckpointError::Fatal(anyhow!("cannot use {path}: {cause}")));
            }
            header => header?,
        };
        let Some(saved) = header.native.filter(|saved| saved.run_id == self.run.run_id) else {
            return Err(CheckpointError::Damaged("it belongs to another run".into()));
        };
        if saved.step != step {
            return Err(CheckpointError::Damaged(format!("it holds step {}, not the step in its name", saved.step)));
        }
        let start_file = clock::read_start(&*self.storage).map_err(CheckpointError::Fatal)?;
        let run_start = start_file.unwrap_or(self.run.started_at);
        let wall_hours = saved.saved_at.hours_since(run_start);
        if wall_hours.is_none() {
            log::warn!("{} was saved before the time in START, so its hours are left empty", file.name);
        }
        let is_as_trained = self.fixed_size.is_none() && self.boundary == PhaseBoundary::Own;
        Ok(RunProgress {
            epoch: self.epoch(step),
            image_size: if is_as_trained { saved.image_size } else { self.image_size(step) },
            run_start,
            wall_hours,
            train_hours: Some(saved.train_hours()),
            reported: None,
            trainer_metrics: Default::default(),
            ends_run: false,
        })
    }
}

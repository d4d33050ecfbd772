//! Training: check a [`Plan`], take over a model directory, and run the steps.

mod all_reduce;
mod directory;
mod follower;
mod learner;
mod loss_scale;
mod memory;
mod meter;
mod optimizer;
mod plan;
mod pretrained;
pub mod ranks;
mod replicas;
mod retention;
mod saver;
mod stop_request;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;

pub use follower::follow;
pub use plan::Plan;
pub use retention::Retention;

use dawnwatch_formats::tensorflow;
use dawnwatch_storage::SharedStorage;

use crate::checkpoint::Location;
use crate::checkpoint::native::Metadata;
use crate::config::{DataSource, Hardware, Overrides, RecipeName, RunConfig, WeightSet, format_epoch};
use crate::data::ClassList;
use crate::progress::{Report, duration};
use crate::run::events::EventFile;
use crate::run::journal::{self, Event};
use crate::run::{clock, names};
use directory::Directory;
use follower::Decision;
use meter::Meter;
use ranks::Ranks;
use replicas::Replicas;
use saver::{Saver, Snapshot};
use stop_request::StopRequest;

/// When to save, besides each phase's end and the last step.
#[derive(Clone, Copy, Debug)]
pub enum SaveEvery {
    Epoch,
    Steps(u64),
    Seconds(f64),
}

#[derive(Clone)]
pub struct Settings {
    pub source: DataSource,
    pub small_copies: Option<PathBuf>,
    pub classes: Option<ClassList>,
    pub class_count: Option<usize>,
    pub val_split: Option<f64>,
    /// `None` lets the data choose.
    pub recipe: Option<RecipeName>,
    pub overrides: Overrides,
    /// Weights to start from, and which of their sets.
    pub init: Option<(Location, Option<WeightSet>)>,
    /// `--num_train_images`, which is only checked.
    pub train_images: Option<usize>,
    pub hardware: Hardware,
    pub ranks: Ranks,
    pub cache_bytes: usize,
    pub log_steps: u64,
    pub save_every: SaveEvery,
    pub retention: Retention,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    Interrupted,
}

/// A plan that holds its model directory.
pub struct Trainer {
    plan: Plan,
    directory: Directory,
    replicas: Replicas,
}

impl Trainer {
    /// Locks the directory, and starts a run in it or finds where to continue.
    pub fn begin(mut plan: Plan, storage: SharedStorage) -> Result<Self> {
        let (directory, resumed) = Directory::claim(storage, &plan)?;
        let mut state = resumed.map_or_else(|| plan.initial_state(), Ok)?;
        plan.pretrained = None;
        follower::brief(&plan, &directory.run.config, directory.steps_taken, &mut state)?;
        let replicas = Replicas::new(state, &plan)?;
        Ok(Self { plan, directory, replicas })
    }

    pub fn run_id(&self) -> &str {
        &self.directory.run.run_id
    }

    /// Trains to the last step, or saves and returns once `stop` is set.
    pub fn run(mut self, stop: &AtomicBool, report: Report) -> Result<Outcome> {
        let storage = self.directory.storage.clone();
        let (steps_taken, total_steps) = (self.directory.steps_taken, self.directory.run.config.total_steps);
        let mut saver = Saver::start(storage.clone(), self.plan.settings.retention, steps_taken);
        // From inside the pool a kernel starts at once, instead of waking a thread and sleeping.
        let reached = rayon::scope(|_| self.take_steps(&mut saver, stop, report));
        let saved = saver.finish();
        let (reached, outcome) = reached.and_then(|reached| saved.map(|()| reached))?;
        if outcome == Outcome::Interrupted {
            log::info!("stopped after saving step {reached} of {total_steps}");
            return Ok(outcome);
        }
        if clock::read_done(&*storage)? != Some(Some(reached)) {
            clock::write_done(&*storage, reached)?;
        }
        if reached < total_steps {
            log::info!(
                "{} asks for it, so the run ends at step {reached} of {total_steps}",
                storage.locate(names::STOP)
            );
        } else if steps_taken < total_steps {
            log::info!("finished {total_steps} steps in {}", duration(self.train_seconds()));
        }
        Ok(Outcome::Finished)
    }

    /// Returns the last step taken.
    fn take_steps(&mut self, saver: &mut Saver, stop: &AtomicBool, report: Report) -> Result<(u64, Outcome)> {
        let (config, first) = (self.directory.run.config.clone(), self.directory.steps_taken);
        let Settings { log_steps, save_every, ranks, .. } = self.plan.settings;
        let loader = self.replicas.loader(&self.plan, &config, first)?;
        let mut meter = Meter::new(&config, log_steps, self.plan.computes[0].is_cpu(), report);
        let (mut last_save, request) = (Instant::now(), StopRequest::watch(self.directory.storage.clone()));
        let mut events = EventFile::new("").restarting_at(first + 1);
        for step in first + 1..=config.total_steps {
            let lessons = loader.next()?;
            if step == first + 1 || config.phases.one_ends_at(step - 1) {
                self.replicas.release_memory();
                let size = config.phases.size_after(step - 1);
                log::info!("training at {size} pixels from epoch {}", format_epoch(config.epoch(step - 1)));
            }
            let figures = self.replicas.step(lessons, &config, step - 1)?;
            let ending = stop.load(Ordering::Relaxed).then_some(Outcome::Interrupted);
            let ending = ending.or(request.is_made().then_some(Outcome::Finished));
            let Decision { ending, saving } =
                Decision { ending, saving: save_every.is_due(&config, step, last_save) }.agreed(ranks);
            if let Some(event) = meter.add(step, figures, saving, || self.train_seconds())? {
                self.log(&event, &mut events)?;
            }
            if saving {
                self.replicas.equalise(step == config.total_steps)?;
                saver.save(self.snapshot(step))?;
                last_save = Instant::now();
            }
            saver.check()?;
            if let Some(outcome) = ending.filter(|_| step < config.total_steps) {
                return Ok((step, outcome));
            }
        }
        Ok((config.total_steps, Outcome::Finished))
    }

    fn log(&self, event: &Event, events: &mut EventFile) -> Result<()> {
        let Directory { storage, run, .. } = &self.directory;
        if let &Event::Progress { step, loss, learning_rate, image_size, images_per_second, .. } = event {
            let scalars = [
                ("loss", loss),
                ("learning_rate", learning_rate),
                ("current_epoch", run.config.epoch(step)),
                ("image_size", image_size as f64),
                ("images_per_second", images_per_second),
            ];
            events.add(&**storage, &tensorflow::event::Event::scalars(clock::now(), step, &scalars))?;
        }
        journal::append(&**storage, event)
    }

    fn train_seconds(&self) -> f64 {
        self.directory.earlier_seconds + self.plan.began.elapsed().as_secs_f64()
    }

    fn snapshot(&self, step: u64) -> Snapshot {
        let run = &self.directory.run;
        let metadata = Metadata {
            run_id: run.run_id.clone(),
            step,
            epoch: run.config.epoch(step),
            image_size: run.config.phases.size_of_checkpoint(step),
            saved_at: clock::now(),
            train_seconds: self.train_seconds(),
            model: run.config.model.clone(),
            classes: run.classes.clone(),
            preprocessing: run.config.preprocessing,
        };
        Snapshot { state: self.replicas.state().clone(), metadata }
    }
}

impl SaveEvery {
    fn is_due(self, config: &RunConfig, step: u64, last_save: Instant) -> bool {
        let periodic = match self {
            Self::Epoch => step % config.steps_per_epoch == 0,
            Self::Steps(steps) => step.is_multiple_of(steps),
            Self::Seconds(seconds) => last_save.elapsed().as_secs_f64() >= seconds,
        };
        periodic || step == config.total_steps || config.phases.one_ends_at(step)
    }
}

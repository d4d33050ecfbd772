//! What only the first rank does in the loop: progress, the journal, saving, and watching for `STOP`.

use std::time::Instant;

use anyhow::Result;
use burn::tensor::Tensor;
use dawnwatch_core::config::ImageSize;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::events::EventFile;
use dawnwatch_core::run::journal::{self, Event};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_formats::tensorflow;
use dawnwatch_models::checkpoint::native::Metadata;

use super::meter::{Means, Meter};
use super::model_dir::ModelDir;
use super::plan::Plan;
use super::saver::{Saver, Snapshot};
use super::state::DeviceState;
use super::steps::{Actions, Hooks};
use super::stop_request::StopRequest;

pub struct Leader<'a> {
    plan: &'a Plan,
    model_dir: &'a ModelDir,
    meter: Meter<'a>,
    events: EventFile,
    saver: Saver,
    last_save: Instant,
    stop_request: StopRequest,
}

impl<'a> Leader<'a> {
    pub fn start(plan: &'a Plan, model_dir: &'a ModelDir, on_progress: OnProgress<'a>) -> Self {
        Self {
            plan,
            model_dir,
            meter: Meter::new(&model_dir.run.config, &plan.computes[0], on_progress),
            events: EventFile::new("").restarting_at(model_dir.steps_taken.next()),
            saver: Saver::start(model_dir.storage.clone(), plan.settings.retention, model_dir.steps_taken),
            last_save: Instant::now(),
            stop_request: StopRequest::watch(model_dir.storage.clone()),
        }
    }

    /// Waits until the last checkpoint is written.
    pub fn finish(self) -> Result<()> {
        drop(self.stop_request);
        self.saver.finish()
    }

    /// Writes TensorBoard's scalars and the journal's line.
    fn log_progress(&mut self, step: Step, means: Means) -> Result<()> {
        let storage = &*self.model_dir.storage;
        let config = &self.model_dir.run.config;
        let Means { loss, top1, images_per_second } = means;
        let learning_rate = config.learning_rate.after(step.previous());
        let image_size = config.phases.size_of_checkpoint(step);
        let train_seconds = self.model_dir.train_seconds();
        let scalars = [
            ("loss", loss),
            ("learning_rate", learning_rate),
            ("current_epoch", config.epoch(step)),
            ("image_size", image_size as f64),
            ("images_per_second", images_per_second),
        ];
        self.events
            .add(storage, &tensorflow::event::Event::scalars(WallTime::now().unix_seconds(), step.0, &scalars))?;
        let top1 = Some(top1);
        let line = Event::Progress { step, loss, top1, learning_rate, image_size, images_per_second, train_seconds };
        journal::append(storage, &line)
    }

    fn metadata(&self, step: Step) -> Metadata {
        let run = &self.model_dir.run;
        Metadata {
            run_id: run.run_id.clone(),
            step,
            epoch: run.config.epoch(step),
            image_size: ImageSize::square(run.config.phases.size_of_checkpoint(step)),
            saved_at: WallTime::now(),
            train_seconds: self.model_dir.train_seconds(),
            model: run.config.model.clone(),
            classes: run.classes.clone(),
            preprocessing: run.config.preprocessing,
            assumed: Vec::new(),
        }
    }
}

impl Hooks for Leader<'_> {
    fn start_phase(&mut self, step: Step) {
        let config = &self.model_dir.run.config;
        let size = config.phases.size_after(step.previous());
        log::info!("training at {size} pixels from epoch {}", format_epoch(config.epoch(step.previous())));
    }

    fn wanted_actions(&self, step: Step) -> Actions {
        Actions {
            save: self.plan.settings.save_every.is_due(&self.model_dir.run.config, step, self.last_save.elapsed()),
            finish: self.stop_request.is_made(),
            ..Actions::default()
        }
    }

    /// The journal gets a line every `log_steps`, and before each save.
    fn record(&mut self, step: Step, metrics: Tensor<1>, actions: Actions) -> Result<()> {
        self.meter.add(metrics);
        let should_log = actions.save || step.0.is_multiple_of(self.plan.settings.log_steps);
        if should_log || self.meter.is_read_due() {
            self.meter.read(step)?;
        }
        if should_log {
            let means = self.meter.take_means();
            self.log_progress(step, means)?;
        }
        Ok(())
    }

    fn save(&mut self, step: Step, state: &DeviceState) -> Result<()> {
        let snapshot = Snapshot { state: state.clone(), metadata: self.metadata(step) };
        self.saver.save(snapshot)?;
        self.last_save = Instant::now();
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        self.saver.check()
    }
}

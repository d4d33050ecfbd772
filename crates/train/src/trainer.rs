//! A run from start to end, in the process that owns the model directory.

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use dawnwatch_core::progress::{OnProgress, duration};
use dawnwatch_core::run::{clock, names};
use dawnwatch_core::units::Step;
use dawnwatch_storage::StorageHandle;

use super::handshake;
use super::leader::Leader;
use super::model_dir::ModelDir;
use super::plan::Plan;
use super::replicas::Replicas;
use super::steps::{Outcome, TrainingLoop};

/// A plan that holds its model directory.
pub struct Trainer {
    plan: Plan,
    model_dir: ModelDir,
    replicas: Replicas,
}

impl Trainer {
    /// Locks the directory, and starts a run in it or finds where to continue.
    pub fn start(mut plan: Plan, storage: StorageHandle) -> Result<Self> {
        let (model_dir, resumed) = ModelDir::claim(storage, &plan)?;
        let mut state = match resumed {
            Some(state) => state,
            None => plan.initial_state()?,
        };
        // A resumed run does not use these weights, so free their memory.
        plan.pretrained = None;
        handshake::send(&plan, &model_dir, &mut state)?;
        let replicas = Replicas::new(state, &plan)?;
        Ok(Self { plan, model_dir, replicas })
    }

    pub fn run_id(&self) -> &str {
        &self.model_dir.run.run_id
    }

    /// Trains to the last step, or saves and returns once `stop` is set.
    pub fn run(mut self, stop: &AtomicBool, on_progress: OnProgress) -> Result<Outcome> {
        let config = &self.model_dir.run.config;
        let steps_taken = self.model_dir.steps_taken;
        let training = TrainingLoop { plan: &self.plan, config, steps_taken, replicas: &mut self.replicas, stop };
        let mut leader = Leader::start(&self.plan, &self.model_dir, on_progress);
        let trained = training.run(&mut leader);
        // A checkpoint that is being written is completed even if training has failed.
        let saved = leader.finish();
        let end = trained?;
        saved?;
        match end.outcome {
            Outcome::Interrupted => log::info!("stopped after saving step {} of {}", end.step, config.total_steps),
            Outcome::Finished => self.mark_done(end.step)?,
        }
        Ok(end.outcome)
    }

    fn mark_done(&self, last_step: Step) -> Result<()> {
        let storage = &*self.model_dir.storage;
        let total_steps = self.model_dir.run.config.total_steps;
        if clock::read_done(storage)?.and_then(|done| done.last_step) != Some(last_step) {
            clock::write_done(storage, last_step)?;
        }
        if last_step < total_steps {
            let stop_file = storage.locate(names::STOP);
            log::info!("{stop_file} asks for it, so the run ends at step {last_step} of {total_steps}");
        } else if self.model_dir.steps_taken < total_steps {
            log::info!("finished {total_steps} steps in {}", duration(self.model_dir.train_seconds()));
        }
        Ok(())
    }
}

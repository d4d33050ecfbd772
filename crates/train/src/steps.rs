//! The training loop. Every rank runs this one loop, so all make the same MPI calls in the same order.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use burn::tensor::Tensor;
use dawnwatch_core::config::RunConfig;
use dawnwatch_core::units::Step;

use super::plan::Plan;
use super::ranks::Ranks;
use super::replicas::Replicas;
use super::state::DeviceState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    Interrupted,
}

/// Where the loop ended, and why.
pub struct LoopEnd {
    pub step: Step,
    pub outcome: Outcome,
}

/// What should happen after a step.
#[derive(Clone, Copy, Default)]
pub struct Actions {
    pub save: bool,
    /// End the run here, as `STOP` asks.
    pub finish: bool,
    /// Stop for a signal. The run can be resumed.
    pub interrupt: bool,
}

impl Actions {
    /// Whatever any rank asks for. Stopping always saves.
    fn agree(self, ranks: Ranks) -> Self {
        let [interrupt, finish, save] = ranks.any([self.interrupt, self.finish, self.save]);
        Self { save: save || finish || interrupt, finish, interrupt }
    }
}

/// What a rank does besides computing; by default, nothing. A hook must make no MPI call, since ranks' hooks differ.
pub trait Hooks: Send {
    /// `step` is the first at its image size, or the first of this process.
    fn start_phase(&mut self, _step: Step) {}

    /// What this rank asks for after `step`.
    fn wanted_actions(&self, _step: Step) -> Actions {
        Actions::default()
    }

    /// `metrics` are the batch's loss and accuracy.
    fn record(&mut self, _step: Step, _metrics: Tensor<1>, _actions: Actions) -> Result<()> {
        Ok(())
    }

    fn save(&mut self, _step: Step, _state: &DeviceState) -> Result<()> {
        Ok(())
    }

    /// Fails if work in the background has failed.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }
}

pub struct TrainingLoop<'a> {
    pub plan: &'a Plan,
    pub config: &'a RunConfig,
    /// The steps that earlier trainers took.
    pub steps_taken: Step,
    pub replicas: &'a mut Replicas,
    /// Set by a signal.
    pub stop: &'a AtomicBool,
}

impl TrainingLoop<'_> {
    pub fn run(self, hooks: &mut dyn Hooks) -> Result<LoopEnd> {
        // From inside the pool a kernel starts at once, instead of waking a thread and sleeping.
        rayon::scope(|_| self.take_steps(hooks))
    }

    fn take_steps(self, hooks: &mut dyn Hooks) -> Result<LoopEnd> {
        let Self { plan, config, steps_taken, replicas, stop } = self;
        let loader = replicas.loader(plan, config, steps_taken)?;
        let first_step = steps_taken.next();
        for step in (first_step.0..=config.total_steps.0).map(Step) {
            let batches = loader.next()?;
            if step == first_step || config.phases.one_ends_at(step.previous()) {
                replicas.release_memory();
                hooks.start_phase(step);
            }
            let metrics = replicas.step(batches, config, step.previous())?;

            let wanted = Actions { interrupt: stop.load(Ordering::Relaxed), ..hooks.wanted_actions(step) };
            let actions = wanted.agree(plan.settings.ranks);
            hooks.record(step, metrics, actions)?;
            if actions.save {
                replicas.synchronise(config, step)?;
                hooks.save(step, replicas.state())?;
            }
            hooks.check()?;
            if (actions.interrupt || actions.finish) && step < config.total_steps {
                let outcome = if actions.interrupt { Outcome::Interrupted } else { Outcome::Finished };
                return Ok(LoopEnd { step, outcome });
            }
        }
        Ok(LoopEnd { step: config.total_steps, outcome: Outcome::Finished })
    }
}

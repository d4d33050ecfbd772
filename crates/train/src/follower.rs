//! The ranks after the first, which only compute. They never touch the model directory.

use std::sync::atomic::AtomicBool;

use anyhow::Result;

use super::handshake::{self, StartingPoint};
use super::plan::Plan;
use super::replicas::Replicas;
use super::steps::{Hooks, Outcome, TrainingLoop};

struct Follower;

impl Hooks for Follower {}

pub fn follow(plan: Plan, stop: &AtomicBool) -> Result<Outcome> {
    let StartingPoint { config, steps_taken, state } = handshake::receive(&plan)?;
    let mut replicas = Replicas::new(state, &plan)?;
    let training = TrainingLoop { plan: &plan, config: &config, steps_taken, replicas: &mut replicas, stop };
    Ok(training.run(&mut Follower)?.outcome)
}

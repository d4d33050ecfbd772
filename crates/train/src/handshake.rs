//! How the leader tells the other ranks where the run stands. [`send`] and [`receive`] make matching broadcasts.

use anyhow::{Result, ensure};
use dawnwatch_core::config::RunConfig;
use dawnwatch_core::progress::counted;
use dawnwatch_core::units::Step;
use dawnwatch_models::builtin::{Architecture, Weights};
use serde::{Deserialize, Serialize};

use super::model_dir::ModelDir;
use super::plan::Plan;
use super::ranks::Ranks;
use super::state::TrainState;

#[derive(Serialize, Deserialize)]
struct Message {
    /// What the leader made of its flags and data. Every rank must have made the same.
    planned: RunConfig,
    devices: String,
    /// The configuration in the model directory.
    config: RunConfig,
    steps_taken: Step,
}

pub struct StartingPoint {
    pub config: RunConfig,
    pub steps_taken: Step,
    pub state: TrainState,
}

pub fn send(plan: &Plan, model_dir: &ModelDir, state: &mut TrainState) -> Result<()> {
    let ranks = plan.settings.ranks;
    if !ranks.are_several() {
        return Ok(());
    }
    let message = Message {
        planned: plan.config.clone(),
        devices: describe_devices(plan),
        config: model_dir.run.config.clone(),
        steps_taken: model_dir.steps_taken,
    };
    broadcast_bytes(ranks, serde_json::to_vec(&message)?);
    state.broadcast(ranks);
    Ok(())
}

pub fn receive(plan: &Plan) -> Result<StartingPoint> {
    let ranks = plan.settings.ranks;
    let message: Message = serde_json::from_slice(&broadcast_bytes(ranks, Vec::new()))?;
    check_same_plan(&message, plan)?;
    let Message { config, steps_taken, .. } = message;
    // These weights only give the tensors their lengths.
    let architecture = Architecture::of(&config.model, config.data.classes);
    let mut state = TrainState::without_momentum(Weights::initial(architecture, config.seed));
    state.broadcast(ranks);
    Ok(StartingPoint { config, steps_taken, state })
}

fn check_same_plan(leader: &Message, plan: &Plan) -> Result<()> {
    let mut differences = leader.planned.differences(&plan.config, leader.planned.total_steps);
    let devices = describe_devices(plan);
    if leader.devices != devices {
        differences.push(format!("the devices: was {}, now {devices}", leader.devices));
    }
    ensure!(
        differences.is_empty(),
        "rank {} differs from rank 0:\n  {}\nGive all ranks the same flags, data and devices",
        plan.settings.ranks.job.index,
        differences.join("\n  ")
    );
    Ok(())
}

/// What ranks must have in common for their gradients to add up, and for none to hold up the rest.
fn describe_devices(plan: &Plan) -> String {
    let first = &plan.computes[0];
    let kind = if first.is_cpu() { "CPU replica" } else { "GPU" };
    format!("{} in {}", counted(plan.computes.len(), kind), first.dtype)
}

/// Returns the leader's bytes on every rank.
fn broadcast_bytes(ranks: Ranks, mut bytes: Vec<u8>) -> Vec<u8> {
    let mut len = [bytes.len() as u64];
    ranks.broadcast(&mut len);
    bytes.resize(len[0] as usize, 0);
    ranks.broadcast(&mut bytes);
    bytes
}

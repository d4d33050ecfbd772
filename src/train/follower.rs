//! The ranks that only compute: how they learn where the run stands, and keep in step with the leader.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::learner::State;
use super::ranks::Ranks;
use super::replicas::Replicas;
use super::{Outcome, Plan};
use crate::config::RunConfig;
use crate::model::{Architecture, Weights};
use crate::progress::counted;

/// What the leader has found in the model directory.
#[derive(Serialize, Deserialize)]
struct Briefing {
    /// What it made of the flags and the data, which each rank has to agree with.
    planned: RunConfig,
    devices: String,
    config: RunConfig,
    steps_taken: u64,
}

/// What ranks must have in common for their gradients to add up, and for none to hold up the rest.
fn devices(Plan { computes, .. }: &Plan) -> String {
    format!(
        "{} in {}",
        counted(computes.len(), if computes[0].is_cpu() { "CPU replica" } else { "GPU" }),
        computes[0].dtype
    )
}

fn broadcast_bytes(ranks: Ranks, mut bytes: Vec<u8>) -> Vec<u8> {
    let mut len = [bytes.len() as u64];
    ranks.broadcast(&mut len);
    bytes.resize(len[0] as usize, 0);
    ranks.broadcast(&mut bytes);
    bytes
}

/// The leader's side of the start of [`follow`].
pub(super) fn brief(plan: &Plan, config: &RunConfig, steps_taken: u64, state: &mut State) -> Result<()> {
    let (planned, devices, ranks) = (plan.config.clone(), devices(plan), plan.settings.ranks);
    broadcast_bytes(ranks, serde_json::to_vec(&Briefing { planned, devices, config: config.clone(), steps_taken })?);
    state.tensors_mut().for_each(|values| ranks.broadcast(values));
    Ok(())
}

/// What is to happen after a step.
#[derive(Clone, Copy)]
pub(super) struct Decision {
    pub ending: Option<Outcome>,
    pub saving: bool,
}

impl Decision {
    /// Whatever any rank asks for. An ending saves.
    pub fn agreed(self, ranks: Ranks) -> Self {
        let ends = |outcome| self.ending == Some(outcome);
        let [interrupted, finished, saving] =
            ranks.any([ends(Outcome::Interrupted), ends(Outcome::Finished), self.saving]);
        let ending = interrupted.then_some(Outcome::Interrupted).or(finished.then_some(Outcome::Finished));
        Self { ending, saving: saving || ending.is_some() }
    }
}

pub fn follow(plan: Plan, stop: &AtomicBool) -> Result<Outcome> {
    let ranks = plan.settings.ranks;
    let Briefing { planned, devices: leaders, config, steps_taken } =
        serde_json::from_slice(&broadcast_bytes(ranks, Vec::new()))?;
    let mut differences = planned.differences(&plan.config, planned.total_steps);
    if leaders != devices(&plan) {
        differences.push(format!("the devices: was {leaders}, now {}", devices(&plan)));
    }
    ensure!(
        differences.is_empty(),
        "rank {} differs from rank 0:\n  {}\nGive all ranks the same flags, data and devices",
        ranks.job.index,
        differences.join("\n  ")
    );
    let mut state = State::at_rest(Weights::initial(Architecture::of(&config.model, config.data.classes), config.seed));
    state.tensors_mut().for_each(|values| ranks.broadcast(values));
    let mut replicas = Replicas::new(state, &plan)?;
    let loader = replicas.loader(&plan, &config, steps_taken)?;
    rayon::scope(move |_| {
        for step in steps_taken + 1..=config.total_steps {
            if config.phases.one_ends_at(step - 1) {
                replicas.release_memory();
            }
            replicas.step(loader.next()?, &config, step - 1)?;
            let ending = stop.load(Ordering::Relaxed).then_some(Outcome::Interrupted);
            let Decision { ending, saving } = Decision { ending, saving: false }.agreed(ranks);
            if saving {
                replicas.equalise(step == config.total_steps)?;
            }
            if let Some(outcome) = ending.filter(|_| step < config.total_steps) {
                return Ok(outcome);
            }
        }
        Ok(Outcome::Finished)
    })
}

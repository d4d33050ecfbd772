//! Writing checkpoints on another thread, in an order that a crash cannot spoil.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow, ensure};
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::run::journal::{self, Event};
use dawnwatch_core::run::names;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::native::{self, Metadata};
use dawnwatch_storage::{Storage, StorageHandle};

use super::meter::diverged;
use super::retention::{Pruner, Retention};
use super::state::DeviceState;

pub struct Snapshot {
    pub state: DeviceState,
    pub metadata: Metadata,
}

pub struct Saver {
    snapshots: SyncSender<Snapshot>,
    /// `None` once its error has been passed on.
    thread: Option<JoinHandle<Result<()>>>,
}

impl Saver {
    pub fn start(storage: StorageHandle, retention: Retention, resumed_step: Step) -> Self {
        // No queue: a slow disk holds training up instead of filling the memory.
        let (snapshots, received) = sync_channel(0);
        let thread = std::thread::spawn(move || write_snapshots(&*storage, received, retention, resumed_step));
        Self { snapshots, thread: Some(thread) }
    }

    pub fn save(&mut self, snapshot: Snapshot) -> Result<()> {
        match self.snapshots.send(snapshot) {
            Ok(()) => Ok(()),
            // The thread has ended, and its result says why.
            Err(_) => join(self.thread.take()),
        }
    }

    /// Fails if an earlier save has.
    pub fn check(&mut self) -> Result<()> {
        join(self.thread.take_if(|thread| thread.is_finished()))
    }

    pub fn finish(self) -> Result<()> {
        drop(self.snapshots);
        join(self.thread)
    }
}

fn join(thread: Option<JoinHandle<Result<()>>>) -> Result<()> {
    let Some(thread) = thread else { return Ok(()) };
    thread.join().unwrap_or_else(|_| Err(anyhow!("the checkpoint writer crashed")))
}

fn write_snapshots(
    storage: &dyn Storage,
    snapshots: Receiver<Snapshot>,
    retention: Retention,
    resumed_step: Step,
) -> Result<()> {
    let mut pruner = Pruner::new(retention);
    let mut previous_step = resumed_step;
    for Snapshot { state, metadata } in snapshots {
        write(storage, state, &metadata)?;
        delete_optimizer_states_except(storage, &[previous_step, metadata.step])?;
        pruner.prune(storage, &metadata.run_id)?;
        previous_step = metadata.step;
    }
    Ok(())
}

/// The optimiser's state goes first, so that any visible checkpoint can be resumed from.
fn write(storage: &dyn Storage, state: DeviceState, metadata: &Metadata) -> Result<()> {
    let step = metadata.step;
    ensure!(state.network.is_finite()?, diverged("the weights are", step));
    let architecture = &state.network.architecture;
    storage.publish(
        &names::optimizer_state(step),
        &native::encode(&architecture.parameters(), |index| state.velocity(index), metadata)?,
    )?;
    storage.publish(
        &names::checkpoint(step),
        &native::encode(&architecture.slots(), |index| state.network.slot(index), metadata)?,
    )?;
    journal::append(storage, &Event::Saved { step })?;
    storage.flush()?;
    log::info!("saved {} (epoch {})", names::checkpoint(step), format_epoch(metadata.epoch));
    Ok(())
}

fn delete_optimizer_states_except(storage: &dyn Storage, kept_steps: &[Step]) -> Result<()> {
    for step in names::optimizer_steps(storage)? {
        if !kept_steps.contains(&step) {
            storage.delete(&names::optimizer_state(step))?;
        }
    }
    Ok(())
}

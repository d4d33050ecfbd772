//! Writing checkpoints on another thread, in an order that a crash cannot spoil.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow, ensure};
use dawnwatch_storage::{SharedStorage, Storage};

use super::learner::DeviceState;
use super::meter::diverged;
use super::retention::{Pruner, Retention};
use crate::checkpoint::native::{self, Metadata};
use crate::config::format_epoch;
use crate::run::journal::{self, Event};
use crate::run::names;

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
    pub fn start(storage: SharedStorage, retention: Retention, resumed_step: u64) -> Self {
        // No queue: a slow disk holds training up instead of filling the memory.
        let (snapshots, received) = sync_channel::<Snapshot>(0);
        let thread = std::thread::spawn(move || {
            let (mut previous, mut pruner) = (resumed_step, Pruner::new(retention));
            for Snapshot { state, metadata } in received {
                write(&*storage, state, &metadata)?;
                let resumable = [previous, metadata.step];
                drop_other_optimizer_states(&*storage, resumable)?;
                pruner.prune(&*storage, &metadata.run_id)?;
                previous = metadata.step;
            }
            Ok(())
        });
        Self { snapshots, thread: Some(thread) }
    }

    pub fn save(&mut self, snapshot: Snapshot) -> Result<()> {
        self.snapshots.send(snapshot).or_else(|_| join(self.thread.take()))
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
    thread.map_or(Ok(()), |thread| thread.join().unwrap_or_else(|_| Err(anyhow!("the checkpoint writer crashed"))))
}

/// The optimiser's state goes first, so that any checkpoint in sight can be resumed from.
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

fn drop_other_optimizer_states(storage: &dyn Storage, keep: [u64; 2]) -> Result<()> {
    let mut others = names::optimizer_steps(storage)?.into_iter().filter(|step| !keep.contains(step));
    others.try_for_each(|step| storage.delete(&names::optimizer_state(step)))
}

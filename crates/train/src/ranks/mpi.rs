//! The few MPI calls that training needs.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::Share;
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use super::place::Ranks;
use crate::compute::gpu_sharing;

static IS_JOINED: AtomicBool = AtomicBool::new(false);

/// Dropping a `Universe` waits for all ranks, which after an error would be for ever.
pub struct World(ManuallyDrop<Universe>);

fn share(communicator: &SimpleCommunicator) -> Share {
    Share { index: communicator.rank() as usize, count: communicator.size() as usize }
}

/// A hash of the cores that the launcher has bound this process to.
fn allowed_cores() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
    xxhash_rust::xxh3::xxh3_64(line.as_bytes())
}

impl World {
    pub fn join(launched: usize) -> Result<(Self, Ranks)> {
        // The steps are taken on a thread of the kernels' pool.
        let (universe, threading) =
            mpi::initialize_with_threading(Threading::Serialized).context("MPI has been started already")?;
        let universe = ManuallyDrop::new(universe);
        let world = SimpleCommunicator::world();
        IS_JOINED.store(true, Ordering::SeqCst);
        ensure!(threading >= Threading::Serialized, "this MPI library lacks MPI_THREAD_SERIALIZED; use another build");
        ensure!(
            share(&world).count == launched,
            "{launched} processes were started, but MPI joins {}. Use the mpirun of the MPI that this was built with, \
             or `srun --mpi=pmix`",
            world.size()
        );
        let host = world.split_shared(world.rank());
        let gather = |own: u64| {
            let mut all = vec![0; host.size() as usize];
            host.all_gather_into(&own, &mut all[..]);
            all
        };
        let index = share(&host).index;
        let sharing_cores = Share::among_equals(&gather(allowed_cores()), index).count;
        let gpus = gpu_sharing(index, gather);
        Ok((Self(universe), Ranks { job: share(&world), host: share(&host), gpus, sharing_cores }))
    }

    pub fn leave(self) {
        IS_JOINED.store(false, Ordering::SeqCst);
        drop(ManuallyDrop::into_inner(self.0));
    }
}

/// Ends all ranks, if this is one: the others would wait for it.
pub fn abort(status: u8) {
    if IS_JOINED.load(Ordering::SeqCst) {
        SimpleCommunicator::world().abort(status.into());
    }
}

pub fn broadcast(bytes: &mut [u8]) {
    SimpleCommunicator::world().process_at_rank(0).broadcast_into(bytes);
}

pub fn sum(values: &[f32], sums: &mut [f32]) {
    SimpleCommunicator::world().all_reduce_into(values, sums, SystemOperation::sum());
}

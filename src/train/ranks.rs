//! The processes of a job that `mpirun` or `srun` has started.
//!
//! Every rank has to make the same calls in the same order.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(not(feature = "mpi"))]
#[path = "ranks/without_mpi.rs"]
mod mpi;

use anyhow::Result;
use bytemuck::Pod;

pub use mpi::abort;

use crate::config::Share;

/// Open MPI's; that of MPICH, Intel MPI and Slurm's PMI-2; MVAPICH's; and `srun`'s. Not `SLURM_NTASKS`, which the
/// one process of a batch script has too.
const SIZE_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// How many processes a launcher has started, if several.
pub fn launched() -> Option<usize> {
    SIZE_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.trim().parse().ok()).filter(|&count| count > 1)
}

#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    pub job: Share,
    /// Among the ranks on this host.
    pub host: Share,
    /// How many of them, with this one, may run on just the same cores.
    on_these_cores: usize,
}

/// Only to be left when all went well: leaving waits for the other ranks.
pub struct Membership {
    pub ranks: Ranks,
    world: Option<mpi::World>,
}

impl Membership {
    pub const ALONE: Self = Self { ranks: Ranks::ALONE, world: None };

    pub fn join() -> Result<Self> {
        let Some(count) = launched() else { return Ok(Self::ALONE) };
        let (world, ranks) = mpi::World::join(count)?;
        Ok(Self { ranks, world: Some(world) })
    }

    pub fn leave(self) {
        if let Some(world) = self.world {
            world.leave();
        }
    }
}

impl Ranks {
    pub const ALONE: Self = Self { job: Share::WHOLE, host: Share::WHOLE, on_these_cores: 1 };

    pub fn are_several(self) -> bool {
        self.job.count > 1
    }

    /// This rank's part of the cores, if it has to share them.
    pub fn threads(self) -> Option<usize> {
        let cores = std::thread::available_parallelism().ok().filter(|_| self.on_these_cores > 1)?;
        Some((cores.get() / self.on_these_cores).max(1))
    }

    /// The one rank that touches the model directory.
    pub fn is_leader(self) -> bool {
        self.job.index == 0
    }

    /// Gives every rank the leader's values.
    pub fn broadcast<T: Pod>(self, values: &mut [T]) {
        if self.are_several() {
            mpi::broadcast(bytemuck::cast_slice_mut(values));
        }
    }

    /// The sums of all ranks' values, for which `space` may be used.
    pub fn sum<'a>(self, values: &'a [f32], space: &'a mut Vec<f32>) -> &'a [f32] {
        if !self.are_several() {
            return values;
        }
        space.resize(values.len(), 0.0);
        mpi::sum(values, space);
        space
    }

    /// For each question, whether any rank says yes.
    pub fn any<const N: usize>(self, answers: [bool; N]) -> [bool; N] {
        let (answers, mut space) = (answers.map(f32::from), Vec::new());
        let sums = self.sum(&answers, &mut space);
        std::array::from_fn(|index| sums[index] > 0.0)
    }
}

//! The processes of a job that `mpirun` or `srun` has started.
//!
//! Every rank has to make the same calls in the same order.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(not(feature = "mpi"))]
#[path = "ranks/without_mpi.rs"]
mod mpi;
mod place;

use anyhow::Result;
use bytemuck::Pod;

pub use mpi::abort;
pub use place::Ranks;

/// Set by Open MPI; by MPICH, Intel MPI and Slurm's PMI-2; by MVAPICH; and by `srun`. `SLURM_NTASKS` is left out,
/// because the one process of a batch script has it too.
const SIZE_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// How many processes a launcher has started, if several.
pub fn launched() -> Option<usize> {
    let count: usize = SIZE_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.trim().parse().ok())?;
    (count > 1).then_some(count)
}

/// This process's place in an MPI job. Leave it only after success, because leaving waits for the other ranks.
pub struct MpiJob {
    pub ranks: Ranks,
    world: Option<mpi::World>,
}

impl MpiJob {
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
    /// Gives every rank the leader's values.
    pub fn broadcast<T: Pod>(self, values: &mut [T]) {
        if self.are_several() {
            mpi::broadcast(bytemuck::cast_slice_mut(values));
        }
    }

    /// The sums of all ranks' values, which may be put in `buffer`.
    pub fn sum<'a>(self, values: &'a [f32], buffer: &'a mut Vec<f32>) -> &'a [f32] {
        if !self.are_several() {
            return values;
        }
        buffer.resize(values.len(), 0.0);
        mpi::sum(values, buffer);
        buffer
    }

    /// For each flag, whether it is set on any rank.
    pub fn any<const N: usize>(self, flags: [bool; N]) -> [bool; N] {
        let counts = flags.map(f32::from);
        let mut buffer = Vec::new();
        let sums = self.sum(&counts, &mut buffer);
        std::array::from_fn(|index| sums[index] > 0.0)
    }
}

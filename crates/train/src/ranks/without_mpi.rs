//! In a build without MPI there is no job to join, and so never a second rank.

use anyhow::{Result, bail};

use super::place::Ranks;

pub enum World {}

impl World {
    pub fn join(launched: usize) -> Result<(Self, Ranks)> {
        bail!(
            "mpirun or srun has started {launched} processes, but this build lacks MPI, so each would train alone. \
             Rebuild with `cargo build --release --features mpi`, or give --distribution_strategy off if they are \
             separate runs"
        )
    }

    pub fn leave(self) {}
}

pub fn abort(_: u8) {}

pub fn broadcast(_: &mut [u8]) {
    unreachable!("several ranks need a `World`")
}

pub fn sum(_: &[f32], _: &mut [f32]) {
    unreachable!("several ranks need a `World`")
}

//! Devices and fused operations.

mod device;
mod failure;
mod gpu;
mod graph;
pub mod ops;
mod stock;
#[cfg(test)]
mod tests;
mod tuned;

pub use dawnwatch_kernels::{
    ConvShape, GlobalPool, Nonlinearity, Parameters, SgdStep, UnitShape, Window, on_this_thread,
};
pub use device::{Compute, read_back};
pub use failure::DeviceFailure;
#[cfg(feature = "mpi")]
pub use gpu::gpu_sharing;
pub use graph::BurnNetwork;
pub use tuned::{add_on_the_host, copy_on_the_host};

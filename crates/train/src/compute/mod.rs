//! Devices and fused operations.

mod device;
mod failure;
mod gpu;
mod graph;
pub mod ops;
mod scoring;
mod stock;
#[cfg(test)]
mod tests;
mod tuned;

pub use dawnwatch_kernels::{Parameters, SgdStep};
pub use device::{Compute, read_back, size_thread_pool};
#[cfg(feature = "mpi")]
pub use gpu::gpu_sharing;
pub use scoring::scoring_device;
pub use tuned::{add_on_the_host, copy_on_the_host};

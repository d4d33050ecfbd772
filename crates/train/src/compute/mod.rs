//! Devices and fused operations.

mod device;
mod failure;
mod gpu;
mod graph;
pub mod ops;
mod scoring;
mod step;
mod stock;
#[cfg(test)]
mod tests;
mod tuned;

pub use dawnwatch_kernels::{Parameters, SgdStep};
pub use device::{Compute, size_thread_pool};
pub use failure::read_back;
#[cfg(feature = "mpi")]
pub use gpu::gpu_sharing;
pub use scoring::scoring_device;
pub use step::{Statistics, StepResult, TrainingUnit};
pub use tuned::{add_on_the_host, copy_on_the_host};

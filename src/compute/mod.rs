//! Devices and fused operations.

mod cpu;
mod device;
mod gpu;
pub mod ops;
mod shape;
mod stock;
#[cfg(test)]
mod tests;
mod tuned;

pub use cpu::parallel::on_this_thread;
pub use device::{Compute, read_back};
pub use shape::{ConvShape, SgdStep, Summary, UnitShape, Window};
pub use tuned::{add_on_the_host, copy_on_the_host};

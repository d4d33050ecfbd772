//! Channels-last CPU kernels on plain slices. This is the only crate in the workspace with `unsafe` code.
//!
//! Every safe function here, private ones too, is safe for any argument: a wrong length or shape
//! panics. Sizes are checked once, when a view from `matrix` is made, so the inner loops check nothing.
//!
//! Every sum is taken in an order fixed by the shapes and the thread count, never by which
//! thread ran first, so that a resumed run repeats an uninterrupted one bit for bit.

// Indexed loops over fixed-size arrays are what lets the compiler keep them in registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod arena;
mod bf16;
mod buffer;
mod bytes;
mod channel_sums;
mod conv;
mod direct;
mod epilogue;
mod gemm;
pub mod inference;
mod lookahead;
mod matrix;
mod norm;
mod panels;
mod parallel;
mod patches;
mod planes;
mod points;
mod pool;
mod rounded;
mod scratch;
mod sgd;
mod shape;
mod slabs;
mod tape;
mod tasks;
#[cfg(test)]
mod tests;
mod tiles;
mod transforms;
mod valgrind;
mod winograd;

pub use bf16::{Precision, has_bf16};
pub use buffer::{Buffer, release_freed, release_spare};
pub use conv::Algorithm;
pub use matrix::WriteMode;
pub use parallel::on_this_thread;
pub use sgd::{SgdStep, sgd_update};
pub use shape::{ConvShape, GlobalPool, Nonlinearity, UnitShape, Window};
pub use simd::instruction_set;
pub use tape::{Activation, LARGE_OUTPUT, Parameters, Tape, Unit, UnitOutput};
pub use tasks::{BackwardPass, InputGradient};

//! Channels-last CPU kernels on plain slices: the only `unsafe` code in the crate.
//!
//! Every sum is taken in an order fixed by the shapes and the thread count, never by which
//! thread ran first, so that a resumed run repeats an uninterrupted one bit for bit.

// Indexed loops over fixed-size arrays are what lets the compiler keep them in registers.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod arena;
pub mod buffer;
pub mod conv;
mod direct;
mod finish;
mod gemm;
mod norm;
pub mod parallel;
pub mod pool;
pub mod sgd;
pub mod shape;
pub mod tape;
mod tiles;
mod transforms;
mod winograd;

pub use simd::instruction_set;

//! `checkpoint::naming` of `crates/models`, and the two files of `crates/core` that it uses. They are included by path,
//! because depending on those crates would build the kernels and the clients for buckets with every fuzzer.

#![cfg(not(test))]

extern crate self as dawnwatch_core;

#[path = "../crates/models/src/checkpoint/naming/mod.rs"]
pub mod naming;

#[path = "../crates/core/src/config"]
pub mod config {
    mod layout;
    mod model_name;

    pub use layout::*;
    pub use model_name::*;

    /// The real one would bring the rest of `config` with it.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum WeightSet {
        Raw,
        Ema,
    }
}

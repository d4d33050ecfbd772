//! The root package's `checkpoint::naming`, and the two files of `config` that it uses. They are included by
//! path, because depending on that package would build Burn.

#![cfg(not(test))]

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

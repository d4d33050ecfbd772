//! From a checkpoint's files to a network's weights and its configuration.
//!
//! `dawnwatch_formats` parses the bytes, `naming` recognises the network, and `weights` puts the two together.
//! For any other network than a ResNet, `recipe` says how Python builds it, and `binding` takes its tensors by name.
//! `sidecar` reads what is recorded beside the weights.

pub mod adapter;
pub mod architecture;
pub mod binding;
pub mod embedded;
mod files;
pub mod hub;
mod kind;
mod location;
pub mod logits;
mod naming;
pub mod native;
pub mod parts;
mod recipe;
pub mod sharded;
pub mod sidecar;
pub mod tensors;
pub mod weights;
mod widening;

pub use dawnwatch_formats::FormatError;
pub use files::{MAX_BYTES, folder_of};
pub use kind::Kind;
pub use location::{ADAPTERS, Location, WEIGHTS_IN_A_FOLDER};
pub use recipe::{NetworkRecipe, entries};

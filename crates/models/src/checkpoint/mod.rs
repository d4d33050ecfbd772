//! From a checkpoint's files to a network's weights and its configuration.
//!
//! `dawnwatch_formats` parses the bytes, `naming` recognises the network, and `weights` puts the two together.
//! For any other network than a ResNet, `recipe` says how Python builds it, and `binding` takes its tensors by name.
//! `sidecar` reads what is recorded beside the weights.

pub mod architecture;
pub mod binding;
pub mod embedded;
pub mod hub;
mod location;
mod naming;
pub mod native;
pub mod parts;
mod recipe;
pub mod sidecar;
pub mod tensors;
pub mod weights;
mod widening;

pub use dawnwatch_formats::FormatError;
pub use location::{Location, WEIGHTS_IN_A_FOLDER};

pub use recipe::{NetworkRecipe, entries};

use dawnwatch_core::config::Preprocessing;

/// The largest checkpoint that is read.
pub const MAX_BYTES: u64 = 8 << 30;

/// The folder in a relative path: empty, or ending in `/`.
pub fn folder_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    TensorFlow,
    Onnx,
    Tflite,
    Keras,
    /// safetensors, or a file from `torch.save`.
    Tensors,
}

impl Kind {
    pub fn of(name: &str) -> Self {
        match name.rsplit('.').next().map(str::to_lowercase).as_deref() {
            Some("index") => Self::TensorFlow,
            Some("onnx") => Self::Onnx,
            Some("tflite") => Self::Tflite,
            Some("keras" | "h5") => Self::Keras,
            _ => Self::Tensors,
        }
    }

    /// Whether it holds a graph, which can be run but not trained or exported.
    pub fn is_graph(self) -> bool {
        matches!(self, Self::Onnx | Self::Tflite)
    }

    /// What its framework does when nothing says otherwise.
    pub fn usual_preprocessing(self) -> Preprocessing {
        match self {
            Self::TensorFlow => Preprocessing::TPU,
            Self::Keras => Preprocessing::KERAS,
            Self::Onnx | Self::Tflite | Self::Tensors => Preprocessing::TORCHVISION,
        }
    }
}

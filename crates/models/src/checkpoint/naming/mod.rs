//! Recognising a network from its tensors' names and shapes.

pub mod prefixes;
pub mod pytorch;
mod recognised;
pub mod tensorflow;

pub use recognised::{OTHER_NETWORKS, QUANTIZER, RecognisedNetwork, fake_quantized, missing, no_such_weights};

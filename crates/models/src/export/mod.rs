//! A checkpoint, or a mean of several, as a model that other programs run.

pub mod best_and_final;
mod config;
mod described;
mod format;
mod model;
mod onnx;
mod tflite;

pub use format::Format;
pub use model::{About, Described, Export, Ingredient, Network};

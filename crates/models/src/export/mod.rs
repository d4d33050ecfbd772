//! A checkpoint as a model that other programs run.

pub mod best_and_final;
mod config;
mod format;
mod onnx;
mod tflite;

pub use config::config;
pub use format::{Format, encode};

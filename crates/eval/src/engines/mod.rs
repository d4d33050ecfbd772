//! The kinds of model that a checkpoint can hold, and what runs each.

mod batch_limit;
pub mod described;
mod ending;
mod frozen;
mod gpu_check;
mod graph;
pub mod mean;
mod model;
mod onnx;
mod output;
mod timed;
mod trial;

pub use frozen::Beginnings;
pub use graph::{Planner, Plans};
pub use model::Model;
pub use onnx::Onnx;
pub use timed::TimedClassifier;

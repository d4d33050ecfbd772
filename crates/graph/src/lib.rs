//! One typed graph for every classifier that dawnwatch scores.
//!
//! | Step | Where | How often |
//! |---|---|---|
//! | A file becomes a [`Graph`] and a list of weights. | [`onnx`], [`tflite`] | each checkpoint |
//! | Passes rewrite the graph. They never see a weight's values. | [`passes`] | once for a run and size |
//! | The order of work and the life of each buffer are fixed. | [`Plan`] | once for a run and size |
//! | The constants are computed from the weights, and packed. | [`Network`] | each checkpoint |
//!
//! A graph describes one *item*, which is one image unless a file fixes its batch. Executors run any number of
//! items, which lie one after another in every tensor. Tensors are flat: each operation says how it reads its
//! inputs, so a reshape is no operation at all.

mod compute;
mod cuts;
mod graph;
mod network;
pub mod onnx;
pub mod passes;
mod plan;
#[cfg(test)]
mod tests;
pub mod tflite;
mod view;

pub use cuts::Cut;
pub use dawnwatch_kernels::Precision;
pub use dawnwatch_kernels::inference::{
    Arithmetic, AttentionShape, Convolution, Function, HeadPlace, Layer, Pooling, ProductShape, Reduction, Sliding,
};
pub use graph::{Graph, Id, Node, Op, Shape};
pub use network::Network;
pub use plan::{Plan, TooLarge, Weight, Weights};
pub use view::View;

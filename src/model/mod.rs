//! Architectures as data, their weights, and the networks that run them.

mod architecture;
mod inference;
mod initial;
mod network;
mod resnet;
mod weights;
mod whitening;

pub use architecture::{Architecture, Padding, WindowSpec};
pub use network::Network;
pub use weights::{Folded, HostTensor, NamedTensors, Role, TensorSpec, Weights};

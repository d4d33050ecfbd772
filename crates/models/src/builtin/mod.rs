//! The networks that dawnwatch trains: their architectures as data, and their weights.

mod architecture;
mod inference;
mod initial;
mod resnet;
mod weights;
mod whitening;
mod wiring;

pub use architecture::{Architecture, Padding, WindowSpec};
pub use weights::{Folded, HostTensor, NamedTensors, Role, TensorSpec, Weights};
pub use wiring::{Layers, Wiring};

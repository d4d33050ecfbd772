//! Architectures as data, their weights, and the networks that run them.

mod architecture;
mod frozen;
mod network;
mod resnet;
mod weights;
mod whitening;

pub use architecture::Architecture;
pub use frozen::FrozenNetwork;
pub use network::Network;
pub use weights::{HostTensor, NamedTensors, Role, Slot, Weights};

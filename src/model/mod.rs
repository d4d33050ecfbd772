//! Architectures as data, their weights, and the Burn module that runs them.

mod architecture;
mod frozen;
mod network;
mod resnet;
mod weights;

pub use architecture::Architecture;
pub use frozen::FrozenNetwork;
pub use network::{Network, Update};
pub use weights::{HostTensor, NamedTensors, Weights};

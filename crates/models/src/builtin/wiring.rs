//! One walk through a network's units, which training, scoring and the exports each give a meaning.

use dawnwatch_kernels::GlobalPool;

/// Runs units by their index.
pub trait Layers {
    type Value: Clone;

    fn unit(&mut self, index: usize, input: Self::Value, residual: Option<Self::Value>) -> Self::Value;
}

/// How units are connected. Each is run once.
pub trait Wiring {
    fn run<L: Layers>(&self, layers: &mut L, images: L::Value) -> L::Value;

    fn summary(&self) -> GlobalPool;
}

//! The fused operations that networks are made of, on `[batch, height, width, channels]` tensors.

use burn::tensor::{Gradients, Tensor};
use dawnwatch_kernels::{Algorithm, GlobalPool, Parameters, SgdStep, UnitShape, Window};

use super::{Compute, stock, tuned};
use crate::config::Kernels;

/// A unit's part in a training step.
pub struct TrainingUnit {
    pub shape: UnitShape,
    /// The kernel is flat, in the order of [`super::ConvShape`].
    pub parameters: Parameters<Tensor<1>>,
    /// Units that do not learn must come first.
    pub learns: bool,
}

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

/// What a training step finds for one unit.
pub struct UnitResult {
    /// Of the convolution's output over the batch.
    pub mean: Tensor<1>,
    /// Biased.
    pub variance: Tensor<1>,
    /// `None` unless the unit learns.
    pub gradients: Option<Parameters<Tensor<1>>>,
}

pub struct StepResult {
    /// In the order of the units' indices.
    pub units: Vec<UnitResult>,
    /// For the head's own parameters.
    pub head_gradients: Gradients,
}

/// A step's forward and backward passes. `head` is given the images' features, tracked and in f32,
/// and returns the loss.
pub fn differentiate(
    compute: &Compute,
    wiring: &impl Wiring,
    units: &[TrainingUnit],
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
) -> StepResult {
    match compute.kernels {
        Kernels::Tuned => tuned::differentiate(wiring, units, images, head),
        Kernels::Stock => stock::differentiate(wiring, units, compute.narrowed(images), head),
    }
}

/// `[batch, channels]`, in f32.
pub fn global_pool(kernels: Kernels, features: Tensor<4>, summary: GlobalPool) -> Tensor<2> {
    match kernels {
        Kernels::Tuned => tuned::global_pool(features, summary),
        Kernels::Stock => stock::global_pool(features, summary),
    }
}

/// On the CPU.
pub fn max_pool(input: Tensor<4>, window: Window) -> Tensor<4> {
    tuned::max_pool(input, window)
}

/// The new weights and the new velocity.
pub fn sgd_update(
    kernels: Kernels,
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    match kernels {
        Kernels::Tuned => tuned::sgd_update(weights, velocity, gradient, step),
        Kernels::Stock => stock::sgd_update(weights, velocity, gradient, step),
    }
}

/// A unit whose batch norm is folded into fixed weights and a bias, prepared once for many batches.
pub struct FrozenUnit {
    weights: Tensor<1>,
    bias: Tensor<1>,
    shape: UnitShape,
    /// What the weights are packed for; `None` for stock operations.
    algorithm: Option<Algorithm>,
}

impl FrozenUnit {
    /// The batch in `shape` is the usual one; any other works too.
    pub fn new(compute: &Compute, weights: Vec<f32>, bias: Vec<f32>, shape: UnitShape) -> Self {
        let algorithm = (compute.kernels == Kernels::Tuned).then(|| Algorithm::for_scoring(&shape.conv));
        let weights = match algorithm {
            Some(algorithm) => tuned::flat(algorithm.pack(&shape.conv, &weights)),
            None => compute.narrowed(compute.flat(weights)),
        };
        Self { weights, bias: compute.narrowed(compute.flat(bias)), shape, algorithm }
    }

    pub fn apply(&self, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        let mut shape = self.shape;
        shape.conv.batch = input.dims()[0];
        let weights = self.weights.clone();
        let bias = self.bias.clone();
        match self.algorithm {
            Some(algorithm) => tuned::frozen_unit(algorithm, input, weights, bias, residual, shape),
            None => stock::frozen_unit(input, weights, bias, residual, shape),
        }
    }
}

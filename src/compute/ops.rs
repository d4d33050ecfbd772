//! The fused operations that networks are made of, on `[batch, height, width, channels]` tensors.

use burn::tensor::Tensor;
use dawnwatch_kernels::conv::Algorithm;
use dawnwatch_kernels::shape::{ConvShape, SgdStep, Summary, UnitShape, Window};

use super::{Compute, stock, tuned};
use crate::config::Kernels;

/// A unit's part in a training step.
pub struct TrainingUnit {
    pub shape: UnitShape,
    /// The kernel, flat in the order of [`ConvShape`], gamma and beta.
    pub parameters: [Tensor<1>; 3],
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

    fn summary(&self) -> Summary;
}

/// What a training step finds for one unit.
#[derive(Default)]
pub struct UnitResult {
    /// The batch's mean and its biased variance.
    pub moments: Vec<Tensor<1>>,
    /// One for each parameter, if the unit learns.
    pub gradients: Vec<Tensor<1>>,
}

/// A step's way forward and back. `head` is given the images' features, tracked and in f32, and
/// returns what is to be minimised. Also returns the gradients, for `head`'s own parameters.
pub fn differentiate(
    compute: &Compute,
    (wiring, units): (&impl Wiring, &[TrainingUnit]),
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
) -> (Vec<UnitResult>, burn::tensor::Gradients) {
    match compute.kernels {
        Kernels::Tuned => tuned::differentiate((wiring, units), images, head),
        Kernels::Stock => stock::differentiate((wiring, units), compute.narrowed(images), head),
    }
}

/// `[batch, channels]`, in f32.
pub fn summarise(kernels: Kernels, features: Tensor<4>, summary: Summary) -> Tensor<2> {
    match kernels {
        Kernels::Tuned => tuned::summarise(features, summary),
        Kernels::Stock => stock::summarise(features, summary),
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
        let shape = UnitShape { conv: ConvShape { batch: input.dims()[0], ..self.shape.conv }, ..self.shape };
        let parameters = [self.weights.clone(), self.bias.clone()];
        match self.algorithm {
            Some(algorithm) => tuned::frozen_unit(algorithm, input, parameters, residual, shape),
            None => stock::frozen_unit(input, parameters, residual, shape),
        }
    }
}

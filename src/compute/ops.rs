//! The fused operations that networks are made of, on `[batch, height, width, channels]` tensors.

use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::cpu::conv::Algorithm;
use super::cpu::pool::MaxPool;
use super::shape::{Activation, ConvShape, SgdStep, Window};
use super::stock;
use super::tuned::{DifferentiableOps, PlainOps, Residual};
use crate::config::Kernels;

/// A convolution's weights, flat in the order of [`ConvShape`], and its batch norm's.
pub struct UnitWeights {
    pub kernel: Tensor<1>,
    pub gamma: Tensor<1>,
    pub beta: Tensor<1>,
}

pub struct UnitOutput {
    pub output: Tensor<4>,
    pub mean: Tensor<1>,
    /// Biased, as the batch was normalised with it.
    pub variance: Tensor<1>,
}

fn operand(residual: Option<Tensor<4>>) -> Residual<Dispatch> {
    residual.map_or(Residual::Absent, |tensor| Residual::Added(tensor.into_dispatch()))
}

/// Convolution, batch norm by the batch's own statistics, residual and ReLU.
pub fn conv_norm(
    kernels: Kernels,
    input: Tensor<4>,
    weights: UnitWeights,
    residual: Option<Tensor<4>>,
    shape: ConvShape,
    activation: Activation,
) -> UnitOutput {
    if kernels == Kernels::Stock {
        return stock::conv_norm(input, weights, residual, shape, activation);
    }
    let (output, mean, variance) = <Dispatch as DifferentiableOps>::conv_norm(
        input.into_dispatch(),
        weights.kernel.into_dispatch(),
        weights.gamma.into_dispatch(),
        weights.beta.into_dispatch(),
        operand(residual),
        shape,
        activation,
    );
    UnitOutput {
        output: Tensor::from_dispatch(output),
        mean: Tensor::from_dispatch(mean),
        variance: Tensor::from_dispatch(variance),
    }
}

pub fn max_pool(kernels: Kernels, input: Tensor<4>, window: Window) -> Tensor<4> {
    if kernels == Kernels::Stock {
        return stock::max_pool(input, window);
    }
    let pool = MaxPool { input: input.dims(), window };
    Tensor::from_dispatch(<Dispatch as DifferentiableOps>::max_pool(input.into_dispatch(), pool))
}

/// The new weights and the new velocity.
pub fn sgd_update(
    kernels: Kernels,
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    if kernels == Kernels::Stock {
        return stock::sgd_update(weights, velocity, gradient, step);
    }
    let [weights, velocity, gradient] = [weights, velocity, gradient].map(Tensor::into_dispatch);
    let (weights, velocity) = <Dispatch as PlainOps>::sgd_update(weights, velocity, gradient, step);
    (Tensor::from_dispatch(weights), Tensor::from_dispatch(velocity))
}

/// A convolution with fixed weights and a bias, prepared once for many batches.
pub struct FrozenConv {
    weights: Tensor<1>,
    bias: Tensor<1>,
    shape: ConvShape,
    relu: bool,
    /// What the weights are packed for; `None` for stock operations.
    algorithm: Option<Algorithm>,
}

impl FrozenConv {
    /// `shape.batch` is the usual batch size; any other works too.
    pub fn new(kernels: Kernels, weights: Tensor<1>, bias: Tensor<1>, shape: ConvShape, relu: bool) -> Self {
        let algorithm = (kernels == Kernels::Tuned).then(|| Algorithm::for_scoring(&shape));
        let weights = match algorithm {
            Some(algorithm) => {
                Tensor::from_dispatch(<Dispatch as PlainOps>::pack_weights(weights.into_dispatch(), shape, algorithm))
            }
            None => weights,
        };
        Self { weights, bias, shape, relu, algorithm }
    }

    pub fn apply(&self, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        let shape = ConvShape { batch: input.dims()[0], ..self.shape };
        let (weights, bias) = (self.weights.clone(), self.bias.clone());
        let Some(algorithm) = self.algorithm else {
            return stock::conv_bias(input, (weights, bias), residual, shape, self.relu);
        };
        Tensor::from_dispatch(<Dispatch as PlainOps>::packed_conv(
            input.into_dispatch(),
            weights.into_dispatch(),
            bias.into_dispatch(),
            operand(residual),
            shape,
            algorithm,
            self.relu,
        ))
    }
}

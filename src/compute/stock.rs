//! The operations in Burn's own terms: what GPUs run, and what the CPU kernels are tested against.

use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{Tensor, activation, module};

use super::ops::{UnitOutput, UnitWeights};
use super::shape::{Activation, ConvShape, SgdStep, Window};

fn channels_first(tensor: Tensor<4>) -> Tensor<4> {
    tensor.permute([0, 3, 1, 2])
}

fn channels_last(tensor: Tensor<4>) -> Tensor<4> {
    tensor.permute([0, 2, 3, 1])
}

fn convolve(input: Tensor<4>, weights: Tensor<1>, bias: Option<Tensor<1>>, shape: &ConvShape) -> Tensor<4> {
    let Window { stride, padding, .. } = shape.window;
    let options = ConvOptions::new_with_padding([stride; 2], padding, [1; 2], shape.groups);
    let weights = weights.reshape(shape.weight_dims()).permute([3, 2, 0, 1]);
    module::conv2d(channels_first(input), weights, bias, options)
}

fn activate(values: Tensor<4>, residual: Option<Tensor<4>>, relu: bool) -> Tensor<4> {
    let values = match residual {
        Some(residual) => channels_last(values) + residual,
        None => channels_last(values),
    };
    if relu { activation::relu(values) } else { values }
}

pub fn conv_norm(
    input: Tensor<4>,
    weights: UnitWeights,
    residual: Option<Tensor<4>>,
    shape: ConvShape,
    Activation { epsilon, relu }: Activation,
) -> UnitOutput {
    let convolved = convolve(input, weights.kernel, None, &shape);
    let normalized = module::batch_norm_train(convolved, weights.gamma, weights.beta, epsilon.into());
    let output = activate(normalized.output, residual, relu);
    UnitOutput { output, mean: normalized.mean, variance: normalized.variance }
}

pub fn conv_bias(
    input: Tensor<4>,
    (weights, bias): (Tensor<1>, Tensor<1>),
    residual: Option<Tensor<4>>,
    shape: ConvShape,
    relu: bool,
) -> Tensor<4> {
    activate(convolve(input, weights, Some(bias), &shape), residual, relu)
}

pub fn max_pool(input: Tensor<4>, window: Window) -> Tensor<4> {
    let options =
        MaxPoolOptions::new([window.size; 2]).with_stride([window.stride; 2]).with_padding_pairs(window.padding);
    channels_last(module::max_pool2d(channels_first(input), options))
}

pub fn sgd_update(
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    let gradient = gradient + weights.clone() * step.weight_decay;
    let velocity = velocity * step.momentum + gradient.clone();
    let direction = if step.nesterov { gradient + velocity.clone() * step.momentum } else { velocity.clone() };
    (weights - direction * step.rate, velocity)
}

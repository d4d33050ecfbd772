//! The operations in Burn's own terms: what GPUs run, and what the CPU kernels are tested against.

use std::collections::BTreeMap;

use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{FloatDType, Gradients, Tensor, activation, module};
use dawnwatch_kernels::{ConvShape, GlobalPool, Nonlinearity, Parameters, SgdStep, Window};
use dawnwatch_models::builtin::{Layers, Wiring};

use super::step::{Statistics, StepResult, TrainingUnit};

fn channels_first(tensor: Tensor<4>) -> Tensor<4> {
    tensor.permute([0, 3, 1, 2])
}

fn channels_last(tensor: Tensor<4>) -> Tensor<4> {
    tensor.permute([0, 2, 3, 1])
}

/// The input is channels-last, and the output channels-first.
fn convolve(input: Tensor<4>, weights: Tensor<1>, shape: &ConvShape) -> Tensor<4> {
    let Window { stride, padding, .. } = shape.window;
    let options = ConvOptions::new_with_padding([stride; 2], padding, [1; 2], shape.groups);
    let weights = weights.reshape(shape.weight_dims()).permute([3, 2, 0, 1]);
    module::conv2d(channels_first(input), weights, None, options)
}

/// On channels-first values.
fn max_pool(values: Tensor<4>, window: Option<Window>) -> Tensor<4> {
    let Some(Window { size, stride, padding }) = window else { return values };
    module::max_pool2d(values, MaxPoolOptions::new([size; 2]).with_stride([stride; 2]).with_padding_pairs(padding))
}

fn apply(nonlinearity: Nonlinearity, values: Tensor<4>) -> Tensor<4> {
    match nonlinearity {
        Nonlinearity::Identity => values,
        Nonlinearity::Relu => activation::relu(values),
        Nonlinearity::Gelu => activation::gelu(values),
    }
}

fn global_pool(features: Tensor<4>, summary: GlobalPool) -> Tensor<2> {
    let [batch, height, width, channels] = features.dims();
    let pixels = features.cast(FloatDType::F32).reshape([batch, height * width, channels]);
    let summarised = match summary {
        GlobalPool::Max => pixels.max_dim(1),
        GlobalPool::Average => pixels.mean_dim(1),
    };
    summarised.reshape([batch, channels])
}

/// Runs units under Burn's autodiff.
struct AutodiffLayers<'a> {
    units: &'a [TrainingUnit],
    parameters: Vec<Parameters<Tensor<1>>>,
    statistics: BTreeMap<usize, Statistics>,
    /// The indices of the units that have run.
    order: Vec<usize>,
}

impl Layers for AutodiffLayers<'_> {
    type Value = Tensor<4>;

    /// In the input's type, except for batch norm, whose sums need f32.
    fn unit(&mut self, index: usize, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        let Parameters { kernel, gamma, beta } = self.parameters[index].clone();
        let shape = &self.units[index].shape;
        let dtype = input.dtype();
        let [early_pool, late_pool] = if shape.pools_first { [shape.pool, None] } else { [None, shape.pool] };
        let convolved = max_pool(convolve(input, kernel.cast(dtype), &shape.conv), early_pool);
        let normalized = module::batch_norm_train(convolved.cast(FloatDType::F32), gamma, beta, shape.epsilon.into());
        let statistics = Statistics { mean: normalized.mean.inner(), variance: normalized.variance.inner() };
        self.statistics.insert(index, statistics);
        self.order.push(index);
        let mut values = channels_last(max_pool(normalized.output.cast(dtype), late_pool));
        if let Some(residual) = residual {
            values = values + residual;
        }
        apply(shape.nonlinearity, values)
    }
}

pub fn differentiate(
    wiring: &impl Wiring,
    units: &[TrainingUnit],
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
    mut take_gradients: impl FnMut(usize, Parameters<Tensor<1>>),
) -> StepResult {
    let tracked =
        |unit: &TrainingUnit| unit.parameters.clone().map(|values| values.autodiff().set_require_grad(unit.learns));
    let parameters = units.iter().map(tracked).collect();
    let mut layers = AutodiffLayers { units, parameters, statistics: BTreeMap::new(), order: Vec::new() };
    let last = wiring.run(&mut layers, images.autodiff());
    let mut gradients = head(global_pool(last, wiring.summary())).backward();
    for &index in layers.order.iter().rev() {
        if let Some(found) = remove_gradients(&layers.parameters[index], &mut gradients) {
            take_gradients(index, found);
        }
    }
    StepResult { statistics: layers.statistics.into_values().collect(), head_gradients: gradients }
}

fn remove_gradients(parameters: &Parameters<Tensor<1>>, gradients: &mut Gradients) -> Option<Parameters<Tensor<1>>> {
    Some(Parameters {
        kernel: parameters.kernel.grad_remove(gradients)?,
        gamma: parameters.gamma.grad_remove(gradients)?,
        beta: parameters.beta.grad_remove(gradients)?,
    })
}

pub fn sgd_update(
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    let gradient = match step.relative_to_filters {
        Some(filters) => gradient * ((weights.clone() * weights.clone()).sum() / filters as f32).clamp_min(1.0),
        None => gradient,
    };
    let gradient = gradient + weights.clone() * step.weight_decay;
    let velocity = velocity * step.momentum + gradient.clone();
    let direction = if step.nesterov { gradient + velocity.clone() * step.momentum } else { velocity.clone() };
    (weights - direction * step.rate, velocity)
}

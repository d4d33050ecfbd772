//! The operations in Burn's own terms: what GPUs run, and what the CPU kernels are tested against.

use std::collections::BTreeMap;

use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{FloatDType, Gradients, Tensor, activation, module};
use dawnwatch_kernels::{ConvShape, GlobalPool, Parameters, SgdStep, UnitShape, Window};

use super::ops::{Layers, StepResult, TrainingUnit, UnitResult, Wiring};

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

/// The residual, the ReLU and the pool. `values` is channels-first, and the output channels-last.
fn activate(values: Tensor<4>, residual: Option<Tensor<4>>, shape: &UnitShape) -> Tensor<4> {
    let values = match residual {
        Some(residual) => channels_last(values) + residual,
        None => channels_last(values),
    };
    let values = if shape.relu { activation::relu(values) } else { values };
    let Some(Window { size, stride, padding }) = shape.pool else { return values };
    let options = MaxPoolOptions::new([size; 2]).with_stride([stride; 2]).with_padding_pairs(padding);
    channels_last(module::max_pool2d(channels_first(values), options))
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
    results: BTreeMap<usize, UnitResult>,
}

impl Layers for AutodiffLayers<'_> {
    type Value = Tensor<4>;

    /// In the input's type, except for batch norm, whose sums need f32.
    fn unit(&mut self, index: usize, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        let Parameters { kernel, gamma, beta } = self.parameters[index].clone();
        let shape = &self.units[index].shape;
        let dtype = input.dtype();
        let convolved = convolve(input, kernel.cast(dtype), &shape.conv).cast(FloatDType::F32);
        let normalized = module::batch_norm_train(convolved, gamma, beta, shape.epsilon.into());
        let result =
            UnitResult { mean: normalized.mean.inner(), variance: normalized.variance.inner(), gradients: None };
        self.results.insert(index, result);
        activate(normalized.output.cast(dtype), residual, shape)
    }
}

pub fn differentiate(
    wiring: &impl Wiring,
    units: &[TrainingUnit],
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
) -> StepResult {
    let tracked =
        |unit: &TrainingUnit| unit.parameters.clone().map(|values| values.autodiff().set_require_grad(unit.learns));
    let mut layers =
        AutodiffLayers { units, parameters: units.iter().map(tracked).collect(), results: BTreeMap::new() };
    let last = wiring.run(&mut layers, images.autodiff());
    let mut gradients = head(global_pool(last, wiring.summary())).backward();
    for (&index, result) in &mut layers.results {
        result.gradients = take_gradients(&layers.parameters[index], &mut gradients);
    }
    StepResult { units: layers.results.into_values().collect(), head_gradients: gradients }
}

fn take_gradients(parameters: &Parameters<Tensor<1>>, gradients: &mut Gradients) -> Option<Parameters<Tensor<1>>> {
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
    let gradient = gradient + weights.clone() * step.weight_decay;
    let velocity = velocity * step.momentum + gradient.clone();
    let direction = if step.nesterov { gradient + velocity.clone() * step.momentum } else { velocity.clone() };
    (weights - direction * step.rate, velocity)
}

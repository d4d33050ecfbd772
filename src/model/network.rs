//! The Burn module that trains any [`Architecture`].

use anyhow::Result;
use burn::module::{Module, Param};
use burn::tensor::{Gradients, Tensor};

use super::architecture::{Architecture, Layers, Sliding, Unit};
use super::weights::{Role, Weights};
use crate::compute::ops::{self, UnitWeights};
use crate::compute::{Activation, Compute, read_back};
use crate::config::Kernels;

/// Every tensor is flat, in the order and layout of [`Weights`], so that optimisers and
/// checkpoints treat them all alike.
#[derive(Module, Debug)]
pub struct Network {
    parameters: Vec<Param<Tensor<1>>>,
    statistics: Vec<Tensor<1>>,
    #[module(skip)]
    architecture: Architecture,
    #[module(skip)]
    kernels: Kernels,
}

/// One parameter on its way through the optimiser.
pub struct Update {
    pub values: Tensor<1>,
    pub gradient: Tensor<1>,
    /// False for batch norm's parameters, which weight decay leaves alone.
    pub decays: bool,
}

impl Network {
    pub fn new(weights: Weights, compute: &Compute) -> Self {
        let parameter = |values| Param::from_tensor(compute.flat(values).autodiff());
        Self {
            parameters: weights.parameters.into_iter().map(parameter).collect(),
            statistics: weights.statistics.into_iter().map(|values| compute.flat(values)).collect(),
            architecture: weights.architecture,
            kernels: compute.kernels,
        }
    }

    pub fn weights(&self) -> Result<Weights> {
        Ok(Weights {
            architecture: self.architecture.clone(),
            parameters: self.parameters.iter().map(|p| read_back(p.val().inner())).collect::<Result<_>>()?,
            statistics: self.statistics.iter().cloned().map(read_back).collect::<Result<_>>()?,
        })
    }

    /// The logits of a training batch. Running statistics keep `decay` of their old value.
    pub fn forward(&mut self, images: Tensor<4>, decay: f32) -> Tensor<2> {
        let Self { parameters, statistics, architecture, kernels } = self;
        let mut layers = Training { parameters, statistics, kernels: *kernels, epsilon: architecture.epsilon, decay };
        let features = architecture.run(&mut layers, images.autodiff());
        let [weights, bias] = [2, 1].map(|from_end| parameters[parameters.len() - from_end].val());
        classify(features, weights, bias)
    }

    /// Replaces each parameter with what `step` makes of it, in order.
    pub fn update(&mut self, mut gradients: Gradients, mut step: impl FnMut(Update) -> Tensor<1>) {
        let slots = self.architecture.parameters();
        let updated = std::mem::take(&mut self.parameters).into_iter().zip(slots).map(|(parameter, slot)| {
            parameter.map(|values| {
                let gradient = values.grad_remove(&mut gradients).expect("every parameter reaches the loss");
                let decays = !matches!(slot.role, Role::Gamma | Role::Beta);
                step(Update { values: values.inner(), gradient, decays }).autodiff().require_grad()
            })
        });
        self.parameters = updated.collect();
    }
}

/// The average pool and the linear layer.
pub(super) fn classify(features: Tensor<4>, weights: Tensor<1>, bias: Tensor<1>) -> Tensor<2> {
    let ([batch, height, width, channels], [classes]) = (features.dims(), bias.dims());
    let pooled = features.reshape([batch, height * width, channels]).mean_dim(1).reshape([batch, channels]);
    pooled.matmul(weights.reshape([channels, classes])) + bias.reshape([1, classes])
}

struct Training<'a> {
    parameters: &'a [Param<Tensor<1>>],
    statistics: &'a mut [Tensor<1>],
    kernels: Kernels,
    epsilon: f32,
    decay: f32,
}

impl Layers for Training<'_> {
    type Value = Tensor<4>;

    fn unit(&mut self, index: usize, unit: &Unit, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        let [kernel, gamma, beta] = [0, 1, 2].map(|part| self.parameters[3 * index + part].val());
        let shape = unit.over(input.dims());
        let activation = Activation { epsilon: self.epsilon, relu: unit.relu };
        let weights = UnitWeights { kernel, gamma, beta };
        let result = ops::conv_norm(self.kernels, input, weights, residual, shape, activation);

        // As in PyTorch, the running variance is the unbiased one.
        let pixels = shape.output_pixels() as f32;
        let batch = [(result.mean, 1.0), (result.variance, pixels / (pixels - 1.0))];
        for (running, (value, correction)) in self.statistics[2 * index..].iter_mut().zip(batch) {
            *running = running.clone() * self.decay + value.inner() * ((1.0 - self.decay) * correction);
        }
        result.output
    }

    fn pool(&mut self, window: Sliding, input: Tensor<4>) -> Tensor<4> {
        let window = window.over(input.dims());
        ops::max_pool(self.kernels, input, window)
    }
}

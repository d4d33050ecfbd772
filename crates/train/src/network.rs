//! Any [`Architecture`] on a device, in training.

use anyhow::Result;
use burn::tensor::Tensor;
use dawnwatch_core::config::ImageSize;
use dawnwatch_models::builtin::{Architecture, Weights};

use crate::compute::{Compute, Parameters, Statistics, StepResult, TrainingUnit, ops, read_back};

/// Every tensor is flat and in f32, in the order and layout of [`Weights`], so that optimisers and
/// checkpoints treat them all alike. A clone shares their memory until either changes.
#[derive(Clone)]
pub struct Network {
    pub architecture: Architecture,
    pub parameters: Vec<Tensor<1>>,
    pub statistics: Vec<Tensor<1>>,
    compute: Compute,
}

impl Network {
    pub fn new(weights: Weights, compute: &Compute) -> Self {
        let on_device = |values: Vec<Vec<f32>>| values.into_iter().map(|values| compute.flat(values)).collect();
        Self {
            parameters: on_device(weights.parameters),
            statistics: on_device(weights.statistics),
            architecture: weights.architecture,
            compute: compute.clone(),
        }
    }

    /// By its index in [`Architecture::slots`].
    pub fn slot(&self, index: usize) -> Result<Vec<f32>> {
        let tensor = self.parameters.get(index).unwrap_or_else(|| &self.statistics[index - self.parameters.len()]);
        read_back(tensor.clone())
    }

    pub fn is_finite(&self) -> Result<bool> {
        for tensor in self.parameters.iter().chain(&self.statistics) {
            if !read_back(tensor.clone())?.iter().all(|value| value.is_finite()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives `take_gradient` the index of each parameter that learns, and the gradient of a batch's loss, always in the
    /// same order. `loss` is given the logits. Running statistics keep `decay` of their old value.
    pub fn differentiate(
        &mut self,
        images: Tensor<4>,
        decay: f32,
        loss: impl FnOnce(Tensor<2>) -> Tensor<1>,
        mut take_gradient: impl FnMut(usize, Tensor<1>),
    ) {
        let [batch, size, ..] = images.dims();
        let units = self.training_units(batch, size);
        let classifier = self.parameters.last_chunk::<2>().expect("the classifier's parameters come last");
        let [weights, bias] = classifier.clone().map(|values| values.autodiff().require_grad());
        let head = |features: Tensor<2>| {
            let [_, channels] = features.dims();
            let [classes] = bias.dims();
            loss(features.matmul(weights.clone().reshape([channels, classes])) + bias.clone().reshape([1, classes]))
        };
        let take_unit = |unit: usize, Parameters { kernel, gamma, beta }| {
            take_gradient(3 * unit, kernel);
            if !self.architecture.pools_first {
                take_gradient(3 * unit + 1, gamma);
            }
            take_gradient(3 * unit + 2, beta);
        };
        let StepResult { statistics, mut head_gradients } =
            ops::differentiate(&self.compute, &self.architecture, &units, images, head, take_unit);
        for (index, parameter) in (3 * units.len()..).zip([weights, bias]) {
            take_gradient(
                index,
                parameter.grad_remove(&mut head_gradients).expect("the loss depends on the classifier"),
            );
        }

        let (running, _) = self.statistics.as_chunks_mut();
        for ((found, unit), [running_mean, running_variance]) in statistics.into_iter().zip(&units).zip(running) {
            let Statistics { mean, variance } = found;
            // As in PyTorch, the running variance is the unbiased one.
            let pixels = unit.shape.normalised_pixels() as f32;
            let correction = pixels / (pixels - 1.0);
            *running_mean = running_mean.clone() * decay + mean * (1.0 - decay);
            *running_variance = running_variance.clone() * decay + variance * ((1.0 - decay) * correction);
        }
    }

    fn training_units(&self, batch: usize, size: usize) -> Vec<TrainingUnit> {
        let (parameters, _classifier) = self.parameters.as_chunks::<3>();
        let mut units = Vec::new();
        for (index, shape) in self.architecture.shapes(batch, ImageSize::square(size)).into_iter().enumerate() {
            let [kernel, gamma, beta] = parameters[index].clone();
            let learns = self.architecture.learns(index);
            units.push(TrainingUnit { shape, parameters: Parameters { kernel, gamma, beta }, learns });
        }
        units
    }
}

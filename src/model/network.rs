//! Any [`Architecture`] on a device, in training.

use anyhow::Result;
use burn::tensor::Tensor;

use super::architecture::Architecture;
use super::weights::Weights;
use crate::compute::ops::{self, TrainingUnit};
use crate::compute::{Compute, read_back};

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
        read_back(self.parameters.get(index).unwrap_or_else(|| &self.statistics[index - self.parameters.len()]).clone())
    }

    pub fn is_finite(&self) -> Result<bool> {
        let mut tensors = self.parameters.iter().chain(&self.statistics);
        tensors.try_fold(true, |so_far, tensor| {
            Ok(so_far && read_back(tensor.clone())?.iter().all(|value| value.is_finite()))
        })
    }

    /// Each parameter's gradient of what `loss` makes of a batch's logits, if it learns. Running
    /// statistics keep `decay` of their old value.
    pub fn gradients(
        &mut self,
        images: Tensor<4>,
        decay: f32,
        loss: impl FnOnce(Tensor<2>) -> Tensor<1>,
    ) -> Vec<Option<Tensor<1>>> {
        let [batch, size, ..] = images.dims();
        let (of_units, of_head) = self.parameters.as_chunks::<3>();
        let units: Vec<_> = (self.architecture.shapes(batch, size).into_iter().zip(of_units).enumerate())
            .map(|(index, (shape, parameters))| TrainingUnit {
                shape,
                parameters: parameters.clone(),
                learns: self.architecture.learns(index),
            })
            .collect();
        let classifier = [0, 1].map(|part| of_head[part].clone().autodiff().require_grad());
        let head = |features| loss(classify(features, classifier.clone()));
        let (results, mut of_head) = ops::differentiate(&self.compute, (&self.architecture, &units), images, head);

        let mut gradients = Vec::new();
        for ((result, unit), running) in results.into_iter().zip(&units).zip(self.statistics.chunks_mut(2)) {
            // As in PyTorch, the running variance is the unbiased one.
            let pixels = unit.shape.conv.output_pixels() as f32;
            for ((running, value), correction) in
                running.iter_mut().zip(result.moments).zip([1.0, pixels / (pixels - 1.0)])
            {
                *running = running.clone() * decay + value * ((1.0 - decay) * correction);
            }
            gradients.extend(result.gradients.into_iter().map(Some).chain(std::iter::repeat(None)).take(3));
        }
        gradients.extend(classifier.map(|values| values.grad_remove(&mut of_head)));
        gradients
    }
}

pub(super) fn classify(features: Tensor<2>, [weights, bias]: [Tensor<1>; 2]) -> Tensor<2> {
    let ([_, channels], [classes]) = (features.dims(), bias.dims());
    features.matmul(weights.reshape([channels, classes])) + bias.reshape([1, classes])
}

//! A network made ready for scoring: batch norm folded into the weights, and the weights packed.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::architecture::{Architecture, Layers, Sliding, Unit};
use super::network::classify;
use super::weights::Weights;
use crate::compute::Compute;
use crate::compute::ops::{self, FrozenConv};
use crate::config::Kernels;

pub struct FrozenNetwork {
    architecture: Architecture,
    convolutions: Vec<FrozenConv>,
    classifier: [Tensor<1>; 2],
    kernels: Kernels,
}

impl FrozenNetwork {
    /// For images of exactly `size`, in batches of about `batch`.
    pub fn new(weights: Weights, compute: &Compute, batch: usize, size: usize) -> Self {
        let Weights { architecture, mut parameters, statistics } = weights;
        let head = parameters.len() - 2;
        let classifier = [head, head + 1].map(|index| compute.flat(std::mem::take(&mut parameters[index])));
        let convolutions = (parameters[..head].par_chunks_mut(3).zip(statistics.par_chunks(2)))
            .zip(architecture.shapes(batch, size).into_par_iter().zip(&architecture.units))
            .map(|((parameters, statistics), (shape, unit))| {
                let mut kernel = std::mem::take(&mut parameters[0]);
                let (gamma, beta, mean, variance) = (&parameters[1], &parameters[2], &statistics[0], &statistics[1]);
                let channels = 0..unit.outputs;
                let scale: Vec<f32> =
                    channels.clone().map(|c| gamma[c] / (variance[c] + architecture.epsilon).sqrt()).collect();
                for row in kernel.chunks_mut(unit.outputs) {
                    row.iter_mut().zip(&scale).for_each(|(weight, scale)| *weight *= scale);
                }
                let bias = channels.map(|c| beta[c] - mean[c] * scale[c]).collect();
                FrozenConv::new(compute.kernels, compute.flat(kernel), compute.flat(bias), shape, unit.relu)
            })
            .collect();
        Self { architecture, convolutions, classifier, kernels: compute.kernels }
    }

    pub fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let [weights, bias] = self.classifier.clone();
        classify(self.architecture.run(&mut &*self, images), weights, bias)
    }
}

impl Layers for &FrozenNetwork {
    type Value = Tensor<4>;

    fn unit(&mut self, index: usize, _: &Unit, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        self.convolutions[index].apply(input, residual)
    }

    fn pool(&mut self, window: Sliding, input: Tensor<4>) -> Tensor<4> {
        let window = window.over(input.dims());
        ops::max_pool(self.kernels, input, window)
    }
}

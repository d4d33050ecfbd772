//! A network with its optimiser, one step at a time.

use anyhow::Result;
use burn::tensor::{Tensor, activation};
use xxhash_rust::xxh3::Xxh3;

use super::loss_scale::LossScale;
use super::optimizer::Rule;
use crate::compute::{Compute, read_back};
use crate::config::{FloatType, RunConfig};
use crate::data::Batch;
use crate::model::{Network, Slot, Weights};

/// All that a step depends on besides its number.
#[derive(Clone)]
pub struct State {
    pub weights: Weights,
    /// One for each parameter.
    pub velocities: Vec<Vec<f32>>,
}

impl State {
    pub fn at_rest(weights: Weights) -> Self {
        let velocities = weights.parameters.iter().map(|values| vec![0.0; values.len()]).collect();
        Self { weights, velocities }
    }

    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Vec<f32>> {
        self.weights.parameters.iter_mut().chain(&mut self.weights.statistics).chain(&mut self.velocities)
    }
}

/// A [`State`] that is still on the device. Taking one copies nothing.
#[derive(Clone)]
pub struct DeviceState {
    pub network: Network,
    velocities: Vec<Tensor<1>>,
}

impl DeviceState {
    pub fn velocity(&self, index: usize) -> Result<Vec<f32>> {
        read_back(self.velocities[index].clone())
    }

    pub fn to_host(&self) -> Result<State> {
        let all = |tensors: &[Tensor<1>]| tensors.iter().cloned().map(read_back).collect::<Result<_>>();
        let Network { architecture, parameters, statistics, .. } = &self.network;
        let weights =
            Weights { architecture: architecture.clone(), parameters: all(parameters)?, statistics: all(statistics)? };
        Ok(State { weights, velocities: all(&self.velocities)? })
    }

    /// Of the weights and the running statistics.
    pub fn checksum(&self) -> Result<u64> {
        let mut hash = Xxh3::new();
        for tensor in self.network.parameters.iter().chain(&self.network.statistics) {
            hash.update(bytemuck::cast_slice(&read_back(tensor.clone())?));
        }
        Ok(hash.digest())
    }
}

/// A batch, or one replica's part of it, on the device.
pub struct Lesson {
    images: Tensor<4>,
    targets: Tensor<2>,
}

impl Lesson {
    pub fn upload(Batch { size, pixels, labels }: Batch, config: &RunConfig, compute: &Compute) -> Self {
        let (classes, smoothing) = (config.data.classes, config.label_smoothing as f32);
        let mut targets = vec![smoothing / classes as f32; labels.len() * classes];
        for (row, &label) in targets.chunks_mut(classes).zip(&labels) {
            row[label] += 1.0 - smoothing;
        }
        Self {
            images: compute.upload(pixels, [labels.len(), size, size, 3]),
            targets: compute.upload(targets, [labels.len(), classes]),
        }
    }
}

/// What some images add to a step. A batch's is the sum of its parts'.
pub struct Pass {
    /// One for each parameter that learns.
    pub gradients: Vec<Option<Tensor<1>>>,
    /// The cross-entropy and the top-1 accuracy.
    pub figures: Tensor<1>,
}

pub struct Learner {
    pub state: DeviceState,
    slots: Vec<Slot>,
    scale: Option<LossScale>,
    compute: Compute,
}

impl Learner {
    pub fn new(State { weights, velocities }: State, compute: &Compute) -> Self {
        let velocities = velocities.into_iter().map(|values| compute.flat(values)).collect();
        Self {
            slots: weights.architecture.parameters(),
            state: DeviceState { network: Network::new(weights, compute), velocities },
            scale: (compute.dtype == FloatType::Fp16).then(|| LossScale::new(compute)),
            compute: compute.clone(),
        }
    }

    /// Also updates the running statistics.
    pub fn pass(&mut self, Lesson { images, targets }: Lesson, config: &RunConfig) -> Pass {
        let (batch, mut figures) = (config.batch_size as f32, None);
        let gradients = self.state.network.gradients(images, config.batch_norm_decay as f32, |logits| {
            let hits = logits.clone().inner().argmax(1).equal(targets.clone().argmax(1)).float().sum();
            let loss = (activation::log_softmax(logits, 1) * targets.autodiff()).sum() / -batch;
            figures = Some(Tensor::cat(vec![loss.clone().inner(), hits / batch], 0));
            self.scale.iter().fold(loss, |loss, scale| scale.apply(loss))
        });
        Pass { gradients, figures: figures.expect("the gradients are those of the loss") }
    }

    /// Takes the step after `steps_taken`.
    pub fn update(&mut self, mut gradients: Vec<Option<Tensor<1>>>, config: &RunConfig, steps_taken: u64) {
        let DeviceState { network, velocities } = &mut self.state;
        let overflow = self.scale.as_mut().map(|scale| scale.remove(&mut gradients));

        let rule = Rule::new(config, self.compute.kernels, config.learning_rate.after(steps_taken));
        // Taken out, so that the update finds each tensor unshared and changes it in place.
        let before = std::mem::take(&mut network.parameters).into_iter().zip(std::mem::take(velocities));
        let after = before.zip(gradients).zip(&self.slots).map(|((old, gradient), slot)| match (gradient, &overflow) {
            (None, _) => old,
            (Some(gradient), None) => rule.apply(slot, old, gradient),
            (Some(gradient), Some(overflow)) => {
                let new = rule.apply(slot, old.clone(), gradient);
                (overflow.choose(old.0, new.0), overflow.choose(old.1, new.1))
            }
        });
        (network.parameters, *velocities) = after.unzip();
    }
}

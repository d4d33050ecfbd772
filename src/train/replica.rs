//! One copy of the network with its optimiser, on one device.

use burn::tensor::{Tensor, activation};

use super::loss_scale::LossScale;
use super::optimizer::{Parameter, UpdateRule};
use super::state::{DeviceState, TrainState};
use crate::compute::Compute;
use crate::config::{FloatType, RunConfig};
use crate::data::Batch;
use crate::model::TensorSpec;
use crate::units::Step;

/// A batch, or one replica's part of it, on the device.
pub struct DeviceBatch {
    images: Tensor<4>,
    /// One-hot rows, with label smoothing.
    targets: Tensor<2>,
}

impl DeviceBatch {
    pub fn upload(batch: Batch, config: &RunConfig, compute: &Compute) -> Self {
        let Batch { size, pixels, labels } = batch;
        let classes = config.data.classes;
        let smoothing = config.label_smoothing as f32;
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

/// The result of a forward and a backward pass. A batch's is the sum of its parts'.
pub struct PassOutput {
    /// One for each parameter; `None` if it is frozen.
    pub gradients: Vec<Option<Tensor<1>>>,
    /// The cross-entropy and the top-1 accuracy.
    pub metrics: Tensor<1>,
}

pub struct Replica {
    pub state: DeviceState,
    slots: Vec<TensorSpec>,
    loss_scale: Option<LossScale>,
    compute: Compute,
}

impl Replica {
    pub fn new(state: TrainState, compute: &Compute) -> Self {
        Self {
            slots: state.weights.architecture.parameters(),
            state: DeviceState::upload(state, compute),
            loss_scale: (compute.dtype == FloatType::Fp16).then(|| LossScale::new(compute)),
            compute: compute.clone(),
        }
    }

    /// Also updates the running statistics.
    pub fn forward_backward(&mut self, batch: DeviceBatch, config: &RunConfig) -> PassOutput {
        let DeviceBatch { images, targets } = batch;
        let batch_size = config.batch_size as f32;
        let mut metrics = None;
        let gradients = self.state.network.gradients(images, config.batch_norm_decay as f32, |logits| {
            let correct = logits.clone().inner().argmax(1).equal(targets.clone().argmax(1)).float().sum();
            let loss = (activation::log_softmax(logits, 1) * targets.autodiff()).sum() / -batch_size;
            metrics = Some(Tensor::cat(vec![loss.clone().inner(), correct / batch_size], 0));
            match &self.loss_scale {
                Some(scale) => scale.apply(loss),
                None => loss,
            }
        });
        PassOutput { gradients, metrics: metrics.expect("computing the gradients computes the loss") }
    }

    /// Takes the step after `steps_taken`.
    pub fn update(&mut self, mut gradients: Vec<Option<Tensor<1>>>, config: &RunConfig, steps_taken: Step) {
        let mut overflow = None;
        if let Some(scale) = &mut self.loss_scale {
            overflow = Some(scale.unscale(&mut gradients));
        }
        let rule = UpdateRule::new(config, self.compute.kernels, config.learning_rate.after(steps_taken));

        // Taken out, so that the update finds each tensor unshared and changes it in place.
        let values = std::mem::take(&mut self.state.network.parameters);
        let velocities = std::mem::take(&mut self.state.velocities);
        let parameters = values.into_iter().zip(velocities).map(|(values, velocity)| Parameter { values, velocity });
        for ((old, gradient), slot) in parameters.zip(gradients).zip(&self.slots) {
            let new = match (gradient, &overflow) {
                (None, _) => old,
                (Some(gradient), None) => rule.apply(slot, old, gradient),
                (Some(gradient), Some(overflow)) => {
                    let updated = rule.apply(slot, old.clone(), gradient);
                    Parameter {
                        values: overflow.choose(old.values, updated.values),
                        velocity: overflow.choose(old.velocity, updated.velocity),
                    }
                }
            };
            self.state.network.parameters.push(new.values);
            self.state.velocities.push(new.velocity);
        }
    }
}

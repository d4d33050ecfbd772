//! One copy of the network with its optimiser, on one device.

use burn::tensor::{Tensor, activation};
use dawnwatch_core::config::{FloatType, RunConfig};
use dawnwatch_core::units::Step;
use dawnwatch_data::Batch;
use dawnwatch_models::builtin::TensorSpec;

use super::loss_scale::LossScale;
use super::optimizer::{Parameter, UpdateRule};
use super::state::{DeviceState, TrainState};
use crate::compute::Compute;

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

/// One of the tensors that a forward and a backward pass give. A batch's is the sum of its parts'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// The cross-entropy and the top-1 accuracy.
    Metrics,
    /// Of the parameter with this index. A frozen one has none.
    Gradient(usize),
    /// The running statistic with this index, weighted by the part's share of the batch.
    Statistic(usize),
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

    /// Gives `take` each output as soon as it is known, always in the same order.
    pub fn forward_backward(
        &mut self,
        batch: DeviceBatch,
        config: &RunConfig,
        mut take: impl FnMut(Output, Tensor<1>),
    ) {
        let DeviceBatch { images, targets } = batch;
        let batch_size = config.batch_size as f32;
        let share = images.dims()[0] as f32 / batch_size;
        let mut metrics = None;
        let loss = |logits: Tensor<2>| {
            let correct = logits.clone().inner().argmax(1).equal(targets.clone().argmax(1)).float().sum();
            let loss = (activation::log_softmax(logits, 1) * targets.autodiff()).sum() / -batch_size;
            metrics = Some(Tensor::cat(vec![loss.clone().inner(), correct / batch_size], 0));
            match &self.loss_scale {
                Some(scale) => scale.apply(loss),
                None => loss,
            }
        };
        let network = &mut self.state.network;
        let decay = config.batch_norm_decay as f32;
        network.differentiate(images, decay, loss, |index, gradient| take(Output::Gradient(index), gradient));
        take(Output::Metrics, metrics.expect("computing the gradients computes the loss"));
        for (index, running) in network.statistics.iter().cloned().enumerate() {
            take(Output::Statistic(index), if share < 1.0 { running * share } else { running });
        }
    }

    /// Takes the step after `steps_taken`, from the whole batch's outputs. Returns its metrics.
    pub fn update(&mut self, outputs: Vec<(Output, Tensor<1>)>, config: &RunConfig, steps_taken: Step) -> Tensor<1> {
        let mut metrics = None;
        let mut gradients = vec![None; self.slots.len()];
        for (output, tensor) in outputs {
            match output {
                Output::Metrics => metrics = Some(tensor),
                Output::Gradient(index) => gradients[index] = Some(tensor),
                Output::Statistic(index) => self.state.network.statistics[index] = tensor,
            }
        }
        self.update_parameters(gradients, config, steps_taken);
        metrics.expect("every pass gives its metrics")
    }

    fn update_parameters(&mut self, mut gradients: Vec<Option<Tensor<1>>>, config: &RunConfig, steps_taken: Step) {
        let overflow = self.loss_scale.as_mut().map(|scale| scale.unscale(&mut gradients));
        let rule = UpdateRule::new(config, &self.compute, config.learning_rate.after(steps_taken));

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

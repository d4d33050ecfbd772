//! A network with its optimiser, one step at a time.

use anyhow::Result;
use burn::tensor::{Tensor, activation};

use super::loss_scale::LossScale;
use super::optimizer::Rule;
use crate::compute::{Compute, read_back};
use crate::config::{FloatType, RunConfig};
use crate::data::Batch;
use crate::model::{Network, Slot, Weights};

/// All that a step depends on besides its number.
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
}

/// A batch on the device.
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

    /// Takes the step after `steps_taken`. Returns the batch's mean cross-entropy, still on the device.
    pub fn step(&mut self, Lesson { images, targets }: Lesson, config: &RunConfig, steps_taken: u64) -> Tensor<1> {
        let (DeviceState { network, velocities }, mut loss) = (&mut self.state, None);
        let mut gradients = network.gradients(images, config.batch_norm_decay as f32, |logits| {
            let images = logits.dims()[0] as f32;
            let mean = (activation::log_softmax(logits, 1) * targets.autodiff()).sum() / -images;
            loss = Some(mean.clone().inner());
            self.scale.iter().fold(mean, |loss, scale| scale.apply(loss))
        });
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
        loss.expect("the gradients are those of the loss")
    }
}

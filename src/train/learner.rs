//! A network with its optimiser, one step at a time.

use anyhow::Result;
use burn::tensor::{Tensor, activation};

use crate::compute::{Compute, SgdStep, ops, read_back};
use crate::config::RunConfig;
use crate::data::Batch;
use crate::model::{Network, Update, Weights};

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

pub struct Learner {
    network: Network,
    velocities: Vec<Tensor<1>>,
    compute: Compute,
    classes: usize,
    label_smoothing: f32,
    batch_norm_decay: f32,
    sgd: SgdStep,
}

impl Learner {
    pub fn new(State { weights, velocities }: State, config: &RunConfig, compute: &Compute) -> Self {
        Self {
            classes: weights.architecture.classes,
            network: Network::new(weights, compute),
            velocities: velocities.into_iter().map(|values| compute.flat(values)).collect(),
            compute: compute.clone(),
            label_smoothing: config.label_smoothing as f32,
            batch_norm_decay: config.batch_norm_decay as f32,
            sgd: SgdStep {
                rate: 0.0,
                momentum: config.momentum as f32,
                nesterov: config.nesterov,
                weight_decay: config.weight_decay as f32,
            },
        }
    }

    /// Returns the batch's mean cross-entropy, still on the device.
    pub fn step(&mut self, Batch { size, pixels, labels }: Batch, rate: f64) -> Tensor<1> {
        let images = self.compute.tensor(pixels, [labels.len(), size, size, 3]);
        let logits = self.network.forward(images, self.batch_norm_decay);
        let loss = (activation::log_softmax(logits, 1) * self.targets(&labels)).sum() / -(labels.len() as f32);
        let gradients = loss.backward();

        let (kernels, sgd) = (self.compute.kernels, SgdStep { rate: rate as f32, ..self.sgd });
        // Taken out, so that the update finds each velocity unshared and changes it in place.
        let mut before = std::mem::take(&mut self.velocities).into_iter();
        self.network.update(gradients, |Update { values, gradient, decays }| {
            let velocity = before.next().expect("one velocity for each parameter");
            let sgd = if decays { sgd } else { SgdStep { weight_decay: 0.0, ..sgd } };
            let (values, velocity) = ops::sgd_update(kernels, values, velocity, gradient, sgd);
            self.velocities.push(velocity);
            values
        });
        loss.inner()
    }

    fn targets(&self, labels: &[usize]) -> Tensor<2> {
        let mut targets = vec![self.label_smoothing / self.classes as f32; labels.len() * self.classes];
        for (row, &label) in targets.chunks_mut(self.classes).zip(labels) {
            row[label] += 1.0 - self.label_smoothing;
        }
        self.compute.tensor(targets, [labels.len(), self.classes]).autodiff()
    }

    pub fn state(&self) -> Result<State> {
        let velocities = self.velocities.iter().cloned().map(read_back).collect::<Result<_>>()?;
        Ok(State { weights: self.network.weights()?, velocities })
    }
}

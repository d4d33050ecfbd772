//! What a gradient does to a parameter.

use burn::tensor::Tensor;

use crate::compute::{SgdStep, ops};
use crate::config::{Kernels, Optimizer, RunConfig};
use crate::model::{Role, Slot};

/// Under Muon, the rates of what it leaves to SGD, as multiples of its own.
const SHIFT_RATE: f32 = 256.0;
const CLASSIFIER_RATE: f32 = 1.0 / 16.0;
/// Jordan's polynomial, which takes singular values towards one.
const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 3;

/// A parameter and its velocity.
pub type Moving = (Tensor<1>, Tensor<1>);

#[derive(Clone, Copy)]
pub struct Rule {
    optimizer: Optimizer,
    kernels: Kernels,
    sgd: SgdStep,
}

impl Rule {
    pub fn new(config: &RunConfig, kernels: Kernels, rate: f64) -> Self {
        let [rate, momentum, weight_decay] = [rate, config.momentum, config.weight_decay].map(|value| value as f32);
        Self {
            optimizer: config.optimizer,
            kernels,
            sgd: SgdStep { rate, momentum, nesterov: config.nesterov, weight_decay },
        }
    }

    pub fn apply(self, slot: &Slot, (values, velocity): Moving, gradient: Tensor<1>) -> Moving {
        let mut step = self.sgd;
        if matches!(slot.role, Role::Gamma | Role::Beta) {
            step.weight_decay = 0.0;
        }
        if self.optimizer == Optimizer::Muon {
            match slot.role {
                Role::Kernel => return muon((values, velocity), gradient, slot.shape[0], step),
                Role::Gamma => {}
                Role::Beta => step.rate *= SHIFT_RATE,
                _ => step.rate *= CLASSIFIER_RATE,
            }
        }
        ops::sgd_update(self.kernels, values, velocity, gradient, step)
    }
}

/// Moves a kernel, held at a fixed norm, along its momentum made nearly orthogonal.
fn muon((values, velocity): Moving, gradient: Tensor<1>, outputs: usize, step: SgdStep) -> Moving {
    let len = values.dims()[0];
    let velocity = velocity * step.momentum + gradient.clone();
    let direction = if step.nesterov { gradient + velocity.clone() * step.momentum } else { velocity.clone() };
    let direction = direction.reshape([len / outputs, outputs]);

    // Iterating on the Gram matrix touches the large matrix twice, not twice an iteration.
    let (identity, [a, b, c]) = (Tensor::<2>::eye(outputs, &direction.device()), NEWTON_SCHULZ);
    let gram = direction.clone().transpose().matmul(direction.clone());
    let squared_norm = (gram.clone() * identity.clone()).sum().reshape([1, 1]) + 1e-20;
    let polynomial = |gram: &Tensor<2>| identity.clone() * a + gram.clone() * b + gram.clone().matmul(gram.clone()) * c;
    let mut gram = gram / squared_norm.clone();
    let mut factor = polynomial(&gram);
    let mut product = factor.clone() * (squared_norm.sqrt().recip() * step.rate);
    for _ in 1..ITERATIONS {
        gram = factor.clone().matmul(gram).matmul(factor);
        factor = polynomial(&gram);
        product = product.matmul(factor.clone());
    }
    let norm = ((values.clone() * values.clone()).sum() / outputs as f32 + 1e-20).sqrt();
    (values / norm - direction.matmul(product).reshape([len]), velocity)
}

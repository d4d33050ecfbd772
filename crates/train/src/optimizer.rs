//! SGD and Muon: how a gradient changes a parameter.

use burn::tensor::Tensor;
use dawnwatch_core::config::{FloatType, Kernels, Optimizer, RunConfig};
use dawnwatch_models::builtin::{Role, TensorSpec};

use crate::compute::{Compute, SgdStep, ops};

/// Under Muon, the rates of what it leaves to SGD, as multiples of its own.
const SHIFT_RATE: f32 = 256.0;
const CLASSIFIER_RATE: f32 = 1.0 / 16.0;
/// Jordan's polynomial, which takes singular values towards one.
const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
const ITERATIONS: usize = 3;

#[derive(Clone)]
pub struct Parameter {
    pub values: Tensor<1>,
    pub velocity: Tensor<1>,
}

/// The optimiser's settings for one step.
#[derive(Clone, Copy)]
pub struct UpdateRule {
    optimizer: Optimizer,
    kernels: Kernels,
    dtype: FloatType,
    sgd: SgdStep,
}

impl UpdateRule {
    pub fn new(config: &RunConfig, compute: &Compute, rate: f64) -> Self {
        let sgd = SgdStep {
            rate: rate as f32,
            momentum: config.momentum as f32,
            nesterov: config.nesterov,
            weight_decay: config.weight_decay as f32,
            relative_to_filters: None,
        };
        Self { optimizer: config.optimizer, kernels: compute.kernels, dtype: compute.dtype, sgd }
    }

    pub fn apply(self, slot: &TensorSpec, parameter: Parameter, gradient: Tensor<1>) -> Parameter {
        let mut step = self.sgd;
        if matches!(slot.role, Role::Gamma | Role::Beta) {
            step.weight_decay = 0.0;
        }
        if self.optimizer == Optimizer::RelativeSgd && slot.role == Role::Kernel {
            step.relative_to_filters = Some(slot.shape[0]);
        }
        if self.optimizer == Optimizer::Muon {
            match slot.role {
                Role::Kernel => return self.muon(parameter, gradient, slot.shape[0], step),
                Role::Gamma => {}
                Role::Beta => step.rate *= SHIFT_RATE,
                _ => step.rate *= CLASSIFIER_RATE,
            }
        }
        let (values, velocity) = ops::sgd_update(self.kernels, parameter.values, parameter.velocity, gradient, step);
        Parameter { values, velocity }
    }

    /// Moves a kernel, held at a fixed norm, along its momentum made nearly orthogonal.
    fn muon(self, parameter: Parameter, gradient: Tensor<1>, outputs: usize, step: SgdStep) -> Parameter {
        let Parameter { values, velocity } = parameter;
        let len = values.dims()[0];
        let velocity = velocity * step.momentum + gradient.clone();
        let direction = if step.nesterov { gradient + velocity.clone() * step.momentum } else { velocity.clone() };
        let direction = direction.reshape([len / outputs, outputs]);
        // Iterating on the Gram matrix touches the large matrix twice, not twice an iteration.
        let gram = ops::multiply(self.kernels, self.dtype, direction.clone(), true, direction.clone());
        let change =
            ops::multiply(self.kernels, self.dtype, direction, false, self.orthogonalising_transform(gram, step.rate));
        let norm = ((values.clone() * values.clone()).sum() / outputs as f32 + 1e-20).sqrt();
        Parameter { values: values / norm - change.reshape([len]), velocity }
    }

    /// The square matrix that makes one with this Gram matrix nearly orthogonal, and scales it by `rate`.
    fn orthogonalising_transform(self, gram: Tensor<2>, rate: f32) -> Tensor<2> {
        let [a, b, c] = NEWTON_SCHULZ;
        // A Gram matrix's singular values are squares, and bf16 would lose the small ones.
        let times = |left: &Tensor<2>, right: &Tensor<2>| {
            ops::multiply(self.kernels, FloatType::Fp32, left.clone(), false, right.clone())
        };
        let identity = Tensor::<2>::eye(gram.dims()[1], &gram.device());
        let squared_norm = (gram.clone() * identity.clone()).sum().reshape([1, 1]) + 1e-20;
        let polynomial = |gram: &Tensor<2>| identity.clone() * a + gram.clone() * b + times(gram, gram) * c;
        let mut gram = gram / squared_norm.clone();
        let mut factor = polynomial(&gram);
        let mut product = factor.clone() * (squared_norm.sqrt().recip() * rate);
        for _ in 1..ITERATIONS {
            gram = times(&times(&factor, &gram), &factor);
            factor = polynomial(&gram);
            product = times(&product, &factor);
        }
        product
    }
}

//! The fused operations that networks are trained with, on `[batch, height, width, channels]` tensors.

use burn::tensor::Tensor;
use dawnwatch_core::config::{FloatType, Kernels};
use dawnwatch_kernels::{Parameters, SgdStep};
use dawnwatch_models::builtin::Wiring;
use dawnwatch_models::device::precision;

use super::device::Compute;
use super::step::{StepResult, TrainingUnit};
use super::{stock, tuned};

/// A step's forward and backward passes. `head` is given the images' features, tracked and in f32, and returns the loss.
/// `take_gradients` is given the index and the gradients of each unit that learns, from the last that ran to the first.
/// On the CPU kernels, that happens while the backward pass goes on.
pub fn differentiate(
    compute: &Compute,
    wiring: &impl Wiring,
    units: &[TrainingUnit],
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
    take_gradients: impl FnMut(usize, Parameters<Tensor<1>>),
) -> StepResult {
    match compute.kernels {
        Kernels::Tuned => tuned::differentiate(precision(compute.dtype), wiring, units, images, head, take_gradients),
        Kernels::Stock => stock::differentiate(wiring, units, compute.narrowed(images), head, take_gradients),
    }
}

/// `left · right`, or with the transpose of `left`. The CPU kernels round the operands to `dtype`.
pub fn multiply(
    kernels: Kernels,
    dtype: FloatType,
    left: Tensor<2>,
    is_transposed: bool,
    right: Tensor<2>,
) -> Tensor<2> {
    match kernels {
        Kernels::Tuned => tuned::multiply(left, is_transposed, right, precision(dtype)),
        Kernels::Stock => if is_transposed { left.transpose() } else { left }.matmul(right),
    }
}

/// The new weights and the new velocity.
pub fn sgd_update(
    kernels: Kernels,
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    match kernels {
        Kernels::Tuned => tuned::sgd_update(weights, velocity, gradient, step),
        Kernels::Stock => stock::sgd_update(weights, velocity, gradient, step),
    }
}

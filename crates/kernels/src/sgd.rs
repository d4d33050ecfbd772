//! The optimiser's update in one pass over the weights.

use crate::parallel;

/// Weights in one task.
const CHUNK: usize = 32 * 1024;

/// One SGD update, as PyTorch defines it.
#[derive(Clone, Copy, Debug)]
pub struct SgdStep {
    pub rate: f32,
    pub momentum: f32,
    pub nesterov: bool,
    pub weight_decay: f32,
}

/// Panics unless the three slices are equally long.
pub fn sgd_update(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], step: SgdStep) {
    assert_eq!(velocity.len(), weights.len(), "the velocity has the wrong length");
    assert_eq!(gradient.len(), weights.len(), "the gradient has the wrong length");
    parallel::for_each_chunk_pair(weights, CHUNK, velocity, CHUNK, |task, weights, velocity| {
        let gradient = &gradient[task * CHUNK..][..weights.len()];
        vectorized!(|_| update_chunk(weights, velocity, gradient, step));
    });
}

#[inline(always)]
fn update_chunk(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], step: SgdStep) {
    for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
        let gradient = gradient + step.weight_decay * *weight;
        let next = step.momentum * *velocity + gradient;
        // A dead unit's velocity decays into subnormal numbers, which are many times slower.
        *velocity = if next.abs() < f32::MIN_POSITIVE { 0.0 } else { next };
        let direction = if step.nesterov { gradient + step.momentum * next } else { next };
        *weight -= step.rate * direction;
    }
}

//! The optimiser's update in one pass over the weights.

use super::parallel::{self, Disjoint};
use crate::shape::SgdStep;

const CHUNK: usize = 32 * 1024;

pub fn update(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], step: SgdStep) {
    let velocity = Disjoint::new(velocity);
    parallel::for_each_chunk(weights, CHUNK, |task, weights| {
        let own = task * CHUNK..task * CHUNK + weights.len();
        // SAFETY: each task has its own chunk.
        let velocity = unsafe { velocity.slice(own.clone()) };
        vectorized!(|_| update_chunk(weights, velocity, &gradient[own], step));
    });
}

#[inline(always)]
fn update_chunk(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], step: SgdStep) {
    for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
        let gradient = gradient + step.weight_decay * *weight;
        let next = step.momentum * *velocity + gradient;
        // A dead unit's velocity decays into subnormal numbers, which are many times slower.
        *velocity = if next.abs() < f32::MIN_POSITIVE { 0.0 } else { next };
        *weight -= step.rate * if step.nesterov { gradient + step.momentum * next } else { next };
    }
}

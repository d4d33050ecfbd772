//! The optimiser's update in one pass over the weights.

use crate::channel_sums::ChannelSums;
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
    /// The number of filters in the weights, if the gradient is first to be multiplied by their mean squared norm.
    /// That factor is at least one.
    pub relative_to_filters: Option<usize>,
}

/// Panics unless the three slices are equally long.
pub fn sgd_update(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], step: SgdStep) {
    assert_eq!(velocity.len(), weights.len(), "the velocity has the wrong length");
    assert_eq!(gradient.len(), weights.len(), "the gradient has the wrong length");
    let factor = step.relative_to_filters.map_or(1.0, |filters| (squared_norm(weights) / filters as f32).max(1.0));
    parallel::for_each_chunk_pair(weights, CHUNK, velocity, CHUNK, |task, weights, velocity| {
        let gradient = &gradient[task * CHUNK..][..weights.len()];
        vectorized!(|_| update_chunk(weights, velocity, gradient, factor, step));
    });
}

fn squared_norm(values: &[f32]) -> f32 {
    let mut sums = ChannelSums::new(1);
    sums.add_moments(values);
    sums.of_channel(0)[1] as f32
}

#[inline(always)]
fn update_chunk(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], factor: f32, step: SgdStep) {
    for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
        let gradient = gradient * factor + step.weight_decay * *weight;
        let next = step.momentum * *velocity + gradient;
        // A dead unit's velocity decays into subnormal numbers, which are many times slower.
        *velocity = if next.abs() < f32::MIN_POSITIVE { 0.0 } else { next };
        let direction = if step.nesterov { gradient + step.momentum * next } else { next };
        *weight -= step.rate * direction;
    }
}

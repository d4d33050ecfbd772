//! Proving a graph: with random weights that it was not traced with, it must give the logits that Python got.
//!
//! The weights and the pixels come from a formula, so a probe is small however large its network is.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::{ImageSize, InputShape};
use dawnwatch_data::snapshot::MAX_VALUES;
use dawnwatch_models::checkpoint::MAX_BYTES;
use dawnwatch_models::checkpoint::binding::Slots;
use dawnwatch_models::device::Device;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::engines::graph::Planner;
use crate::engines::onnx::Onnx;

const WEIGHT_SEED: u32 = 2;
const PIXEL_SEED: u32 = 3;
const MAX_IMAGES: usize = 16;
/// As a share of the largest logit. Sums in another order differ by about a hundredth of this.
const TOLERANCE: f32 = 2e-4;

/// The middle and the half width of random values.
type Range = (f32, f32);

/// The serialised names are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    images: usize,
    #[serde(default = "rgb_channels")]
    pub channels: usize,
    pixels: Range,
    /// For each slot.
    weights: Vec<Range>,
    /// Where each slot's values start in the formula's sequence. Without this, they follow one another.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    starts: Vec<u32>,
    logits: Vec<f32>,
}

fn rgb_channels() -> usize {
    InputShape::RGB_CHANNELS
}

/// The same formula is in `random_values.py`, and stored probes depend on it.
fn noise(seed: u32, start: usize, count: usize, (middle, half_width): Range) -> Vec<f32> {
    let value = |index: usize| {
        let mut bits = (index as u32).wrapping_add(seed.wrapping_mul(0x9e37_79b9));
        for multiplier in [0x7feb_352d, 0x846c_a68b] {
            bits = (bits ^ (bits >> 16)).wrapping_mul(multiplier);
        }
        middle + half_width * ((bits >> 8) as f32 / (1 << 23) as f32 - 1.0)
    };
    (start..start + count).into_par_iter().map(value).collect()
}

impl Probe {
    pub fn check(&self, graph: &[u8], slots: &Slots, size: ImageSize) -> Result<()> {
        let shape = InputShape { size, channels: self.channels };
        let is_sound = (1..=MAX_VALUES).contains(&shape.len())
            && self.weights.len() == slots.slots.len()
            && (1..=MAX_IMAGES).contains(&self.images);
        ensure!(is_sound && slots.count() as u64 <= MAX_BYTES / 2, "its probe is not of this network");
        let mut weights = Vec::new();
        let mut next = 0;
        for (index, (slot, &range)) in slots.slots.iter().zip(&self.weights).enumerate() {
            let start = self.starts.get(index).map_or(next, |&start| start as usize);
            weights.push(noise(WEIGHT_SEED, start, slot.count(), range));
            next += slot.count();
        }
        let pixels = noise(PIXEL_SEED, 0, self.images * shape.len(), self.pixels);
        let mut planner = Planner::new(&Device::CPU, self.images);
        let run = || {
            let network = Onnx::with_weights(graph, weights, self.channels)?.into_unconverted(&mut planner, shape)?;
            network.classifier.logits(pixels, shape.batch_dims(self.images))
        };
        let logits = run().context("its graph fails the probe")?;
        ensure!(logits.len() == self.logits.len(), "its graph gives another number of logits than PyTorch does");
        let largest = self.logits.iter().fold(f32::MIN_POSITIVE, |largest, logit| largest.max(logit.abs()));
        let differences = logits.iter().zip(&self.logits).map(|(ours, theirs)| (ours - theirs).abs() / largest);
        let worst = differences.max_by(f32::total_cmp).unwrap_or(0.0);
        ensure!(
            worst <= TOLERANCE,
            "its graph fails the probe, with logits that differ from PyTorch's by {worst:.1e} of the largest"
        );
        Ok(())
    }
}

//! Trying a network on made-up images, for what its graph does not show.

use anyhow::Result;
use dawnwatch_core::config::InputShape;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// As a share of the largest output. A GPU may round one image differently in another batch.
const TOLERANCE: f32 = 1e-3;

/// Values from `low` to `high`.
pub fn noise(shape: InputShape, (low, high): (f32, f32)) -> Vec<f32> {
    let share = |index: usize| (xxh3_64_with_seed(&index.to_le_bytes(), high.to_bits().into()) % 256) as f32 / 255.0;
    (0..shape.len()).map(|index| low + (high - low) * share(index)).collect()
}

/// Whether an image's outputs depend on the others in its batch. `run` is given two images.
pub fn mixes_images(shape: InputShape, run: impl Fn(Vec<f32>) -> Result<Vec<f32>>) -> Result<bool> {
    let beside = |range| -> Result<Vec<f32>> {
        let mut outputs = run([noise(shape, (-1.0, 2.0)), noise(shape, range)].concat())?;
        outputs.truncate(outputs.len() / 2);
        Ok(outputs)
    };
    let first = beside((-1.0, 1.0))?;
    let largest = first.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    let differs = |other: Vec<f32>| first.iter().zip(other).any(|(a, b)| (a - b).abs() > TOLERANCE * largest);
    // A network that draws random numbers differs even from itself.
    Ok(differs(beside((-20.0, 255.0))?) && !differs(beside((-1.0, 1.0))?))
}

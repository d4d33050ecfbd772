//! From a classifier's first output to logits.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::InputShape;
use rten::Value;

use super::ending::Ending;
use super::trial::noise;
use crate::classifier::{Batching, Classifier, ComputedBy};

const WANTED: &str = "its first output must be floats, one for each image and class";
/// How far from one the sum of probabilities may be, after rounding to 16 bits.
const SUM_TOLERANCE: f32 = 2e-3;
/// The pixels of the images that an output is tried on: normalised, in bytes, and dark.
const TRIAL_RANGES: [(f32, f32); 3] = [(-2.0, 2.0), (0.0, 255.0), (-8.0, 0.0)];

/// What the output's numbers are.
#[derive(Clone, Copy)]
enum Scale {
    /// Or the logarithms of probabilities, which serve as well.
    Logits,
    /// They sum to one.
    Probabilities,
    Sigmoids,
}

/// The numbers for each of `images`.
pub fn rows(output: Value, images: usize) -> Result<Vec<f32>> {
    fn of_rank<const RANK: usize>(output: &Value) -> Option<(Vec<usize>, Vec<f32>)> {
        let (shape, values) = output.clone().into_shape_vec::<f32, RANK>().ok()?;
        Some((shape.to_vec(), values))
    }
    let ranks = [of_rank::<2>, of_rank::<4>, of_rank::<1>, of_rank::<3>, of_rank::<0>];
    let (shape, values) = ranks.into_iter().find_map(|read| read(&output)).context(WANTED)?;
    check_shape(&shape, images)?;
    Ok(values)
}

/// Axes of length one, as pooling leaves them, do not count.
pub fn check_shape(shape: &[usize], images: usize) -> Result<()> {
    let extents: Vec<usize> = shape.iter().copied().filter(|&extent| extent != 1).collect();
    let of_one_image = if images == 1 { Some(&extents[..]) } else { extents.strip_prefix(&[images]) };
    ensure!(of_one_image.is_some_and(|extents| extents.len() <= 1), "{WANTED}, but it has shape {shape:?}");
    ensure!(!shape.contains(&0), "its first output is empty");
    Ok(())
}

/// What a network gives for each image.
#[derive(Clone, Copy)]
pub struct OutputForm {
    count: usize,
    scale: Scale,
}

impl OutputForm {
    /// `blank` is the output for one blank image, and `run` gives that for any other.
    pub fn of(
        ending: Ending,
        blank: &[f32],
        shape: InputShape,
        run: impl Fn(Vec<f32>) -> Result<Vec<f32>>,
    ) -> Result<Self> {
        let scale = match ending {
            Ending::Sigmoid => Scale::Sigmoids,
            // The probability of the second of two classes.
            Ending::Softmax if blank.len() == 1 => Scale::Sigmoids,
            Ending::Softmax => Scale::Probabilities,
            Ending::Other if are_shares(blank) && always_gives_shares(shape, run)? => Scale::Probabilities,
            Ending::Other | Ending::Layer => Scale::Logits,
        };
        Ok(Self { count: blank.len(), scale })
    }

    pub fn classes(self) -> usize {
        self.count.max(2)
    }

    pub fn logits(self, values: Vec<f32>, images: usize) -> Result<Vec<f32>> {
        ensure!(values.len() == images * self.count, "its number of classes changes with the batch");
        let logits = values.into_iter().map(|value| self.scale.logit(value));
        // One logit is the second class's, against zero for the first.
        Ok(if self.count == 1 { logits.flat_map(|logit| [0.0, logit]).collect() } else { logits.collect() })
    }
}

fn are_shares(output: &[f32]) -> bool {
    let sums_to_one = (output.iter().sum::<f32>() - 1.0).abs() < SUM_TOLERANCE;
    output.len() > 1 && sums_to_one && output.iter().all(|&value| value >= 0.0)
}

/// This shows a softmax however the graph spells it. One that is spelt out may overflow, which tells nothing.
fn always_gives_shares(shape: InputShape, run: impl Fn(Vec<f32>) -> Result<Vec<f32>>) -> Result<bool> {
    for range in TRIAL_RANGES {
        let output = run(noise(shape, range))?;
        let has_overflowed = output.iter().any(|value| !value.is_finite()) || output.iter().all(|&value| value == 0.0);
        if !has_overflowed && !are_shares(&output) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A classifier whose outputs may be probabilities, or a single number, as one that gives logits.
pub struct Converted {
    inner: Box<dyn Classifier>,
    outputs: OutputForm,
}

impl Converted {
    pub fn new(inner: Box<dyn Classifier>, ending: Ending, shape: InputShape) -> Result<Self> {
        let run = |pixels| inner.logits(pixels, shape.batch_dims(1));
        let outputs = OutputForm::of(ending, &run(vec![0.0; shape.len()])?, shape, run)?;
        Ok(Self { inner, outputs })
    }
}

impl Classifier for Converted {
    fn computed_by(&self) -> ComputedBy {
        self.inner.computed_by()
    }

    fn classes(&self) -> usize {
        self.outputs.classes()
    }

    fn batching(&self) -> Batching {
        self.inner.batching()
    }

    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>> {
        self.outputs.logits(self.inner.logits(pixels, dims)?, dims[0])
    }

    fn logits_and_features(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<[Vec<f32>; 2]> {
        let [outputs, features] = self.inner.logits_and_features(pixels, dims)?;
        Ok([self.outputs.logits(outputs, dims[0])?, features])
    }
}

impl Scale {
    /// A probability that has been rounded to 0 or 1 gives a large logit, and not an infinite one.
    fn logit(self, value: f32) -> f32 {
        let logarithm = |probability: f32| probability.clamp(f32::MIN_POSITIVE, 1.0).ln();
        match self {
            Self::Logits => dawnwatch_metrics::unmasked(value),
            Self::Probabilities => logarithm(value),
            Self::Sigmoids => logarithm(value) - logarithm((1.0 - value).max(f32::EPSILON / 4.0)),
        }
    }
}

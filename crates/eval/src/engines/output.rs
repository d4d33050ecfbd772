//! From a classifier's first output to logits.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::ImageSize;
use rten::Value;

use crate::classifier::{Batching, Classifier, ComputedBy};

const WANTED: &str = "its first output must be floats, one for each image and class";
/// How far from one the sum of probabilities may be, after rounding to 16 bits.
const SUM_TOLERANCE: f32 = 2e-3;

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
    /// `last_operator` is ONNX's name for it, and `sample` is the output for one image.
    pub fn of(last_operator: Option<&str>, sample: &[f32]) -> Self {
        Self { count: sample.len(), scale: Scale::of(last_operator, sample) }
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

/// A classifier whose outputs may be probabilities, or a single number, as one that gives logits.
pub struct Converted {
    inner: Box<dyn Classifier>,
    outputs: OutputForm,
}

impl Converted {
    /// `last_operator` is ONNX's name for it.
    pub fn new(inner: Box<dyn Classifier>, last_operator: Option<&str>, size: ImageSize) -> Result<Self> {
        let sample = inner.logits(vec![0.0; size.rgb_len()], size.batch_dims(1))?;
        Ok(Self { inner, outputs: OutputForm::of(last_operator, &sample) })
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
}

impl Scale {
    /// `sample` is the output for one image. It shows a softmax however the graph spells that.
    fn of(last_operator: Option<&str>, sample: &[f32]) -> Self {
        let sums_to_one = (sample.iter().sum::<f32>() - 1.0).abs() < SUM_TOLERANCE;
        let are_shares = sample.len() > 1 && sums_to_one && sample.iter().all(|&value| value >= 0.0);
        match last_operator {
            Some("Sigmoid") => Self::Sigmoids,
            // The probability of the second of two classes.
            Some("Softmax") if sample.len() == 1 => Self::Sigmoids,
            Some("Softmax") => Self::Probabilities,
            _ if are_shares => Self::Probabilities,
            _ => Self::Logits,
        }
    }

    /// A probability that has been rounded to 0 or 1 gives a large logit, and not an infinite one.
    fn logit(self, value: f32) -> f32 {
        let logarithm = |probability: f32| probability.clamp(f32::MIN_POSITIVE, 1.0).ln();
        match self {
            Self::Logits => value,
            Self::Probabilities => logarithm(value),
            Self::Sigmoids => logarithm(value) - logarithm((1.0 - value).max(f32::EPSILON / 4.0)),
        }
    }
}

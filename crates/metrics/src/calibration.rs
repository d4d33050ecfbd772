//! Whether a network is right as often as it is confident, and the temperature that makes it more so.

use std::f64::consts::FRAC_2_PI;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::answers::Answers;
use crate::interval::Measured;
use crate::prediction::Prediction;

/// Of equal width, as in Guo et al. (2017) and torchmetrics.
const BINS: usize = 15;
/// Beyond these, the logits are as good as separable or as noise.
const TEMPERATURES: [f64; 2] = [0.02, 50.0];
const MOST_STEPS: usize = 20;
/// Newton's next step would be about the square of this.
const LAST_STEP: f64 = 3e-3;
const ROWS_PER_TASK: usize = 256;

/// Images of about the same confidence. The serialised names of this and of [`Calibration`] are a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bin {
    pub images: u64,
    pub correct: u64,
    /// The sum of their confidences.
    pub confidence: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// Those that have images.
    pub bins: Vec<Bin>,
    /// Dividing the logits by it gives the least loss on these images.
    pub temperature: Option<f64>,
    /// With the logits so divided.
    pub corrected_bins: Vec<Bin>,
}

impl Bin {
    fn excess(&self) -> f64 {
        self.confidence - self.correct as f64
    }

    /// The expected calibration error, in percent.
    pub fn error(bins: &[Self]) -> f64 {
        100.0 * bins.iter().map(|bin| bin.excess().abs()).sum::<f64>()
            / bins.iter().map(|bin| bin.images as f64).sum::<f64>()
    }
}

/// As torchmetrics has them: the edges are PyTorch's `linspace` in f32, and a confidence of one is a bin of its own.
fn bin_of(confidence: f64) -> usize {
    let step = 1.0 / BINS as f32;
    let edge = |at: usize| if at <= BINS / 2 { step * at as f32 } else { (-step).mul_add((BINS - at) as f32, 1.0) };
    (1..=BINS).take_while(|&at| edge(at) <= confidence as f32).count()
}

fn binned(images: impl Iterator<Item = (f64, u64)>) -> [Bin; BINS + 1] {
    let mut bins = [Bin::default(); BINS + 1];
    for (confidence, correct) in images {
        let bin = &mut bins[bin_of(confidence)];
        *bin = Bin { images: bin.images + 1, correct: bin.correct + correct, confidence: bin.confidence + confidence };
    }
    bins
}

/// `None` unless each image has a prediction.
pub fn expected_error<'a>(predictions: impl Iterator<Item = &'a Prediction>) -> Option<Measured> {
    let images: Vec<_> =
        predictions.map(|it| it.predicted().map(|_| (it.confidence(), it.hits()[0]))).collect::<Option<_>>()?;
    let (bins, count) = (binned(images.iter().copied()), images.len() as f64);
    let total: f64 = bins.iter().map(|bin| bin.excess().abs()).sum();
    let mut variances = [0.0; BINS + 1];
    let mut without_each = Vec::with_capacity(images.len());
    for &(confidence, correct) in &images {
        let (bin, own) = (bin_of(confidence), confidence - correct as f64);
        variances[bin] += confidence * (1.0 - confidence);
        without_each
            .push((total - bins[bin].excess().abs() + (bins[bin].excess() - own).abs()) / (count - 1.0).max(1.0));
    }
    // Chance gives even a network that is perfectly calibrated some error in each bin.
    let bias = variances.iter().map(|variance| (FRAC_2_PI * variance).sqrt()).sum::<f64>() / count;
    Some(Measured { bias, ..Measured::new(total / count, without_each) })
}

/// With the logits multiplied by `factor`: the confidence, and the loss's first two derivatives by the factor.
fn scaled(prediction: &Prediction, logits: &[f32], factor: f64) -> [f64; 3] {
    const NEGLIGIBLE: f32 = -20.0;
    let (highest, factor) = (prediction.top[0].1, factor as f32);
    let [mut total, mut first, mut second] = [0.0; 3];
    for gap in logits.iter().map(|logit| logit - highest).filter(|gap| gap * factor > NEGLIGIBLE) {
        let (power, gap) = (f64::from((gap * factor).exp()), f64::from(gap));
        (total, first, second) = (total + power, first + power * gap, second + power * gap * gap);
    }
    let mean = first / total;
    [1.0 / total, mean - f64::from(prediction.label_logit - highest), second / total - mean * mean]
}

fn all_scaled(answers: &Answers, logits: &[f32], factor: f64) -> Vec<[f64; 3]> {
    let rows = answers.predictions.par_iter().zip(logits.par_chunks(answers.classes)).with_min_len(ROWS_PER_TASK);
    rows.map(|(prediction, logits)| scaled(prediction, logits, factor)).collect()
}

/// Newton's method, kept within the factors that may still be the best. The loss is convex in the factor.
fn best_factor(answers: &Answers, logits: &[f32]) -> Option<f64> {
    let limits = [1.0 / TEMPERATURES[1], 1.0 / TEMPERATURES[0]];
    let has_mistake = answers.predictions.iter().any(|it| it.margin() < 0.0);
    let beats_chance = answers.predictions.iter().map(|it| it.uniform_loss() - it.loss()).sum::<f64>() > 0.0;
    let ([mut low, mut high], mut factor) = (limits, 1.0);
    for _ in (0..MOST_STEPS).filter(|_| has_mistake && beats_chance) {
        let rows = all_scaled(answers, logits, factor);
        let [slope, curvature] = [1, 2].map(|part| rows.iter().map(|row| row[part]).sum::<f64>());
        *(if slope > 0.0 { &mut high } else { &mut low }) = factor;
        let next = factor - slope / curvature;
        if (next / factor - 1.0).abs() < LAST_STEP {
            return Some(next).filter(|next| (limits[0]..limits[1]).contains(next));
        }
        factor = if (low..high).contains(&next) { next } else { (low * high).sqrt() };
        if high / low < 1.0 + LAST_STEP {
            return (low > limits[0] && high < limits[1]).then_some(factor);
        }
    }
    None
}

impl Calibration {
    /// `None` for a multi-label run, or if a logit is not finite.
    pub fn of(answers: &Answers) -> Option<Self> {
        let predictions = &answers.predictions;
        if predictions.is_empty() || predictions.iter().any(|it| it.top.is_empty()) {
            return None;
        }
        let bins_of = |confidences: Vec<f64>| {
            let hits = predictions.iter().map(|it| it.hits()[0]);
            binned(confidences.into_iter().zip(hits)).into_iter().filter(|bin| bin.images > 0).collect()
        };
        let fitted = answers.logits.as_ref().and_then(|logits| Some((logits, best_factor(answers, logits)?)));
        let corrected =
            fitted.map(|(logits, factor)| all_scaled(answers, logits, factor).iter().map(|it| it[0]).collect());
        Some(Self {
            bins: bins_of(predictions.iter().map(Prediction::confidence).collect()),
            temperature: fitted.map(|(_, factor)| 1.0 / factor),
            corrected_bins: corrected.map(bins_of).unwrap_or_default(),
        })
    }
}

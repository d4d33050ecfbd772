//! What one pass over the validation images found. The serialised names here are a stored format.

use dawnwatch_metrics::{Calibration, Estimates, Metric, Problem};
use serde::{Deserialize, Serialize};

/// Counts by class, in label order. A list that does not apply is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PerClass {
    pub images: Vec<u64>,
    pub top1_correct: Vec<u64>,
    pub top5_correct: Vec<u64>,
    /// The images that were given the class, rightly or not.
    #[serde(default)]
    pub predicted: Vec<u64>,
    /// In a multi-label run: those that were given it rightly.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub found: Vec<u64>,
}

/// The images that have one value of one attribute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub attribute: String,
    pub value: String,
    pub images: u64,
    pub top1_correct: Option<u64>,
    pub top5_correct: Option<u64>,
    pub metrics: Estimates,
}

/// Images of one class that were taken for another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Confusion {
    pub label: usize,
    pub predicted: usize,
    pub images: u64,
}

/// The confusion matrix, or with many classes its part with the most confused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfusionMatrix {
    pub classes: Vec<usize>,
    /// By label, and then by prediction.
    pub images: Vec<Vec<u64>>,
}

/// All is zero or empty unless the checkpoint was scored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub images: u64,
    /// `None` in a multi-label run.
    pub top1_correct: Option<u64>,
    pub top5_correct: Option<u64>,
    /// Only in a multi-label run: the probability from which a class counts as predicted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f64>,
    /// Mean cross-entropy; `None` if it is not finite.
    pub loss: Option<f64>,
    pub metrics: Estimates,
    /// Whether they were measured on logits. A metric that is missing is then undefined, and otherwise unknown.
    #[serde(default)]
    pub from_logits: bool,
    /// Images that could not be decoded, and are not among `images`.
    pub bad_images: u64,
    /// Whether only some of the validation images were tried.
    pub partial: bool,
    pub per_class: PerClass,
    /// The most frequent mistakes, in falling order.
    pub confusions: Vec<Confusion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confusion_matrix: Option<ConfusionMatrix>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    pub slices: Vec<Slice>,
    /// A fingerprint of the `--slices` table.
    pub sliced_by: Option<String>,
}

impl Tally {
    /// With the metrics that need no more than these. `correct` is by top-1 and by top-5.
    pub fn of_counts(images: u64, correct: [u64; 2], loss: Option<f64>) -> Self {
        let ([top1_correct, top5_correct], metrics) = (correct.map(Some), Estimates::of_counts(images, correct, loss));
        Self { images, top1_correct, top5_correct, loss, metrics, ..Self::default() }
    }

    pub fn problem(&self) -> Problem {
        if self.threshold.is_some() { Problem::MultiLabel } else { Problem::SingleLabel }
    }

    /// By top-1 and by top-5. This and [`Self::accuracies`] are only for a run with one class for each image.
    pub fn correct(&self) -> [u64; 2] {
        [self.top1_correct, self.top5_correct].map(Option::unwrap_or_default)
    }

    /// In percent.
    pub fn accuracies(&self) -> [f64; 2] {
        self.correct().map(|correct| 100.0 * correct as f64 / self.images.max(1) as f64)
    }

    /// The values for `results.tsv`.
    pub fn headline(&self) -> [Option<f64>; 2] {
        Metric::headline(self.problem()).map(|metric| self.metrics.value(metric))
    }
}

/// Whether two accuracies on the same images differ by no more than two images, or 0.05 points if that is more. It is
/// for where no logits are at hand to show the near ties.
pub fn agrees_within_rounding(ours: f64, theirs: f64, images: u64) -> bool {
    const LOGGED_ROUNDING: f64 = 0.005;
    (ours - theirs).abs() <= (200.0 / images.max(1) as f64).max(0.05) + LOGGED_ROUNDING
}

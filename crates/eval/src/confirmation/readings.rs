//! The ways in which trainers average over their validation images. Each gives every image a weight.

use std::collections::BTreeMap;

use dawnwatch_metrics::Prediction;

const RANKS: [usize; 8] = [2, 3, 4, 6, 8, 16, 32, 64];
const BATCH_SIZES: [usize; 20] =
    [4, 8, 10, 12, 16, 20, 24, 32, 48, 50, 64, 96, 100, 128, 192, 200, 256, 500, 512, 1024];

pub struct Reading {
    /// Their mean is 1, so a difference is in images.
    pub weights: Vec<f64>,
    /// What the trainer divides a whole count by, if it does.
    pub divisor: Option<usize>,
}

impl Reading {
    pub fn plain(images: usize) -> Self {
        Self { weights: vec![1.0; images], divisor: Some(images) }
    }

    fn new(mut weights: Vec<f64>, divisor: Option<usize>) -> Self {
        let mean = weights.iter().sum::<f64>() / weights.len() as f64;
        weights.iter_mut().for_each(|weight| *weight /= mean);
        Self { weights, divisor }
    }

    pub fn sum(&self, values: impl Iterator<Item = f64>) -> f64 {
        self.weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
    }
}

/// How many images a distributed sampler may have repeated, to give each rank as many.
pub fn paddings(images: usize) -> Vec<usize> {
    let with_work = RANKS.into_iter().filter(|ranks| 4 * ranks <= images);
    let mut paddings: Vec<_> = with_work.map(|ranks| images.next_multiple_of(ranks) - images).collect();
    paddings.retain(|&padding| padding > 0);
    paddings.sort_unstable();
    paddings.dedup();
    paddings
}

/// Those that are not the plain mean: with the first images repeated, over classes, and over batches.
pub fn others(predictions: &[Prediction]) -> Vec<Reading> {
    let images = predictions.len();
    let by_index = |weight: &dyn Fn(usize) -> f64| (0..images).map(weight).collect();
    let mut readings = Vec::new();
    for padding in paddings(images) {
        readings.push(Reading::new(by_index(&|index| if index < padding { 2.0 } else { 1.0 }), Some(images + padding)));
    }
    let mut class_sizes = BTreeMap::new();
    for prediction in predictions {
        *class_sizes.entry(prediction.label).or_insert(0.0) += 1.0;
    }
    readings.push(Reading::new(by_index(&|index| 1.0 / class_sizes[&predictions[index].label]), None));
    for batch in BATCH_SIZES.into_iter().filter(|&batch| batch < images && !images.is_multiple_of(batch)) {
        let last = images % batch;
        let batch_of = |index| if index < images - last { batch } else { last };
        readings.push(Reading::new(by_index(&|index| 1.0 / batch_of(index) as f64), None));
    }
    readings
}

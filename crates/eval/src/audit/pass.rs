//! One pass over some images, with the work divided among threads.

use anyhow::Result;
use dawnwatch_core::config::InputShape;
use dawnwatch_core::progress::{OnProgress, Progress};
use dawnwatch_kernels::on_this_thread;

use super::parts::{Image, Part};
use crate::classifier::Classifier;
use crate::workers::map_batches;

const LARGEST_BATCH: usize = 64;
/// In one batch.
const MOST_VALUES: usize = 4 << 20;

pub struct Pass<'a> {
    pub part: &'a Part,
    pub shapes: &'a [InputShape],
    pub workers: usize,
    /// For the progress line.
    pub task: &'a str,
    pub on_progress: OnProgress<'a>,
}

impl Pass<'_> {
    pub fn run(&self, indices: &[usize], visit: &(dyn Fn(&[Image]) -> Result<()> + Sync)) -> Result<()> {
        let values: usize = self.shapes.iter().map(|shape| shape.len()).sum();
        let size = (MOST_VALUES / values).clamp(1, LARGEST_BATCH);
        let total = indices.len();
        let report = |done: usize| {
            let note = format!("{}: {done} of {total} images", self.task);
            (self.on_progress)(Progress { done: done as u64, total: total as u64, note });
        };
        let outcome = map_batches(indices, size, self.workers, |first, batch| {
            report(first);
            let images = self.part.read(batch, self.shapes)?;
            // Several workers fill the cores by themselves.
            if self.workers == 1 { visit(&images) } else { on_this_thread(|| visit(&images)) }
        });
        report(total);
        outcome.map(drop)
    }
}

/// The logits and the features of each image, whose input at `place` has this shape.
pub fn classify(
    classifier: &dyn Classifier,
    images: &[Image],
    place: usize,
    shape: InputShape,
) -> Result<Vec<[Vec<f32>; 2]>> {
    let mut results = Vec::with_capacity(images.len());
    for images in images.chunks(classifier.batching().images) {
        let pixels = Vec::from_iter(images.iter().map(|image| &image.inputs[place][..])).concat();
        let both = classifier.logits_and_features(pixels, shape.batch_dims(images.len()))?;
        let [logits, features] = both.each_ref().map(|all| all.chunks(all.len() / images.len()));
        results.extend(logits.zip(features).map(|(logits, features)| [logits.to_vec(), features.to_vec()]));
    }
    Ok(results)
}

//! Dividing a pass among workers, and putting their answers together.

use std::sync::Mutex;

use anyhow::Result;
use dawnwatch_metrics::{Answer, Answers};
use dawnwatch_storage::locked;

use crate::classifier::{Batching, Classifier};
use crate::workers::map_batches;

/// The answers for those images of a batch that can be read, and their logits.
pub type Classified = (Vec<Answer>, Vec<f32>);

/// Several workers take batches from one queue. The answers come back in the order of `images`.
pub fn classify_all(
    classifier: &dyn Classifier,
    images: &[usize],
    keeps_logits: bool,
    classify: &(dyn Fn(&[usize]) -> Result<Classified> + Sync),
    on_progress: &(dyn Fn(usize) + Sync),
) -> Result<Answers> {
    let (Batching { images: batch_size, workers }, classes) = (classifier.batching(), classifier.classes());
    let all_logits = Mutex::new(keeps_logits.then(|| vec![0.0; images.len() * classes]));
    let done = map_batches(images, batch_size, workers, |first, batch| {
        on_progress(first);
        let (answers, logits) = classify(batch)?;
        if let Some(all) = &mut *locked(&all_logits) {
            all[first * classes..][..logits.len()].copy_from_slice(&logits);
        }
        Ok((first, answers))
    })?;

    // Images that were skipped have left gaps.
    let (mut each, mut logits) = (Vec::new(), locked(&all_logits).take());
    for (first, answers) in done {
        if let Some(logits) = logits.as_mut().filter(|_| first > each.len()) {
            logits.copy_within(first * classes..(first + answers.len()) * classes, each.len() * classes);
        }
        each.extend(answers);
    }
    logits.iter_mut().for_each(|logits| logits.truncate(each.len() * classes));
    Ok(Answers::new(classes, each, logits))
}

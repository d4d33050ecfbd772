//! Dividing a pass among workers, and putting their answers together.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow};
use dawnwatch_metrics::{Answer, Answers};
use dawnwatch_storage::locked;

use crate::classifier::{Batching, Classifier};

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
    let batches: Vec<_> = images.chunks(batch_size).collect();
    let next_batch = AtomicUsize::new(0);
    let all_logits = Mutex::new(keeps_logits.then(|| vec![0.0; images.len() * classes]));
    let work = || {
        let mut done = Vec::new();
        loop {
            let number = next_batch.fetch_add(1, Ordering::Relaxed);
            let Some(batch) = batches.get(number) else { return anyhow::Ok(done) };
            let first = number * batch_size;
            on_progress(first);
            // A failure stops the other workers too.
            let (answers, logits) =
                classify(batch).inspect_err(|_| next_batch.store(batches.len(), Ordering::Relaxed))?;
            if let Some(all) = &mut *locked(&all_logits) {
                all[first * classes..][..logits.len()].copy_from_slice(&logits);
            }
            done.push((first, answers));
        }
    };
    // These are not rayon's threads: one of those that waited inside a kernel would start another batch meanwhile.
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..workers.min(batches.len())).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    let mut done = Vec::new();
    for outcome in outcomes {
        done.extend(outcome.unwrap_or_else(|_panic| Err(anyhow!("scoring crashed")))?);
    }
    done.sort_unstable_by_key(|&(first, _)| first);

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

//! Dividing batches among threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow};

/// Calls `work` with each batch of `size` images, and the place of its first. The results come in the batches' order.
pub fn map_batches<T: Send>(
    images: &[usize],
    size: usize,
    workers: usize,
    work: impl Fn(usize, &[usize]) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let take_batches = || {
        let mut done = Vec::new();
        loop {
            let first = next.fetch_add(size, Ordering::Relaxed);
            let Some(batch) = images.get(first..).and_then(|rest| rest.chunks(size).next()) else {
                return anyhow::Ok(done);
            };
            // A failure stops the other workers too.
            done.push((first, work(first, batch).inspect_err(|_| next.store(images.len(), Ordering::Relaxed))?));
        }
    };
    // These are not rayon's threads: one of those that waited inside a kernel would start another batch meanwhile.
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..workers.min(images.len().div_ceil(size))).map(|_| scope.spawn(take_batches)));
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    let mut done = Vec::new();
    for outcome in outcomes {
        done.extend(outcome.unwrap_or_else(|_panic| Err(anyhow!("scoring crashed")))?);
    }
    done.sort_unstable_by_key(|&(first, _)| first);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}

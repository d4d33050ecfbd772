//! Saying once that the evaluator is slow, where a GPU could have been named.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dawnwatch_core::progress::counted;

/// It has fallen behind once this many checkpoints wait, and fewer did before.
const TOO_MANY: usize = 3;
/// The same, if those that wait will take this long.
const TOO_LONG: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Lag {
    fewest_waiting: Option<usize>,
    last_took: Duration,
    has_fallen_behind: bool,
}

impl Lag {
    pub fn note_work(&mut self, took: Duration) {
        self.last_took = took;
    }

    /// Whether this is the first sign that it does not keep up.
    fn falls_behind(&mut self, waiting: usize) -> bool {
        let is_growing = waiting >= TOO_MANY && self.fewest_waiting.is_some_and(|fewest| waiting > fewest);
        self.fewest_waiting = Some(self.fewest_waiting.map_or(waiting, |fewest| fewest.min(waiting)));
        let is_long = self.last_took.as_secs_f64() * waiting as f64 > TOO_LONG.as_secs_f64();
        (is_growing || is_long) && !std::mem::replace(&mut self.has_fallen_behind, true)
    }

    pub fn note_waiting(&mut self, waiting: usize) {
        // The runs of a sweep fall behind together.
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if self.falls_behind(waiting) && !HAS_WARNED.swap(true, Ordering::Relaxed) {
            log::warn!(
                "scoring is {} behind on the CPU. No GPU is used unless it is named, since a trainer may need all its \
                 memory. Name a free one with --device wgpu:N, or with --engine pytorch --device cuda:N",
                counted(waiting, "checkpoint")
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn when_said(seconds_each: u64, waiting: &[usize]) -> Vec<usize> {
        let mut lag = Lag::default();
        lag.note_work(Duration::from_secs(seconds_each));
        (0..waiting.len()).filter(|&turn| lag.falls_behind(waiting[turn])).collect()
    }

    #[test]
    fn a_backlog_that_grows_or_is_long_is_named_once() {
        assert_eq!(when_said(1, &[1, 0, 2, 3, 4, 0, 5]), [3]);
        assert_eq!(when_said(1, &[90, 89, 89, 88]), [0; 0]);
        assert_eq!(when_said(60, &[90, 89]), [0]);
    }
}

//! Two runs' best checkpoints, image by image.

use dawnwatch_core::run::logits::StoredLogits;
use dawnwatch_metrics::{Difference, Metric};

use crate::criteria::Criteria;
use crate::run::Run;

pub struct Pair {
    pub runs: [usize; 2],
    pub epochs: [f64; 2],
    pub logits: [StoredLogits; 2],
    /// `None` if they do not differ at all, or their logits are not whole enough for the metric.
    pub difference: Option<Difference>,
}

impl Pair {
    /// `None` unless both have logits, of the same images with the same labels.
    pub fn of(all: &[Run], runs: [usize; 2], metric: Metric, criteria: &Criteria) -> Option<Self> {
        let [first, second] = runs.map(|run| all[run].source.as_ref()?.logits(all[run].best(criteria)?));
        let logits = [first?, second?];
        let [a, b] = logits.each_ref().map(|it| &it.answers);
        let is_same_image =
            |row: usize| logits[0].images[row] == logits[1].images[row] && a.labels(row).eq(b.labels(row));
        let is_paired = a.len() == b.len() && a.problem() == b.problem() && (0..a.len()).all(is_same_image);
        let difference = is_paired.then(|| Difference::of_answers(metric, a, b))?;
        let epochs = runs.map(|run| all[run].best(criteria).map_or(f64::NAN, |point| point.epoch));
        Some(Self { runs, epochs, logits, difference })
    }

    pub fn images(&self) -> usize {
        self.logits[0].answers.len()
    }

    /// The rows that only this one of the two gets right.
    pub fn only_right_in(&self, side: usize) -> Vec<usize> {
        let is_right = |side: usize, row| {
            let answers = &self.logits[side].answers;
            answers.labels(row).eq(answers.predicted(row))
        };
        (0..self.images()).filter(|&row| is_right(side, row) && !is_right(1 - side, row)).collect()
    }
}

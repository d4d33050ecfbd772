//! The curve of `--average`, beside the trainer's own.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::conditions::ScoredBy;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;

use super::criteria::{Criteria, ReadOptions};
use super::phrases::{self, TimeStyle};
use super::point::{Point, best};
use super::run::Run;

/// With fewer rows there is little to average.
const ROWS_FOR_A_HINT: usize = 3;
const HINT: &str = "not scored. Add --average to `dawnwatch eval` or `dawnwatch run`: a mean of the last checkpoints often \
                    reaches a target sooner";

/// `rows` has the hash of each row's weights. An evaluator may have been killed before it had marked a mean as abandoned.
pub(super) fn read(storage: &dyn Storage, options: &ReadOptions, rows: &BTreeMap<Step, String>) -> Result<Vec<Point>> {
    let (names, mut points) = (options.evaluation.average(), Vec::new());
    for step in Score::steps(storage, &names)? {
        let stands = |score: &Score| {
            !score.averaged.is_empty() && score.averaged.iter().all(|it| rows.get(&it.step) == Some(&it.weights))
        };
        points.extend(Score::read(storage, &names, step)?.filter(stands).map(|score| Point::of(&score, options.clock)));
    }
    Ok(points)
}

impl Run {
    pub fn best_mean(&self, criteria: &Criteria) -> Option<&Point> {
        best(&self.means, criteria.best_metric(self.problem()))
    }

    /// The best mean, if it is better than every checkpoint.
    pub fn winning_mean(&self, criteria: &Criteria) -> Option<&Point> {
        let mean = self.best_mean(criteria)?;
        let winner = best(self.best(criteria).into_iter().chain([mean]), criteria.best_metric(self.problem()))?;
        std::ptr::eq(winner, mean).then_some(mean)
    }

    pub fn first_mean_at_target(&self, criteria: &Criteria) -> Option<&Point> {
        let target = criteria.target?;
        self.means.iter().find(|point| point.meets(target))
    }

    /// Its best score and when it reached the target, or else how to get those.
    pub(super) fn average_lines(&self, criteria: &Criteria, style: TimeStyle) -> Vec<String> {
        let Some(point) = self.best_mean(criteria) else {
            let score = self.details.as_ref().map(|details| &details.score);
            let method = score.and_then(|score| score.conditions.method.as_ref());
            let has_weights = score.is_some_and(|score| score.weight_set.is_some())
                || method.is_some_and(|method| method.scored_by == ScoredBy::Trainer);
            let is_mean = score.is_some_and(|score| !score.averaged.is_empty());
            return Vec::from_iter(
                (has_weights && !is_mean && self.points.len() >= ROWS_FOR_A_HINT).then(|| HINT.into()),
            );
        };
        let standing = if self.winning_mean(criteria).is_some() { "better" } else { "no better" };
        let (scores, moment) =
            (phrases::scores(point, &self.leading_metrics(criteria)), phrases::moment(point, criteria, style));
        // A row without a mean is a gap in this curve.
        let has_mean = |row: &&Point| self.means.binary_search_by_key(&row.step, |mean| mean.step).is_ok();
        let gaps = self.points.iter().filter(|row| !has_mean(row)).map(|row| row.epoch);
        let unscored_epochs = self.unscored_epochs.iter().copied().chain(gaps).collect();
        let curve =
            Self { points: self.means.clone(), unscored_epochs, details: self.details.clone(), ..Self::default() };
        let of_best = format!("{scores} at {moment}: {standing} than the best checkpoint");
        [of_best].into_iter().chain(phrases::verdict(&curve, criteria, style)).collect()
    }
}

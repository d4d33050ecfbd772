//! One run, as far as a report knows it.

use dawnwatch_core::config::RunConfig;
use dawnwatch_metrics::{Metric, Problem};

use super::criteria::Criteria;
use super::curve::Curve;
use super::details::Details;
use super::point::{Point, best};
use super::state::RunState;

#[derive(Default)]
pub struct Run {
    pub path: String,
    /// `None` for a results file.
    pub state: Option<RunState>,
    /// In the order of training.
    pub points: Vec<Point>,
    /// The epochs of the checkpoints that were corrupt, vanished or skipped.
    pub unscored_epochs: Vec<f64>,
    pub training: Curve,
    /// The details of the best checkpoint.
    pub details: Option<Details>,
    /// Known if our trainer made the run.
    pub config: Option<RunConfig>,
}

impl Run {
    pub fn problem(&self) -> Problem {
        self.points.first().map(|point| point.problem).unwrap_or_default()
    }

    /// That of the first that has a row.
    pub(super) fn problem_of(runs: &[Self]) -> Problem {
        runs.iter().find(|run| !run.points.is_empty()).map(Self::problem).unwrap_or_default()
    }

    pub fn best(&self, criteria: &Criteria) -> Option<&Point> {
        best(&self.points, criteria.best_metric(self.problem()))
    }

    /// Top-5 says nothing with five classes or fewer.
    pub(super) fn is_worth_showing(&self, metric: Metric) -> bool {
        let classes = self.details.as_ref().map_or(0, |details| details.score.tally.per_class.images.len());
        metric != Metric::TOP5 || !(1..=5).contains(&classes)
    }

    pub(super) fn leading_metrics(&self, criteria: &Criteria) -> Vec<Metric> {
        criteria.leading_metrics(self.problem()).into_iter().filter(|&metric| self.is_worth_showing(metric)).collect()
    }

    /// The first row that meets the target.
    pub fn first_at_target(&self, criteria: &Criteria) -> Option<&Point> {
        let target = criteria.target?;
        self.points.iter().find(|point| point.meets(target))
    }
}

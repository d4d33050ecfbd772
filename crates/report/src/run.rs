//! One run, as far as a report knows it.

use dawnwatch_core::config::RunConfig;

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
    pub fn best(&self, criteria: &Criteria) -> Option<&Point> {
        best(&self.points, criteria.best_metric)
    }

    /// The first row that meets the target.
    pub fn first_at_target(&self, criteria: &Criteria) -> Option<&Point> {
        let target = criteria.target?;
        self.points.iter().find(|point| point.meets(target))
    }
}

//! What the flags ask of a report.

use dawnwatch_core::config::{Metric, Target};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::EvalNames;

use super::point::Point;

/// What runs are judged by.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub target: Option<Target>,
    pub best_metric: Metric,
    pub cost_per_hour: Option<f64>,
}

impl Criteria {
    /// The accuracy that charts show.
    pub fn charted_metric(&self) -> Metric {
        match self.target {
            Some(target) => target.metric,
            None if self.best_metric == Metric::Top5 => Metric::Top5,
            None => Metric::Top1,
        }
    }

    pub fn cost(&self, point: &Point) -> Option<f64> {
        Some(point.hours? * self.cost_per_hour?)
    }
}

/// How runs are read.
pub struct ReadOptions {
    pub evaluation: EvalNames,
    pub clock: Clock,
    /// The number of validation images behind a results file's rows.
    pub images: Option<u64>,
}

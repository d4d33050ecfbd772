//! What the flags ask of a report.

use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_metrics::{Metric, Problem, Target};

use super::point::Point;

/// What runs are judged by.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub target: Option<Target>,
    /// `--best_metric`, if it is given.
    pub best_metric: Option<Metric>,
    pub cost_per_hour: Option<f64>,
}

impl Criteria {
    /// Without the flag it is the target's, so that the export is good at what is aimed for. A top-5 target has always
    /// left it at top-1.
    pub fn best_metric(&self, problem: Problem) -> Metric {
        let aimed_for = self.target.map(|target| target.metric).filter(|&it| it != Metric::TOP5 && it.suits(problem));
        self.best_metric.or(aimed_for).unwrap_or(Metric::headline(problem)[0])
    }

    pub fn charted_metric(&self, problem: Problem) -> Metric {
        self.target.map(|target| target.metric).filter(|it| it.suits(problem)).unwrap_or(self.best_metric(problem))
    }

    /// Each flag that names a metric, with that.
    pub fn asked_for(&self) -> Vec<(&'static str, Metric)> {
        let of_target = self.target.map(|target| ("--target", target.metric));
        of_target.into_iter().chain(self.best_metric.map(|metric| ("--best_metric", metric))).collect()
    }

    /// Those that a line about one checkpoint has: any others that are asked for, and then those of `results.tsv`.
    pub fn leading_metrics(&self, problem: Problem) -> Vec<Metric> {
        let headline = Metric::headline(problem);
        let mut metrics = vec![self.best_metric(problem), self.charted_metric(problem)];
        metrics.dedup();
        metrics.retain(|metric| !headline.contains(metric));
        [metrics, headline.into()].concat()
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

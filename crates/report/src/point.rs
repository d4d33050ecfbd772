//! One checkpoint's result.

use std::collections::BTreeMap;

use dawnwatch_core::config::ImageSize;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_metrics::{Estimate, Estimates, Metric, Problem, Target};

/// One row. A results file gives only its first four fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Point {
    pub epoch: f64,
    pub hours: Option<f64>,
    pub problem: Problem,
    pub metrics: Estimates,
    pub from_logits: bool,
    pub step: Option<Step>,
    pub images: Option<u64>,
    pub image_size: Option<ImageSize>,
    /// The file of its logits, within the run.
    pub logits: Option<String>,
    /// What another trainer measured itself.
    pub trainer_top1: Option<f64>,
    pub trainer_metrics: BTreeMap<String, f64>,
    /// Whether the evaluator compared the two before it wrote the row.
    pub is_checked: bool,
}

impl Point {
    pub fn of(score: &Score, clock: Clock) -> Self {
        let Row { epoch, hours, problem, .. } = Row::of(score, clock);
        let Score { step, image_size, ref tally, .. } = *score;
        Self {
            epoch,
            hours,
            problem,
            metrics: tally.metrics.clone(),
            from_logits: tally.from_logits,
            step: Some(step),
            images: Some(tally.images),
            image_size: Some(image_size),
            logits: score.logits(),
            trainer_top1: score.trainer_top1,
            trainer_metrics: score.trainer_metrics.clone(),
            is_checked: score.check.is_some_and(|check| check.trainer.is_some() || problem.is_single_label()),
        }
    }

    /// With the number of images, the accuracies get their intervals.
    pub fn with_values(values: impl IntoIterator<Item = (Metric, f64)>, images: Option<u64>) -> Self {
        let estimate = |(metric, value)| {
            let is_accuracy = [Metric::TOP1, Metric::TOP5].contains(&metric);
            (metric, Estimate::of_accuracy(value, images.filter(|_| is_accuracy)))
        };
        Self { metrics: values.into_iter().map(estimate).collect(), images, ..Self::default() }
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.metrics.value(metric)
    }

    pub fn interval(&self, metric: Metric) -> Option<[f64; 2]> {
        self.metrics.get(metric)?.interval
    }

    /// Whether it was stored without the logits that the metric needs.
    pub fn is_unmeasured(&self, metric: Metric) -> bool {
        !self.from_logits && !self.is_from_results_file() && !Metric::WITHOUT_LOGITS.contains(&metric)
    }

    pub(super) fn is_from_results_file(&self) -> bool {
        self.step.is_none()
    }

    /// A score counts as `results.tsv` and reports show it, so that a directory and its table give one answer.
    pub fn meets(&self, target: Target) -> bool {
        let Some(value) = self.value(target.metric) else { return false };
        let shown = || format!("{value:.*}", target.metric.unit().decimals()).parse().unwrap_or(value);
        target.is_met_by(if self.is_from_results_file() { value } else { shown() })
    }
}

/// Of equals, the first is the best. Points without the metric never win.
pub fn best<'a>(points: impl IntoIterator<Item = &'a Point>, metric: Metric) -> Option<&'a Point> {
    let candidates = points.into_iter().filter_map(|point| Some((point, metric.badness(point.value(metric)?))));
    let (point, _) = candidates.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    Some(point)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_equals_is_best_and_a_missing_loss_never_is() {
        let point = |epoch, top1, loss: Option<f64>| {
            let values = [(Metric::TOP1, top1)].into_iter().chain(loss.map(|loss| (Metric::LOSS, loss)));
            Point { epoch, ..Point::with_values(values, None) }
        };
        let points = [point(1.0, 5.0, None), point(2.0, 9.0, Some(2.0)), point(3.0, 9.0, Some(1.0))];
        assert_eq!([Metric::TOP1, Metric::LOSS].map(|metric| best(&points, metric).unwrap().epoch), [2.0, 3.0]);
    }
}

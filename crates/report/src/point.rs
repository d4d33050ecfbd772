//! One checkpoint's result.

use dawnwatch_core::config::{ImageSize, Metric, Target};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;

/// One row. A results file gives only its first four fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub epoch: f64,
    pub hours: Option<f64>,
    pub top1: f64,
    pub top5: Option<f64>,
    pub step: Option<Step>,
    pub images: Option<u64>,
    pub image_size: Option<ImageSize>,
    pub loss: Option<f64>,
    /// What another trainer measured itself.
    pub trainer_top1: Option<f64>,
    /// Whether the evaluator compared the two before it wrote the row.
    pub is_checked: bool,
}

impl Point {
    pub fn of(score: &Score, clock: Clock) -> Self {
        let Row { epoch, hours, accuracies: [top1, top5] } = Row::of(score, clock);
        let Score { step, image_size, ref tally, .. } = *score;
        Self {
            epoch,
            hours,
            top1,
            top5: Some(top5),
            step: Some(step),
            images: Some(tally.images),
            image_size: Some(image_size),
            loss: tally.loss,
            trainer_top1: score.trainer_top1,
            is_checked: score.check.is_some(),
        }
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Top1 => Some(self.top1),
            Metric::Top5 => self.top5,
            Metric::Loss => self.loss,
        }
    }

    /// The metric's value, negated if it is an accuracy, so that sorting puts the best first.
    pub(super) fn lower_is_better(&self, metric: Metric) -> Option<f64> {
        let value = self.value(metric)?;
        Some(if metric == Metric::Loss { value } else { -value })
    }

    pub(super) fn is_from_results_file(&self) -> bool {
        self.step.is_none()
    }

    /// A score counts as `results.tsv` shows it, so that a directory and its table give one answer.
    pub fn meets(&self, target: Target) -> bool {
        let Some(value) = self.value(target.metric) else { return false };
        let shown = if self.is_from_results_file() { value } else { format!("{value:.2}").parse().unwrap_or(value) };
        shown >= target.percent
    }

    /// Wilson's 95% interval of an accuracy, if the number of images is known.
    pub fn interval(&self, metric: Metric) -> Option<[f64; 2]> {
        const Z: f64 = 1.959_963_984_540_054;
        let share = self.value(metric)? / 100.0;
        let images = self.images.filter(|&images| images > 0)? as f64;
        let centre = share + Z * Z / images / 2.0;
        let margin = Z * (share * (1.0 - share) / images + (Z / images / 2.0).powi(2)).sqrt();
        let scale = 1.0 + Z * Z / images;
        Some([centre - margin, centre + margin].map(|end| (100.0 * end / scale).clamp(0.0, 100.0)))
    }
}

/// Of equals, the first is the best. Points without the metric never win.
pub fn best<'a>(points: impl IntoIterator<Item = &'a Point>, metric: Metric) -> Option<&'a Point> {
    let candidates = points.into_iter().filter_map(|point| Some((point, point.lower_is_better(metric)?)));
    let (point, _) = candidates.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    Some(point)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_newcombes_examples() {
        // Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3.
        for (correct, images, expected) in
            [(81, 263, [25.53, 36.62]), (15, 148, [6.24, 16.05]), (0, 20, [0.0, 16.11]), (1, 29, [0.61, 17.18])]
        {
            let point =
                Point { top1: 100.0 * f64::from(correct) / images as f64, images: Some(images), ..Point::default() };
            assert_eq!(point.interval(Metric::Top1).unwrap().map(|end| (end * 100.0).round() / 100.0), expected);
        }
    }

    #[test]
    fn the_first_of_equals_is_best_and_a_missing_loss_never_is() {
        let point = |epoch, top1, loss| Point { epoch, top1, loss, ..Point::default() };
        let points = [point(1.0, 5.0, None), point(2.0, 9.0, Some(2.0)), point(3.0, 9.0, Some(1.0))];
        assert_eq!([Metric::Top1, Metric::Loss].map(|metric| best(&points, metric).unwrap().epoch), [2.0, 3.0]);
    }
}

//! From rows to answers: time to accuracy, comparisons, the page and the workbook.

mod chart;
mod curve;
pub mod dawnbench;
mod directory;
pub mod json;
pub mod page;
mod results_file;
pub mod seal;
pub mod text;
pub mod workbook;

use std::path::Path;

use anyhow::Result;

pub use curve::Curve;
pub use directory::{Details, State, Trainer};

use dawnwatch_storage as storage;

use crate::config::{Metric, Target};
use crate::run::clock::Clock;
use crate::run::names::Evaluation;
use crate::run::results::Row;
use crate::run::score::Score;

/// One row. A results file gives only its first four fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub epoch: f64,
    pub hours: Option<f64>,
    pub top1: f64,
    pub top5: Option<f64>,
    pub step: Option<u64>,
    pub images: Option<u64>,
    pub image_size: Option<usize>,
    pub loss: Option<f64>,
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
        }
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Top1 => Some(self.top1),
            Metric::Top5 => self.top5,
            Metric::Loss => self.loss,
        }
    }

    /// A score counts as `results.tsv` shows it, so that a directory and its table give one answer.
    pub fn meets(&self, target: Target) -> bool {
        let shown =
            |value: f64| if self.step.is_some() { format!("{value:.2}").parse().unwrap_or(value) } else { value };
        self.value(target.metric).is_some_and(|value| shown(value) >= target.percent)
    }

    /// Wilson's 95% interval of an accuracy, if the number of images is known.
    pub fn interval(&self, metric: Metric) -> Option<[f64; 2]> {
        const Z: f64 = 1.959_963_984_540_054;
        let (share, images) = (self.value(metric)? / 100.0, self.images.filter(|&images| images > 0)? as f64);
        let reach = Z * (share * (1.0 - share) / images + (Z / images / 2.0).powi(2)).sqrt();
        Some(
            [-reach, reach]
                .map(|by| (100.0 * (share + Z * Z / images / 2.0 + by) / (1.0 + Z * Z / images)).clamp(0.0, 100.0)),
        )
    }
}

/// Of equals, the first. Points without the metric never win.
pub fn best<'a>(points: impl IntoIterator<Item = &'a Point>, metric: Metric) -> Option<&'a Point> {
    let fault = |point: &Point| point.value(metric).map(|value| if metric == Metric::Loss { value } else { -value });
    let judged = points.into_iter().filter_map(|point| Some((fault(point)?, point)));
    judged.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, point)| point)
}

/// What is asked of the runs.
#[derive(Clone, Debug, Default)]
pub struct Question {
    pub target: Option<Target>,
    pub best_metric: Metric,
    pub cost_per_hour: Option<f64>,
}

impl Question {
    /// The accuracy that charts show.
    pub fn accuracy(&self) -> Metric {
        self.target
            .map_or(if self.best_metric == Metric::Top5 { Metric::Top5 } else { Metric::Top1 }, |target| target.metric)
    }

    pub fn cost(&self, point: &Point) -> Option<f64> {
        Some(point.hours? * self.cost_per_hour?)
    }
}

/// How runs are read.
pub struct Reading {
    pub evaluation: Evaluation,
    pub clock: Clock,
    /// The validation images behind a results file's rows.
    pub images: Option<u64>,
}

#[derive(Default)]
pub struct Run {
    pub path: String,
    /// `None` for a results file.
    pub state: Option<State>,
    /// In the order of training.
    pub points: Vec<Point>,
    pub training: Curve,
    /// Of the best checkpoint.
    pub details: Option<Details>,
    /// If our trainer made it.
    pub model: Option<String>,
}

impl Run {
    /// A model directory, or a results file.
    pub fn read(path: &Path, reading: &Reading, question: &Question) -> Result<Self> {
        let table = match storage::is_folder(path)? {
            Some(true) => {
                let (folder, name) = (storage::open(path)?, reading.evaluation.results());
                if let Some(run) = directory::read(&*folder, reading, question)? {
                    return run.checked(question);
                }
                let is_there = folder.stat(&name)?.is_some_and(|table| !table.is_folder);
                anyhow::ensure!(
                    is_there,
                    "{} has no run and no {name}; check the path and --eval_name",
                    path.display()
                );
                path.join(name)
            }
            _ => path.to_owned(),
        };
        let points =
            results_file::read(&table)?.into_iter().map(|point| Point { images: reading.images, ..point }).collect();
        Self { path: path.display().to_string(), points, ..Self::default() }.checked(question)
    }

    fn checked(self, question: &Question) -> Result<Self> {
        for (flag, metric) in [("--target", question.accuracy()), ("--best_metric", question.best_metric)] {
            anyhow::ensure!(
                self.state.is_some() || self.points.is_empty() || best(&self.points, metric).is_some(),
                "{} has no {metric} column, which {flag} needs; ask for top1",
                self.path
            );
        }
        Ok(self)
    }

    pub fn best(&self, question: &Question) -> Option<&Point> {
        best(&self.points, question.best_metric)
    }

    /// The first row at the target.
    pub fn crossing(&self, question: &Question) -> Option<&Point> {
        let target = question.target?;
        self.points.iter().find(|point| point.meets(target))
    }
}

/// Indices of `runs`, the winner first: by time to the target, and then by the best checkpoint.
pub fn ranking(runs: &[Run], question: &Question) -> Vec<usize> {
    let key = |run: &Run| {
        let hours = run.crossing(question).map_or(f64::INFINITY, |point| point.hours.unwrap_or(f64::MAX));
        let value = run.best(question).and_then(|point| point.value(question.best_metric));
        (hours, value.map_or(f64::INFINITY, |value| if question.best_metric == Metric::Loss { value } else { -value }))
    };
    let mut order: Vec<_> = runs.iter().map(key).enumerate().collect();
    order.sort_by(|(_, a), (_, b)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    order.into_iter().map(|(index, _)| index).collect()
}

fn percent(correct: u64, images: u64) -> Option<f64> {
    (images > 0).then(|| 100.0 * correct as f64 / images as f64)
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
            let point = Point { top1: percent(correct, images).unwrap(), images: Some(images), ..Point::default() };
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

//! The page's section on a run's best checkpoint: its metrics, mistakes, confidence, classes and slices.

use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::tally::Confusion;
use dawnwatch_metrics::{Estimate, Metric};

use super::groups::GroupTable;
use super::matrix::Matrix;
use super::reliability::Reliability;
use crate::chart::Figure;
use crate::criteria::Criteria;
use crate::details::Details;
use crate::phrases::{self, printable};
use crate::point::best;
use crate::run::Run;
use crate::run_label::RunLabel;

pub struct Breakdown {
    pub run: RunLabel,
    pub epoch: String,
    pub metrics: Vec<MetricRow>,
    pub matrix: Option<Matrix>,
    pub reliability: Option<Reliability>,
    pub classes: Option<GroupTable>,
    pub class_chart: Option<Figure>,
    /// One for each attribute.
    pub slices: Vec<GroupTable>,
    pub confusions: Vec<ConfusedPair>,
}

pub struct MetricRow {
    pub title: String,
    pub is_chosen: bool,
    pub value: String,
    pub interval: String,
    /// The epoch that this metric would choose, if that is another.
    pub better: String,
}

impl Breakdown {
    /// `None` for a results file, and for a run without rows.
    pub fn new(run_index: usize, runs: &[Run], criteria: &Criteria) -> Option<Self> {
        let run = &runs[run_index];
        let details = run.details.as_ref()?;
        let tally = &details.score.tally;
        let classes = GroupTable::of_classes(&details.classes(), run.is_worth_showing(Metric::TOP5));
        let row = |(metric, Estimate { value, interval }): (Metric, Estimate)| {
            let better = best(&run.points, metric).and_then(|point| {
                let other = point.value(metric).filter(|&other| metric.show(other) != metric.show(value))?;
                Some(format!("{} at {}", metric.show(other), format_epoch(point.epoch)))
            });
            MetricRow {
                title: metric.to_string(),
                is_chosen: metric == criteria.best_metric(run.problem()),
                value: metric.show(value),
                interval: interval.map(|ends| phrases::interval(ends, metric)).unwrap_or_default(),
                better: better.unwrap_or_default(),
            }
        };
        Some(Self {
            run: RunLabel::new(run_index, runs),
            epoch: format_epoch(details.score.epoch),
            metrics: tally.metrics.iter().filter(|&(metric, _)| run.is_worth_showing(metric)).map(row).collect(),
            matrix: Matrix::of(details),
            reliability: tally.calibration.as_ref().and_then(|calibration| Reliability::new(run_index, calibration)),
            class_chart: classes.as_ref().and_then(|table| table.chart(run_index)),
            classes,
            slices: GroupTable::of_slices(details.slices(), &run.leading_metrics(criteria)),
            confusions: tally.confusions.iter().map(|pair| ConfusedPair::new(pair, details)).collect(),
        })
    }
}

pub struct ConfusedPair {
    pub label: String,
    pub predicted: String,
    /// `3 images`.
    pub images: String,
}

impl ConfusedPair {
    pub fn new(pair: &Confusion, details: &Details) -> Self {
        Self {
            label: printable(&details.class_name(pair.label)),
            predicted: printable(&details.class_name(pair.predicted)),
            images: counted(pair.images as usize, "image"),
        }
    }
}

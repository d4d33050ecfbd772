//! The charts that all runs share: the chosen metric by time and by epoch, the losses and the training's speed.

use dawnwatch_metrics::Metric;

use crate::chart::{Band, Chart, DataPoint, Figure, Series, XAxis};
use crate::criteria::Criteria;
use crate::curve::Sample;
use crate::point::Point;
use crate::run::Run;
use crate::{human_time, phrases};

/// A run with more phases than this is not shaded.
const MAX_BANDS: usize = 50;

pub struct Charts {
    pub figures: Vec<Figure>,
    /// The name of the run whose phases are shaded, if there are several runs.
    pub shaded_run: Option<String>,
    pub has_means: bool,
}

impl Charts {
    pub fn new(runs: &[Run], criteria: &Criteria) -> Self {
        let shaded = run_to_shade(runs);
        let loss = training_chart("Training loss", runs, shaded, |sample| sample.loss);
        let speed = training_chart("Training images per second", runs, shaded, |sample| sample.images_per_second);
        let metric = criteria.charted_metric(Run::problem_of(runs));
        let has_epochs = runs.iter().flat_map(|run| &run.points).any(|point| x_value(point, XAxis::Epoch).is_some());
        let of_loss = (Metric::LOSS, if has_epochs { XAxis::Epoch } else { XAxis::Time });
        let of_validation = [(metric, XAxis::Time), (metric, XAxis::Epoch)]
            .into_iter()
            .chain((metric != Metric::LOSS).then_some(of_loss));
        let charts = of_validation.map(|(metric, x_axis)| metric_chart(metric, x_axis, runs, shaded, criteria));
        let charts = charts.chain([loss, Chart { y_from_zero: true, ..speed }]);
        let shaded_run = if runs.len() > 1 { shaded.map(|run| run.names.title.clone()) } else { None };
        Self { figures: charts.filter_map(Chart::lay_out).collect(), shaded_run, has_means: with_means(runs).is_some() }
    }
}

/// The curve of `--average` is drawn only for a lone run, where it can have a colour of its own.
fn with_means(runs: &[Run]) -> Option<&Run> {
    runs.first().filter(|run| runs.len() == 1 && !run.means.is_empty())
}

/// Only one run's phases can be shaded: of several runs, the first that changes its image size.
fn run_to_shade(runs: &[Run]) -> Option<&Run> {
    match runs {
        [only] => Some(only),
        _ => runs.iter().find(|run| bands(run, XAxis::Epoch).len() > 1),
    }
}

fn x_value(point: &Point, x_axis: XAxis) -> Option<f64> {
    match x_axis {
        XAxis::Time => Some(point.hours? * human_time::HOUR),
        XAxis::Epoch => dawnwatch_core::config::known_epoch(point.epoch),
        XAxis::Rank | XAxis::Confidence => None,
    }
}

fn metric_chart(metric: Metric, x_axis: XAxis, runs: &[Run], shaded: Option<&Run>, criteria: &Criteria) -> Chart {
    let target = criteria.target.filter(|target| target.metric == metric);
    let data_point = |point: &Point| Some(DataPoint { x: x_value(point, x_axis)?, y: point.value(metric)? });
    let mut series = Vec::new();
    for (run_index, run) in runs.iter().enumerate() {
        series.push(Series {
            run_index,
            points: run.points.iter().filter_map(data_point).collect(),
            crossing: target.and(run.first_at_target(criteria)).and_then(data_point),
        });
    }
    series.extend(with_means(runs).map(|run| Series {
        run_index: 1,
        points: run.means.iter().filter_map(data_point).collect(),
        crossing: target.and(run.first_mean_at_target(criteria)).and_then(data_point),
    }));
    Chart {
        title: format!("Validation {} by {}", phrases::with_unit(metric), x_axis.title()),
        x_axis,
        series,
        bands: shaded.map(|run| bands(run, x_axis)).unwrap_or_default(),
        target,
        y_from_zero: false,
        decimals: metric.unit().decimals(),
    }
}

fn training_chart(title: &str, runs: &[Run], shaded: Option<&Run>, y_value: fn(&Sample) -> f64) -> Chart {
    let mut series = Vec::new();
    for (run_index, run) in runs.iter().enumerate() {
        let samples = run.training.samples.iter();
        let points = samples.map(|sample| DataPoint { x: sample.epoch, y: y_value(sample) }).collect();
        series.push(Series { run_index, points, crossing: None });
    }
    Chart {
        title: title.to_owned(),
        x_axis: XAxis::Epoch,
        series,
        bands: shaded.map(|run| bands(run, XAxis::Epoch)).unwrap_or_default(),
        target: None,
        y_from_zero: false,
        decimals: 2,
    }
}

/// A checkpoint's image size is that of the training that led up to it, so each band ends at a checkpoint.
fn bands(run: &Run, x_axis: XAxis) -> Vec<Band> {
    let mut bands: Vec<Band> = Vec::new();
    for point in &run.points {
        let Some(x) = x_value(point, x_axis) else { continue };
        let Some(image_size) = point.image_size else { continue };
        let previous_end = bands.last().map_or(0.0, |last| last.span.end);
        let end = x.max(previous_end);
        match bands.last_mut() {
            Some(last) if last.image_size == image_size => last.span.end = end,
            _ => bands.push(Band { span: previous_end..end, image_size }),
        }
    }
    if bands.len() > MAX_BANDS { Vec::new() } else { bands }
}

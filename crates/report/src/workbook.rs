//! The report as a workbook, whose numbers are numbers in every locale.

mod ranking;
mod sheet;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use dawnwatch_core::run::metrics_table::{MAX_TRAINER_METRICS, column_title};
use dawnwatch_core::run::results::header;
use dawnwatch_metrics::{Estimates, Metric, Problem};
use rust_xlsxwriter::{Chart, ChartAxis, ChartLegendPosition, ChartType, Workbook, Worksheet, XlsxError};

use super::criteria::Criteria;
use super::human_time::{DAY, HOUR, round_intervals};
use super::phrases;
use super::point::{Point, best};
use super::report::Report;
use super::run::Run;
use super::seal;
use super::seeds::Summary;
use sheet::{Cell, new_sheet};

const RESULTS_SHEET: &str = "Results";
const RESULTS_TITLES: [&str; 9] =
    ["epoch", "hours", "top1Accuracy", "top5Accuracy", "imageSize", "loss", "step", "run", "time"];
const METRICS_SHEET: &str = "Metrics";
/// Each metric follows, then the trainer's own numbers, and then the intervals.
const METRICS_TITLES: [&str; 4] = ["run", "epoch", "hours", "step"];
const CLASS_TITLES: &[&str] =
    &["class", "images", "top1Accuracy", "top5Accuracy", "epoch", "run", "precision", "recall", "f1"];
const SLICE_TITLES: [&str; 7] = ["attribute", "value", "images", "top1Accuracy", "top5Accuracy", "epoch", "run"];
const TRAINER_TITLES: &[&str] = &["epoch", "top1Accuracy", "trainerTop1", "run"];
const SEEDS_TITLES: &[&str] =
    &["seeds", "reached", "medianHours", "minHours", "maxHours", "medianBest", "minBest", "maxBest", "runs"];
const NOTES_TITLES: &[&str] = &["run", "topic", "note"];
const EPOCH_COLUMN: u16 = 0;
const RUN_COLUMN: u16 = 7;
const TIME_COLUMN: u16 = 8;
const CHART_COLUMN: u16 = 10;
/// A spreadsheet's times are in days. These show them as `12m 52s` and as `2h 03m`.
const MINUTES_FORMAT: &str = r#"[m]"m" ss"s""#;
const HOURS_FORMAT: &str = r#"[h]"h" mm"m""#;
const MAX_TICKS: f64 = 8.0;
/// Excel's limit.
const MAX_SERIES: usize = 255;

pub fn render(report: &Report) -> Result<Vec<u8>> {
    let mut bytes = build(report).context("cannot make the workbook")?;
    // An archive ends with the length of its comment, and the seal becomes that comment.
    let comment_len = bytes.last_chunk_mut().context("the workbook is empty")?;
    *comment_len = (seal::len() as u16).to_le_bytes();
    Ok(seal::sealed(bytes))
}

fn build(report: &Report) -> Result<Vec<u8>, XlsxError> {
    let Report { runs, criteria, .. } = report;
    let mut workbook = Workbook::new();
    let metrics =
        Vec::from_iter(Metric::ALL.into_iter().filter(|&it| runs.iter().any(|run| best(&run.points, it).is_some())));
    let of_trainers = runs.iter().flat_map(|run| &run.points).flat_map(|point| point.trainer_metrics.keys());
    let of_trainers = Vec::from_iter(BTreeSet::from_iter(of_trainers).into_iter().take(MAX_TRAINER_METRICS));
    let names = || metrics.iter().map(|metric| metric.name().to_owned());
    let ends = || names().flat_map(|name| [format!("{name}_low"), format!("{name}_high")]);
    let later_titles = Vec::from_iter(names().chain(of_trainers.iter().map(|name| column_title(name))).chain(ends()));
    let metrics_titles = Vec::from_iter(METRICS_TITLES.into_iter().chain(later_titles.iter().map(String::as_str)));
    let later_titles = Vec::from_iter(names().chain(ends()));
    let slice_titles = Vec::from_iter(SLICE_TITLES.into_iter().chain(later_titles.iter().map(String::as_str)));
    let average_titles = Vec::from_iter(METRICS_TITLES.into_iter().chain(later_titles.iter().map(String::as_str)));
    workbook.push_worksheet(results_sheet(runs, criteria, &metrics)?);
    for (name, titles, rows) in [
        (METRICS_SHEET, &metrics_titles[..], metrics_rows(runs, |run| &run.points, &metrics, &of_trainers)),
        ("Average", &average_titles[..], metrics_rows(runs, |run| &run.means, &metrics, &[])),
        ("Classes", CLASS_TITLES, class_rows(runs)),
        ("Slices", &slice_titles[..], slice_rows(runs, &metrics)),
        ("Trainer", TRAINER_TITLES, trainer_rows(runs)),
        ("Seeds", SEEDS_TITLES, seeds_rows(report)),
        ("Notes", NOTES_TITLES, notes_rows(runs)),
    ] {
        if !rows.is_empty() {
            workbook.push_worksheet(new_sheet(name, titles, rows)?);
        }
    }
    if runs.len() > 1 {
        // It opens on this one, but programs read the first.
        workbook.push_worksheet(ranking::sheet(report)?);
    }
    workbook.save_to_buffer()
}

/// `metrics` are those of the other sheet, which the chart is drawn from.
fn results_sheet(runs: &[Run], criteria: &Criteria, metrics: &[Metric]) -> Result<Worksheet, XlsxError> {
    let rows = runs.iter().flat_map(|run| {
        let name = run.names.folder.clone();
        run.points.iter().map(move |point| results_row(&name, point, Run::problem_of(runs)))
    });
    let (problem, mut titles) = (Run::problem_of(runs), RESULTS_TITLES);
    titles.iter_mut().zip(header(problem).split_whitespace()).for_each(|(title, of_table)| *title = of_table);
    let mut sheet = new_sheet(RESULTS_SHEET, &titles, rows)?;
    sheet.set_column_width(RUN_COLUMN, 30)?;
    let charted = criteria.charted_metric(problem);
    if let Some(place) = metrics.iter().position(|&metric| metric == charted) {
        sheet.insert_chart(1, CHART_COLUMN, &chart(runs, charted, (METRICS_TITLES.len() + place) as u16))?;
    }
    Ok(sheet)
}

fn results_row(run_name: &str, point: &Point, problem: Problem) -> Vec<Cell> {
    let [first, second] = Metric::headline(problem).map(|metric| Cell::of(metric, point.value(metric)));
    vec![
        Cell::Number(Some(point.epoch), "General"),
        Cell::Number(point.hours, "0.000000"),
        first,
        second,
        match point.image_size {
            Some(size) if !size.is_square() => Cell::Text(size.to_string()),
            square => Cell::Number(square.map(|size| size.height as f64), "0"),
        },
        Cell::of(Metric::LOSS, point.value(Metric::LOSS)),
        Cell::Number(point.step.map(|step| step.0 as f64), "0"),
        Cell::text(run_name),
        Cell::Number(point.hours.map(|hours| hours / 24.0), time_format(point.hours.unwrap_or(0.0) * HOUR)),
    ]
}

fn time_format(seconds: f64) -> &'static str {
    if seconds < HOUR { MINUTES_FORMAT } else { HOURS_FORMAT }
}

/// Puts the ticks at round times, a second or more apart.
fn format_time_axis(axis: &mut ChartAxis, runs: &[Run]) {
    let longest = runs.iter().flat_map(|run| &run.points).filter_map(|point| point.hours).fold(0.0, f64::max) * HOUR;
    axis.set_num_format(time_format(longest));
    if let Some(interval) = round_intervals().find(|&interval| interval >= 1.0 && interval * MAX_TICKS >= longest) {
        axis.set_min(0).set_major_unit(interval / DAY);
    }
}

fn chart(runs: &[Run], metric: Metric, y_column: u16) -> Chart {
    let all_have_hours = runs.iter().flat_map(|run| &run.points).all(|point| point.hours.is_some());
    let x_column = if all_have_hours { TIME_COLUMN } else { EPOCH_COLUMN };
    let mut chart = Chart::new(ChartType::ScatterStraightWithMarkers);
    let mut first_row = 1;
    for run in runs.iter().filter(|run| !run.points.is_empty()).take(MAX_SERIES) {
        let last_row = first_row + run.points.len() as u32 - 1;
        // The name is a reference, since a literal one could pass for a formula.
        chart
            .add_series()
            .set_name((RESULTS_SHEET, first_row, RUN_COLUMN))
            .set_categories((RESULTS_SHEET, first_row, x_column, last_row, x_column))
            .set_values((METRICS_SHEET, first_row, y_column, last_row, y_column));
        first_row = last_row + 1;
    }
    chart.title().set_name("Time to accuracy");
    chart.x_axis().set_name(RESULTS_TITLES[usize::from(x_column)]).set_num_format("General");
    if all_have_hours {
        format_time_axis(chart.x_axis(), runs);
    }
    chart.y_axis().set_name(&phrases::with_unit(metric)).set_num_format("General");
    chart.legend().set_position(ChartLegendPosition::Bottom);
    chart.set_width(720).set_height(420);
    chart
}

/// Our top-1 beside the trainer's own, where it has recorded one.
fn trainer_rows(runs: &[Run]) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for run in runs {
        let name = run.names.folder.clone();
        for point in run.points.iter().filter(|point| point.trainer_top1.is_some()) {
            rows.push(vec![
                Cell::Number(Some(point.epoch), "General"),
                Cell::of(Metric::TOP1, point.value(Metric::TOP1)),
                Cell::Number(point.trainer_top1, "0.00"),
                Cell::text(&name),
            ]);
        }
    }
    rows
}

/// One for each set of runs that differ only in their seed.
fn seeds_rows(Report { runs, criteria, ranking, .. }: &Report) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for set in ranking.iter().filter(|set| set.len() > 1) {
        let summary = Summary::of(runs, set, criteria);
        let reached = criteria.target.map(|_| summary.reached as f64);
        let mut cells = vec![Cell::Number(Some(set.len() as f64), "0"), Cell::Number(reached, "0")];
        for (spread, format) in [(summary.hours, "0.000000"), (summary.best, "0.00##")] {
            let [lowest, highest] = [0, 1].map(|end| spread.range.map(|range| range[end]));
            cells.extend([spread.median, lowest, highest].map(|number| Cell::Number(number, format)));
        }
        cells.push(Cell::text(&Vec::from_iter(set.iter().map(|&index| &*runs[index].names.folder)).join(", ")));
        rows.push(cells);
    }
    rows
}

fn notes_rows(runs: &[Run]) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for run in runs {
        let name = run.names.folder.clone();
        rows.extend(run.shareable_notes().iter().map(|(title, note)| [&name, *title, note].map(Cell::text).into()));
    }
    rows
}

fn values(estimates: &Estimates, metrics: &[Metric]) -> impl Iterator<Item = Cell> {
    metrics.iter().map(|&metric| Cell::of(metric, estimates.value(metric)))
}

fn intervals(estimates: &Estimates, metrics: &[Metric]) -> impl Iterator<Item = Cell> {
    let end =
        |metric: Metric, end: usize| Cell::of(metric, estimates.get(metric).and_then(|it| Some(it.interval?[end])));
    metrics.iter().flat_map(move |&metric| [end(metric, 0), end(metric, 1)])
}

fn metrics_rows(
    runs: &[Run],
    curve: fn(&Run) -> &[Point],
    metrics: &[Metric],
    of_trainers: &[&String],
) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for run in runs {
        let name = run.names.folder.clone();
        for point in curve(run) {
            let step = Cell::Number(point.step.map(|step| step.0 as f64), "0");
            let mut cells = vec![
                Cell::text(&name),
                Cell::Number(Some(point.epoch), "General"),
                Cell::Number(point.hours, "0.000000"),
                step,
            ];
            cells.extend(values(&point.metrics, metrics));
            cells.extend(
                of_trainers.iter().map(|&name| Cell::Number(point.trainer_metrics.get(name).copied(), "General")),
            );
            cells.extend(intervals(&point.metrics, metrics));
            rows.push(cells);
        }
    }
    rows
}

/// Of each run's best checkpoint, as are the slices.
fn class_rows(runs: &[Run]) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for (name, details) in runs.iter().filter_map(|run| Some((run.names.folder.clone(), run.details.as_ref()?))) {
        for class in details.classes() {
            let mut cells = vec![Cell::text(&class.name), Cell::Number(Some(class.images as f64), "0")];
            cells.extend([class.top1, class.top5].map(|rate| Cell::Number(rate, "0.00")));
            cells.extend([Cell::Number(Some(details.score.epoch), "General"), Cell::text(&name)]);
            cells.extend([class.precision, class.recall, class.f1].map(|rate| Cell::Number(rate, "0.00")));
            rows.push(cells);
        }
    }
    rows
}

fn slice_rows(runs: &[Run], metrics: &[Metric]) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for (name, details) in runs.iter().filter_map(|run| Some((run.names.folder.clone(), run.details.as_ref()?))) {
        for slice in details.slices() {
            let mut cells = vec![
                Cell::text(&slice.attribute),
                Cell::text(&slice.value),
                Cell::Number(Some(slice.images as f64), "0"),
            ];
            cells.extend(values(&slice.metrics, &[Metric::TOP1, Metric::TOP5]));
            cells.extend([Cell::Number(Some(details.score.epoch), "General"), Cell::text(&name)]);
            cells.extend(values(&slice.metrics, metrics).chain(intervals(&slice.metrics, metrics)));
            rows.push(cells);
        }
    }
    rows
}

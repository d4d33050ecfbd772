//! The report as a workbook, whose numbers are numbers in every locale.

use anyhow::{Context, Result};
use dawnwatch_core::config::Metric;
use rust_xlsxwriter::{Chart, ChartAxis, ChartLegendPosition, ChartType, Format, Workbook, Worksheet, XlsxError};

use super::criteria::Criteria;
use super::details::{Details, Group};
use super::human_time::{DAY, HOUR, round_intervals};
use super::point::Point;
use super::run::Run;
use super::seal;
use super::seeds::{self, Summary};

const RESULTS_SHEET: &str = "Results";
const RESULTS_TITLES: [&str; 9] =
    ["epoch", "hours", "top1Accuracy", "top5Accuracy", "imageSize", "loss", "step", "run", "time"];
const GROUP_TITLES: &[&str] = &["images", "top1Accuracy", "top5Accuracy", "epoch", "run"];
const TRAINER_TITLES: &[&str] = &["epoch", "top1Accuracy", "trainerTop1", "run"];
const SEEDS_TITLES: &[&str] =
    &["seeds", "reached", "medianHours", "minHours", "maxHours", "medianBest", "minBest", "maxBest", "runs"];
const NOTES_TITLES: &[&str] = &["run", "topic", "note"];
const EPOCH_COLUMN: u16 = 0;
const TOP1_COLUMN: u16 = 2;
const TOP5_COLUMN: u16 = 3;
const RUN_COLUMN: u16 = 7;
const TIME_COLUMN: u16 = 8;
const CHART_COLUMN: u16 = 10;
/// A spreadsheet's times are in days. These show them as `12m 52s` and as `2h 03m`.
const MINUTES_FORMAT: &str = r#"[m]"m" ss"s""#;
const HOURS_FORMAT: &str = r#"[h]"h" mm"m""#;
const MAX_TICKS: f64 = 8.0;
/// Excel's limits.
const MAX_TEXT_CHARS: usize = 32_000;
const MAX_SERIES: usize = 255;

enum Cell {
    /// Never a formula or a number, whatever it says.
    Text(String),
    /// With its format.
    Number(Option<f64>, &'static str),
}

impl Cell {
    fn text(text: &str) -> Self {
        Self::Text(text.chars().take(MAX_TEXT_CHARS).collect())
    }
}

pub fn render(runs: &[Run], criteria: &Criteria) -> Result<Vec<u8>> {
    let mut bytes = build(runs, criteria).context("cannot make the workbook")?;
    // An archive ends with the length of its comment, and the seal becomes that comment.
    let comment_len = bytes.last_chunk_mut().context("the workbook is empty")?;
    *comment_len = (seal::len() as u16).to_le_bytes();
    Ok(seal::sealed(bytes))
}

fn build(runs: &[Run], criteria: &Criteria) -> Result<Vec<u8>, XlsxError> {
    let mut workbook = Workbook::new();
    workbook.push_worksheet(results_sheet(runs, criteria)?);
    let class_titles = [&["class"][..], GROUP_TITLES].concat();
    let slice_titles = [&["attribute", "value"][..], GROUP_TITLES].concat();
    for (name, titles, rows) in [
        ("Classes", &class_titles[..], group_rows(runs, Details::classes)),
        ("Slices", &slice_titles[..], group_rows(runs, Details::slices)),
        ("Trainer", TRAINER_TITLES, trainer_rows(runs)),
        ("Seeds", SEEDS_TITLES, seeds_rows(runs, criteria)),
        ("Notes", NOTES_TITLES, notes_rows(runs)),
    ] {
        if !rows.is_empty() {
            workbook.push_worksheet(new_sheet(name, titles, rows)?);
        }
    }
    workbook.save_to_buffer()
}

fn new_sheet(name: &str, titles: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> Result<Worksheet, XlsxError> {
    let mut sheet = Worksheet::new();
    sheet.set_name(name)?;
    sheet.set_freeze_panes(1, 0)?;
    sheet.write_row_with_format(0, 0, titles.iter().copied(), &Format::new().set_bold())?;
    sheet.set_column_range_width(0, titles.len() as u16 - 1, 14)?;
    for (row, cells) in (1..).zip(rows) {
        for (column, cell) in (0..).zip(cells) {
            match cell {
                Cell::Text(text) => {
                    sheet.write_string(row, column, text)?;
                }
                Cell::Number(Some(number), format) if !number.is_nan() => {
                    sheet.write_number_with_format(row, column, number, &Format::new().set_num_format(format))?;
                }
                Cell::Number(..) => {}
            }
        }
    }
    Ok(sheet)
}

fn results_sheet(runs: &[Run], criteria: &Criteria) -> Result<Worksheet, XlsxError> {
    let rows = runs.iter().flat_map(|run| {
        let name = run.name_among(runs);
        run.points.iter().map(move |point| results_row(&name, point))
    });
    let mut sheet = new_sheet(RESULTS_SHEET, &RESULTS_TITLES, rows)?;
    sheet.set_column_width(RUN_COLUMN, 30)?;
    if runs.iter().any(|run| !run.points.is_empty()) {
        sheet.insert_chart(1, CHART_COLUMN, &accuracy_chart(runs, criteria))?;
    }
    Ok(sheet)
}

fn results_row(run_name: &str, point: &Point) -> Vec<Cell> {
    vec![
        Cell::Number(Some(point.epoch), "General"),
        Cell::Number(point.hours, "0.000000"),
        Cell::Number(Some(point.top1), "0.00"),
        Cell::Number(point.top5, "0.00"),
        match point.image_size {
            Some(size) if !size.is_square() => Cell::Text(size.to_string()),
            square => Cell::Number(square.map(|size| size.height as f64), "0"),
        },
        Cell::Number(point.loss, "0.0000"),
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

fn accuracy_chart(runs: &[Run], criteria: &Criteria) -> Chart {
    let all_have_hours = runs.iter().flat_map(|run| &run.points).all(|point| point.hours.is_some());
    let x_column = if all_have_hours { TIME_COLUMN } else { EPOCH_COLUMN };
    let y_column = if criteria.charted_metric() == Metric::Top5 { TOP5_COLUMN } else { TOP1_COLUMN };
    let mut chart = Chart::new(ChartType::ScatterStraightWithMarkers);
    let mut first_row = 1;
    for run in runs.iter().filter(|run| !run.points.is_empty()).take(MAX_SERIES) {
        let last_row = first_row + run.points.len() as u32 - 1;
        // The name is a reference, since a literal one could pass for a formula.
        chart
            .add_series()
            .set_name((RESULTS_SHEET, first_row, RUN_COLUMN))
            .set_categories((RESULTS_SHEET, first_row, x_column, last_row, x_column))
            .set_values((RESULTS_SHEET, first_row, y_column, last_row, y_column));
        first_row = last_row + 1;
    }
    chart.title().set_name("Time to accuracy");
    chart.x_axis().set_name(RESULTS_TITLES[usize::from(x_column)]).set_num_format("General");
    if all_have_hours {
        format_time_axis(chart.x_axis(), runs);
    }
    chart.y_axis().set_name(&format!("{} (%)", criteria.charted_metric())).set_num_format("General");
    chart.legend().set_position(ChartLegendPosition::Bottom);
    chart.set_width(720).set_height(420);
    chart
}

/// Our top-1 beside the trainer's own, where it has recorded one.
fn trainer_rows(runs: &[Run]) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for run in runs {
        let name = run.name_among(runs);
        for point in run.points.iter().filter(|point| point.trainer_top1.is_some()) {
            rows.push(vec![
                Cell::Number(Some(point.epoch), "General"),
                Cell::Number(Some(point.top1), "0.00"),
                Cell::Number(point.trainer_top1, "0.00"),
                Cell::text(&name),
            ]);
        }
    }
    rows
}

/// One for each set of runs that differ only in their seed.
fn seeds_rows(runs: &[Run], criteria: &Criteria) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for set in seeds::sets(runs).into_iter().filter(|set| set.len() > 1) {
        let summary = Summary::of(runs, &set, criteria);
        let reached = criteria.target.map(|_| summary.reached as f64);
        let mut cells = vec![Cell::Number(Some(set.len() as f64), "0"), Cell::Number(reached, "0")];
        for (spread, format) in [(summary.hours, "0.000000"), (summary.best, "0.00##")] {
            let [lowest, highest] = [0, 1].map(|end| spread.range.map(|range| range[end]));
            cells.extend([spread.median, lowest, highest].map(|number| Cell::Number(number, format)));
        }
        cells.push(Cell::text(&Vec::from_iter(set.iter().map(|&index| runs[index].name_among(runs))).join(", ")));
        rows.push(cells);
    }
    rows
}

fn notes_rows(runs: &[Run]) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for run in runs {
        let name = run.name_among(runs);
        rows.extend(run.shareable_notes().iter().map(|(title, note)| [&name, *title, note].map(Cell::text).into()));
    }
    rows
}

/// The classes or the slices of each run's best checkpoint.
fn group_rows(runs: &[Run], groups_of: fn(&Details) -> Vec<Group<'_>>) -> Vec<Vec<Cell>> {
    let mut rows = Vec::new();
    for run in runs {
        let Some(details) = &run.details else { continue };
        let name = run.name_among(runs);
        for group in groups_of(details) {
            let mut cells = Vec::from_iter(group.attribute.map(Cell::text));
            cells.extend([
                Cell::text(&group.name),
                Cell::Number(Some(group.images as f64), "0"),
                Cell::Number(group.top1, "0.00"),
                Cell::Number(group.top5, "0.00"),
                Cell::Number(Some(details.score.epoch), "General"),
                Cell::text(&name),
            ]);
            rows.push(cells);
        }
    }
    rows
}

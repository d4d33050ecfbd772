//! The report as a workbook, whose numbers are numbers in every locale.

use anyhow::{Context, Result};
use rust_xlsxwriter::{Chart, ChartLegendPosition, ChartType, Format, Workbook, Worksheet, XlsxError};

use super::directory::Group;
use super::{Details, Question, Run, seal};
use crate::config::Metric;

const RESULTS: &str = "Results";
/// Excel's limits.
const LONGEST_TEXT: usize = 32_000;
const MOST_SERIES: usize = 255;

enum Cell<'a> {
    /// Never a formula or a number, whatever it says.
    Text(&'a str),
    /// With its format.
    Number(Option<f64>, &'static str),
}

fn sheet<'a>(name: &str, titles: &[&str], rows: impl Iterator<Item = Vec<Cell<'a>>>) -> Result<Worksheet, XlsxError> {
    let mut sheet = Worksheet::new();
    sheet.set_name(name)?.set_freeze_panes(1, 0)?.write_row_with_format(
        0,
        0,
        titles.iter().copied(),
        &Format::new().set_bold(),
    )?;
    sheet.set_column_range_width(0, titles.len() as u16 - 1, 14)?;
    for (row, cells) in (1..).zip(rows) {
        for (column, cell) in (0..).zip(cells) {
            match cell {
                Cell::Text(text) => {
                    sheet.write_string(row, column, String::from_iter(text.chars().take(LONGEST_TEXT)))?;
                }
                Cell::Number(Some(number), format) => {
                    sheet.write_number_with_format(row, column, number, &Format::new().set_num_format(format))?;
                }
                Cell::Number(None, _) => {}
            }
        }
    }
    Ok(sheet)
}

fn results(runs: &[Run], question: &Question) -> Result<Worksheet, XlsxError> {
    let rows = runs.iter().flat_map(|run| {
        run.points.iter().map(|point| {
            vec![
                Cell::Number(Some(point.epoch), "General"),
                Cell::Number(point.hours, "0.000000"),
                Cell::Number(Some(point.top1), "0.00"),
                Cell::Number(point.top5, "0.00"),
                Cell::Number(point.image_size.map(|size| size as f64), "0"),
                Cell::Number(point.loss, "0.0000"),
                Cell::Number(point.step.map(|step| step as f64), "0"),
                Cell::Text(&run.path),
            ]
        })
    });
    let mut sheet =
        sheet(RESULTS, &["epoch", "hours", "top1Accuracy", "top5Accuracy", "imageSize", "loss", "step", "run"], rows)?;
    sheet.set_column_width(7, 30)?;

    let is_timed = runs.iter().flat_map(|run| &run.points).all(|point| point.hours.is_some());
    let (x, y) = (u16::from(is_timed), if question.accuracy() == Metric::Top5 { 3 } else { 2 });
    let (mut chart, mut first) = (Chart::new(ChartType::ScatterStraightWithMarkers), 1);
    for run in runs.iter().filter(|run| !run.points.is_empty()).take(MOST_SERIES) {
        let last = first + run.points.len() as u32 - 1;
        // The name is a reference, since a literal one could pass for a formula.
        chart
            .add_series()
            .set_name((RESULTS, first, 7))
            .set_categories((RESULTS, first, x, last, x))
            .set_values((RESULTS, first, y, last, y));
        first = last + 1;
    }
    chart.title().set_name("Time to accuracy");
    chart.x_axis().set_name(if is_timed { "hours" } else { "epoch" }).set_num_format("General");
    chart.y_axis().set_name(&format!("{} (%)", question.accuracy())).set_num_format("General");
    chart.legend().set_position(ChartLegendPosition::Bottom);
    if first > 1 {
        sheet.insert_chart(1, 9, chart.set_width(720).set_height(420))?;
    }
    Ok(sheet)
}

/// Of each run's best checkpoint; `None` if no run has any.
fn groups(
    name: &str,
    titles: &[&str],
    runs: &[Run],
    of: fn(&Details) -> Vec<Group<'_>>,
) -> Result<Option<Worksheet>, XlsxError> {
    let known = runs.iter().filter_map(|run| Some((run, run.details.as_ref()?)));
    let all: Vec<_> = known
        .flat_map(|(run, details)| of(details).into_iter().map(move |group| (run, details.score.epoch, group)))
        .collect();
    let rows = all.iter().map(|(run, epoch, group)| {
        let cells = [
            Cell::Text(&group.name),
            Cell::Number(Some(group.images as f64), "0"),
            Cell::Number(group.top1, "0.00"),
            Cell::Number(group.top5, "0.00"),
            Cell::Number(Some(*epoch), "General"),
            Cell::Text(&run.path),
        ];
        group.attribute.map(Cell::Text).into_iter().chain(cells).collect()
    });
    let titles = [titles, &["images", "top1Accuracy", "top5Accuracy", "epoch", "run"]].concat();
    (!all.is_empty()).then(|| sheet(name, &titles, rows)).transpose()
}

pub fn render(runs: &[Run], question: &Question) -> Result<Vec<u8>> {
    let build = || {
        let mut workbook = Workbook::new();
        workbook.push_worksheet(results(runs, question)?);
        let others = [
            groups("Classes", &["class"], runs, Details::classes)?,
            groups("Slices", &["attribute", "value"], runs, Details::slices)?,
        ];
        others.into_iter().flatten().for_each(|sheet| workbook.push_worksheet(sheet));
        workbook.save_to_buffer()
    };
    let mut bytes = build().context("cannot make the workbook")?;
    // An archive ends with the length of its comment.
    *bytes.last_chunk_mut().context("the workbook is empty")? = (seal::len() as u16).to_le_bytes();
    Ok(seal::sealed(bytes))
}

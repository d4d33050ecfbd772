//! A sheet of rows under their titles.

use dawnwatch_metrics::{Metric, Unit};
use rust_xlsxwriter::{Format, Worksheet, XlsxError};

/// Excel's limit.
const MAX_TEXT_CHARS: usize = 32_000;

pub enum Cell {
    /// Never a formula or a number, whatever it says.
    Text(String),
    /// With its format.
    Number(Option<f64>, &'static str),
}

impl Cell {
    pub fn of(metric: Metric, value: Option<f64>) -> Self {
        Self::Number(value, if metric.unit() == Unit::Percent { "0.00" } else { "0.0000" })
    }

    pub fn text(text: &str) -> Self {
        Self::Text(text.chars().take(MAX_TEXT_CHARS).collect())
    }
}

pub fn new_sheet(
    name: &str,
    titles: &[&str],
    rows: impl IntoIterator<Item = Vec<Cell>>,
) -> Result<Worksheet, XlsxError> {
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

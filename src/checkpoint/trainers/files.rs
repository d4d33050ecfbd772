//! The YAML and CSV files that trainers keep beside their checkpoints. One that cannot be used only causes a warning,
//! since what it would have said is then marked as assumed.

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde_json::Value;

use crate::config::text;
use crate::table::Table;

const MAX_LOG_BYTES: u64 = 256 << 20;

/// The value, or else a warning that it is passed over.
pub fn usable<T>(place: &str, value: Result<Option<T>>) -> Option<T> {
    value.unwrap_or_else(|error| {
        log::warn!("cannot follow {place}: {error:#}");
        None
    })
}

/// `Null` if the file is not there.
pub fn read_yaml(run: &dyn Storage, name: &str) -> Value {
    let parse = || -> Result<Option<Value>> {
        let Some(bytes) = run.read(name, text::MAX_BYTES)? else { return Ok(None) };
        Ok(Some(serde_saphyr::from_str(&text::decode(&bytes))?))
    };
    usable(&run.locate(name), parse()).unwrap_or_default()
}

/// The numbers in the rows whose `column` holds `wanted`, under their columns' titles. Later rows come first, since a
/// resumed run logs some steps again.
pub fn logged_numbers(run: &dyn Storage, name: &str, column: &str, wanted: f64) -> Vec<(String, f64)> {
    let parse = || -> Result<Option<Table>> {
        let Some(bytes) = run.read(name, MAX_LOG_BYTES)? else { return Ok(None) };
        let text = text::decode(&bytes);
        // The trainer may be half way through a line.
        let whole_lines = &text[..text.rfind('\n').unwrap_or(0)];
        Table::find(whole_lines, |keys| keys.iter().any(|key| key == column))
    };
    let Some(Table { header, rows }) = usable(&run.locate(name), parse()) else { return Vec::new() };
    let Some(index) = header.iter().position(|title| title == column) else { return Vec::new() };
    let mut numbers = Vec::new();
    for row in rows.iter().rev().filter(|row| row.cell(index).parse() == Ok(wanted)) {
        let cells = header.iter().enumerate();
        numbers.extend(cells.filter_map(|(index, title)| Some((title.clone(), row.cell(index).parse().ok()?))));
    }
    numbers
}

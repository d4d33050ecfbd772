//! The YAML and CSV files that trainers keep beside their checkpoints. One that cannot be used only causes a warning,
//! since what it would have said is then marked as assumed.

use std::collections::HashMap;

use anyhow::Result;
use dawnwatch_core::config::text;
use dawnwatch_core::table::Table;
use dawnwatch_storage::Storage;
use serde_json::Value;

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

/// A CSV log, with its rows by the number in one column.
struct Log {
    table: Table,
    /// By the bits of that number.
    rows: HashMap<u64, Vec<usize>>,
}

impl Log {
    fn read(run: &dyn Storage, name: &str, column: &str) -> Result<Option<Self>> {
        let Some(bytes) = run.read(name, MAX_LOG_BYTES)? else { return Ok(None) };
        let text = text::decode(&bytes);
        // The trainer may be half way through a line.
        let whole_lines = &text[..text.rfind('\n').unwrap_or(0)];
        let Some(table) = Table::find(whole_lines, |keys| keys.iter().any(|key| key == column))? else {
            return Ok(None);
        };
        let Some(column) = table.header.iter().position(|title| title == column) else { return Ok(None) };
        let mut rows: HashMap<u64, Vec<usize>> = HashMap::new();
        for (index, row) in table.rows.iter().enumerate() {
            if let Ok(number) = row.cell(column).parse::<f64>() {
                rows.entry(number.to_bits()).or_default().push(index);
            }
        }
        Ok(Some(Self { table, rows }))
    }
}

/// Keeps the log that it read last, because each checkpoint asks, and a long run's log is long too.
#[derive(Default)]
pub struct Logs {
    last_read: Option<(String, Log)>,
}

impl Logs {
    /// The numbers in the rows whose `column` holds `wanted`, under their columns' titles. Later rows come first, since
    /// a resumed run logs some steps again.
    pub fn numbers(&mut self, run: &dyn Storage, name: &str, column: &str, wanted: f64) -> Vec<(String, f64)> {
        let place = run.locate(name);
        let Some(file) = usable(&place, run.stat(name)) else { return Vec::new() };
        let identity = format!("{name} {} {column}", file.version);
        self.last_read.take_if(|(last, _)| *last != identity);
        if self.last_read.is_none() {
            self.last_read = usable(&place, Log::read(run, name, column)).map(|log| (identity, log));
        }
        let Some((_, Log { table, rows })) = &self.last_read else { return Vec::new() };
        let mut numbers = Vec::new();
        for &index in rows.get(&wanted.to_bits()).into_iter().flatten().rev() {
            let row = &table.rows[index];
            let cells = table.header.iter().enumerate();
            numbers.extend(cells.filter_map(|(index, title)| Some((title.clone(), row.cell(index).parse().ok()?))));
        }
        numbers
    }
}

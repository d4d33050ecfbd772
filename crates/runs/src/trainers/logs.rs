//! The YAML and CSV files that trainers keep beside their checkpoints. One that cannot be used is named in a warning.
//! What it would have said is then assumed, and the accuracy that it would have given confirms nothing.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use dawnwatch_core::config::text;
use dawnwatch_core::table::Table;
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::metric_names::{is_accuracy, is_validation_metric};

const MAX_LOG_BYTES: u64 = 256 << 20;

/// `Null` if the file is not there.
pub fn read_yaml(run: &dyn Storage, name: &str) -> Value {
    let parse = || -> Result<Option<Value>> {
        let Some(bytes) = run.read(name, text::MAX_BYTES)? else { return Ok(None) };
        Ok(Some(serde_saphyr::from_str(&text::decode(&bytes))?))
    };
    let parsed = parse().inspect_err(|error| log::warn!("cannot follow {}: {error:#}", run.locate(name)));
    parsed.ok().flatten().unwrap_or_default()
}

/// A CSV log, with its rows by the number in one column.
struct Log {
    table: Table,
    column: usize,
    /// By the bits of that number.
    rows: HashMap<u64, Vec<usize>>,
}

impl Log {
    fn read(run: &dyn Storage, name: &str, column: &str) -> Result<Option<Self>> {
        let Some(bytes) = run.read(name, MAX_LOG_BYTES)? else { return Ok(None) };
        let text = text::decode(&bytes);
        // The trainer may be half way through a line.
        let whole_lines = &text[..text.rfind('\n').unwrap_or(0)];
        if whole_lines.trim().is_empty() {
            return Ok(None);
        }
        let without_column = || format!("it has no header with the column `{column}`");
        let table =
            Table::find(whole_lines, |keys| keys.iter().any(|key| key == column))?.with_context(without_column)?;
        let column = table.header.iter().position(|title| title == column).with_context(without_column)?;
        let mut rows: HashMap<u64, Vec<usize>> = HashMap::new();
        for (index, row) in table.rows.iter().enumerate() {
            if let Ok(number) = row.cell(column).parse::<f64>() {
                rows.entry(number.to_bits()).or_default().push(index);
            }
        }
        Ok(Some(Self { table, rows, column }))
    }

    /// What is wrong with the first cell that should hold a number that we need, and does not.
    fn first_fault(&self) -> Option<String> {
        let Table { header, rows } = &self.table;
        let needed = (0..header.len()).filter(|&index| index == self.column || is_validation_metric(&header[index]));
        let mut cells =
            needed.flat_map(|index| rows.iter().map(move |row| (row.line, &header[index], row.cell(index))));
        let (line, title, cell) = cells.find(|(.., cell)| !cell.is_empty() && cell.parse::<f64>().is_err())?;
        Some(format!("line {line} has `{cell}` under {title}, which is not a number"))
    }
}

/// Keeps the log that it read last, because each checkpoint asks, and a long run's log is long too.
#[derive(Default)]
pub struct Logs {
    /// The file and its version, and its content unless it is empty.
    last_read: Option<(String, Option<Log>)>,
    warnings_given: HashSet<String>,
}

impl Logs {
    fn warn_once(&mut self, run: &dyn Storage, name: &str, cause: &str) {
        let warning = format!("cannot check rows against the trainer's accuracy in {}: {cause}", run.locate(name));
        if self.warnings_given.insert(warning.clone()) {
            log::warn!("{warning}");
        }
    }

    /// Says so if the log that was read last has no column that we know for an accuracy.
    pub fn note_missing_accuracy(&mut self, run: &dyn Storage, name: &str) {
        let log = self.last_read.as_ref().and_then(|(_, log)| log.as_ref());
        if log.is_some_and(|log| !log.table.header.iter().any(|title| is_accuracy(title))) {
            self.warn_once(run, name, "no column is named like a validation top-1, as `val_acc` is");
        }
    }

    fn refresh(&mut self, run: &dyn Storage, name: &str, column: &str) -> Result<()> {
        let identity = run.stat(name)?.map(|file| format!("{name} {} {column}", file.version));
        self.last_read.take_if(|(last, _)| Some(&*last) != identity.as_ref());
        if let Some(identity) = identity.filter(|_| self.last_read.is_none()) {
            let log = Log::read(run, name, column)?;
            if let Some(fault) = log.as_ref().and_then(Log::first_fault) {
                self.warn_once(run, name, &fault);
            }
            self.last_read = Some((identity, log));
        }
        Ok(())
    }

    /// The numbers in the rows whose `column` holds `wanted`, under their columns' titles. Later rows come first, since
    /// a resumed run logs some steps again.
    pub fn numbers(&mut self, run: &dyn Storage, name: &str, column: &str, wanted: f64) -> Vec<(String, f64)> {
        if let Err(error) = self.refresh(run, name, column) {
            self.warn_once(run, name, &format!("{error:#}"));
        }
        let Some((_, Some(Log { table, rows, .. }))) = &self.last_read else { return Vec::new() };
        let mut numbers = Vec::new();
        for &index in rows.get(&wanted.to_bits()).into_iter().flatten().rev() {
            let row = &table.rows[index];
            let cells = table.header.iter().enumerate();
            numbers.extend(cells.filter_map(|(index, title)| Some((title.clone(), row.cell(index).parse().ok()?))));
        }
        numbers
    }
}

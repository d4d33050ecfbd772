//! The evaluator's rows on standard output, and a sweep's live table on the terminal.

use std::io::{IsTerminal, stderr, stdout};
use std::sync::Mutex;

use dawnwatch_core::progress::Progress;
use dawnwatch_core::run::results::{Row, header};
use dawnwatch_eval::Audience;
use dawnwatch_storage::locked;

use super::terminal;

pub struct RowPrinter {
    shows_progress: bool,
    last_header: Mutex<String>,
}

impl RowPrinter {
    pub fn new(shows_progress: bool) -> Self {
        Self { shows_progress, last_header: Mutex::default() }
    }
}

/// A spreadsheet must not take a folder's name for a formula, or for several cells.
fn as_cell(name: &str) -> String {
    let prefix = if name.starts_with(['=', '+', '-', '@', '"']) { "./" } else { "" };
    format!("{prefix}{}", name.replace(char::is_control, "\u{fffd}"))
}

impl Audience for RowPrinter {
    fn row(&self, row: Row, run: Option<&str>) {
        let with_cell = |line: &str, cell: &str| format!("{}\t{cell}\n", line.trim_end_matches('\n'));
        let (titles, line) = match run {
            None => (header(row.problem).to_owned(), row.to_string()),
            // The table shows them.
            Some(_) if stdout().is_terminal() && stderr().is_terminal() => return,
            Some(run) => (with_cell(header(row.problem), "run"), with_cell(&row.to_string(), &as_cell(run))),
        };
        let mut last_header = locked(&self.last_header);
        terminal::print(&format!("{}{line}", if *last_header == titles { "" } else { &titles }));
        *last_header = titles;
    }

    fn progress(&self, progress: Progress) {
        if self.shows_progress {
            terminal::show_progress(progress);
        }
    }

    fn table(&self, lines: &[String], is_final: bool) {
        if stderr().is_terminal() {
            terminal::show_table(lines, is_final);
        }
    }
}

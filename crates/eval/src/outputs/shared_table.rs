//! The tables of evaluators with `--shared`.
//!
//! Any of them may write a table, but only by swapping out the content that it read before its last listing. A row
//! waits for the rows before it, so that a table only grows.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::metrics_table;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::results::{Row, header};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::run::shared_table::{SharedTable, Synced};
use dawnwatch_core::run::table_file::WhenEmpty;
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Problem;
use dawnwatch_storage::Storage;

use super::interface::{Output, OutputContext, TableChanged};
use super::metrics_lines::{Changes, MetricsLines};
use crate::settings::OutputSettings;

struct Table {
    file: SharedTable,
    rows: BTreeMap<Step, String>,
}

impl Table {
    fn new(name: String, header: &str, when_empty: WhenEmpty) -> Self {
        Self { file: SharedTable::new(name, header, when_empty), rows: BTreeMap::new() }
    }

    fn insert(&mut self, score: &Score, clock: Clock) {
        self.rows.insert(score.step, Row::of(score, clock).to_string());
        // Another evaluator may have been given the other `--clock`.
        for clock in [Clock::Wall, Clock::Train] {
            self.file.register_known_row(score.step, Row::of(score, clock).to_string());
        }
    }
}

pub struct SwappedTable {
    clock: Clock,
    whole: Table,
    partial: Table,
    unconfirmed: Table,
    held_back_from: Option<Step>,
}

impl SwappedTable {
    pub fn new(settings: &OutputSettings, problem: Problem) -> Self {
        Self {
            clock: settings.clock,
            whole: Table::new(settings.names.results(), header(problem), WhenEmpty::HeaderOnly),
            partial: Table::new(settings.names.partial_results(), header(problem), WhenEmpty::NoFile),
            unconfirmed: Table::new(settings.names.unconfirmed_results(), header(problem), WhenEmpty::NoFile),
            held_back_from: Some(Step(0)),
        }
    }
}

impl Output for SwappedTable {
    fn insert(&mut self, score: &Score) {
        self.whole.rows.remove(&score.step);
        self.partial.rows.remove(&score.step);
        self.unconfirmed.rows.remove(&score.step);
        if score.status == Status::Unconfirmed {
            self.unconfirmed.insert(score, self.clock);
        } else if score.covers_all_images() {
            self.whole.insert(score, self.clock);
        } else if score.is_partial() {
            self.partial.insert(score, self.clock);
        }
    }

    fn before_listing(&mut self, storage: &dyn Storage) -> Result<()> {
        self.whole.file.read(storage)?;
        self.partial.file.read(storage)?;
        self.unconfirmed.file.read(storage)
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let first_pending = context.lister.first_pending(context.backlog);
        // Rows stay in order even if the file cannot be written.
        self.held_back_from = first_pending;
        let whole = self.whole.file.sync(context.storage, &self.whole.rows, first_pending)?;
        let partial = self.partial.file.sync(context.storage, &self.partial.rows, first_pending)?;
        let unconfirmed = self.unconfirmed.file.sync(context.storage, &self.unconfirmed.rows, first_pending)?;
        let (Synced::Before(whole_end), Synced::Before(partial_end), Synced::Before(_)) = (whole, partial, unconfirmed)
        else {
            bail!(TableChanged)
        };
        self.held_back_from = whole_end.max(partial_end);
        Ok(())
    }

    fn held_back_from(&self) -> Option<Step> {
        self.held_back_from
    }
}

pub struct SwappedMetrics {
    names: EvalNames,
    clock: Clock,
    /// By each clock, since another evaluator may have been given the other.
    lines: [(Clock, MetricsLines); 2],
    table: Table,
}

impl SwappedMetrics {
    pub fn new(settings: &OutputSettings, problem: Problem) -> Self {
        let lines = [Clock::Wall, Clock::Train].map(|clock| (clock, MetricsLines::new(problem, clock)));
        let [name, _] = settings.names.metrics();
        let table = Table::new(name, &lines[0].1.header(), WhenEmpty::NoFile);
        Self { names: settings.names.clone(), clock: settings.clock, lines, table }
    }
}

impl Output for SwappedMetrics {
    fn insert(&mut self, score: &Score) {
        let Table { file, rows } = &mut self.table;
        for (clock, lines) in &mut self.lines {
            let Changes { new_header, lines } = lines.insert(score);
            new_header.iter().for_each(|header| file.set_header(header));
            for (step, line) in lines {
                line.iter().for_each(|line| file.register_known_row(step, line.clone()));
                if *clock == self.clock {
                    rows.remove(&step);
                    rows.extend(line.map(|line| (step, line)));
                }
            }
        }
    }

    fn before_listing(&mut self, storage: &dyn Storage) -> Result<()> {
        self.table.file.name = metrics_table::file_name(storage, &self.names)?;
        self.table.file.read(storage)
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        match self.table.file.sync(context.storage, &self.table.rows, context.lister.first_pending(context.backlog))? {
            Synced::Before(_) => Ok(()),
            Synced::TableChanged => bail!(TableChanged),
        }
    }
}

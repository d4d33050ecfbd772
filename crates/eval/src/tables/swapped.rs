//! The tables and events of evaluators with `--shared`.
//!
//! Any of them may write a table, but only by swapping out the content that it read before its last listing. A row
//! waits for the rows before it, so that a table only grows.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::events;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::results::{Row, WhenEmpty};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::shared_table::{SharedTable, Synced, before};
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Storage, StorageHandle};

use super::writer::{TableWriter, WriteOutcome};

struct Table {
    file: SharedTable,
    rows: BTreeMap<Step, Row>,
}

impl Table {
    fn new(name: String, when_empty: WhenEmpty) -> Self {
        Self { file: SharedTable::new(name, when_empty), rows: BTreeMap::new() }
    }

    fn insert(&mut self, score: &Score, clock: Clock) {
        self.rows.insert(score.step, Row::of(score, clock));
        // Another evaluator may have been given the other `--clock`.
        for clock in [Clock::Wall, Clock::Train] {
            self.file.register_known_row(score.step, Row::of(score, clock));
        }
    }
}

pub struct SwappedTables {
    storage: StorageHandle,
    clock: Clock,
    whole: Table,
    partial: Table,
    end: Option<Step>,
    events_name: String,
    event_records: BTreeMap<Step, Vec<u8>>,
}

impl SwappedTables {
    pub fn new(storage: StorageHandle, names: &EvalNames, clock: Clock) -> Self {
        Self {
            storage,
            clock,
            whole: Table::new(names.results(), WhenEmpty::HeaderOnly),
            partial: Table::new(names.partial_results(), WhenEmpty::NoFile),
            end: Some(Step(0)),
            events_name: names.shared_events(),
            event_records: BTreeMap::new(),
        }
    }
}

impl TableWriter for SwappedTables {
    fn insert(&mut self, score: &Score) {
        self.whole.rows.remove(&score.step);
        self.partial.rows.remove(&score.step);
        self.event_records.remove(&score.step);
        if score.covers_all_images() {
            self.whole.insert(score, self.clock);
            self.event_records.insert(score.step, events::of_score(score).to_record());
        } else if score.is_partial() {
            self.partial.insert(score, self.clock);
        }
    }

    fn read(&mut self) -> Result<()> {
        self.whole.file.read(&*self.storage)?;
        self.partial.file.read(&*self.storage)
    }

    fn write(&mut self, first_pending: Option<Step>) -> Result<WriteOutcome> {
        let whole = self.whole.file.sync(&*self.storage, &self.whole.rows, first_pending)?;
        let partial = self.partial.file.sync(&*self.storage, &self.partial.rows, first_pending)?;
        let (Synced::Before(whole_end), Synced::Before(partial_end)) = (whole, partial) else {
            return Ok(WriteOutcome::TableChanged);
        };
        self.end = whole_end.max(partial_end);
        Ok(WriteOutcome::UpToDate)
    }

    fn first_held_back_step(&self) -> Option<Step> {
        self.end
    }

    /// All share one file in step order, because TensorBoard treats a decreasing step as a rollback.
    fn rewrite_events(&self, outputs: &dyn Storage) -> Result<()> {
        events::restore(outputs, &self.events_name, before(&self.event_records, self.end).map(|(_, record)| record))
    }
}

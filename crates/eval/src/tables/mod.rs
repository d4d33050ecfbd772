//! The stage that derives `results.tsv`, `results.partial.tsv` and TensorBoard's events from the scores.

mod appended;
mod swapped;
mod writer;

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::{Sharing, Storage, StorageHandle};

pub use writer::WriteOutcome;

use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::{Step, WallTime};

use super::settings::OutputSettings;
use appended::AppendedTables;
use swapped::SwappedTables;
use writer::TableWriter;

pub struct Tables {
    writer: Box<dyn TableWriter>,
    sharing: Sharing,
    clock: Clock,
    /// Whether this evaluator's own scores are partial, and so which table it prints.
    is_partial: bool,
    name: String,
    /// Each step's last row, and when it was scored.
    latest: BTreeMap<Step, (Row, WallTime)>,
    unprinted: BTreeMap<Step, Row>,
    /// Why the last write failed, if it did.
    failure: Option<anyhow::Error>,
}

impl Tables {
    pub fn new(storage: StorageHandle, settings: &OutputSettings, sharing: Sharing, is_partial: bool) -> Self {
        let OutputSettings { names, clock, .. } = settings;
        let writer: Box<dyn TableWriter> = match sharing {
            Sharing::Alone => Box::new(AppendedTables::new(storage, names, *clock)),
            Sharing::Shared => Box::new(SwappedTables::new(storage, names, *clock)),
        };
        Self {
            writer,
            sharing,
            clock: *clock,
            is_partial,
            name: if is_partial { names.partial_results() } else { names.results() },
            latest: BTreeMap::new(),
            unprinted: BTreeMap::new(),
            failure: None,
        }
    }

    /// The file that this evaluator's rows go to.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn insert(&mut self, score: &Score) {
        self.writer.insert(score);
        let belongs_to_own_table = if self.is_partial { score.is_partial() } else { score.covers_all_images() };
        if score.status == Status::Abandoned {
            self.latest.remove(&score.step);
            self.unprinted.remove(&score.step);
        }
        if !belongs_to_own_table {
            return;
        }
        let row = Row::of(score, self.clock);
        let is_new = match self.latest.insert(score.step, (row, score.evaluated_at)) {
            None => true,
            // A lone evaluator prints each score that it makes. Shared ones print each change in the table.
            Some((_, scored_at)) if self.sharing == Sharing::Alone => scored_at != score.evaluated_at,
            Some((earlier_row, _)) => earlier_row != row,
        };
        if is_new {
            self.unprinted.insert(score.step, row);
        }
    }

    /// To be called before each listing.
    pub fn read(&mut self) -> Result<()> {
        self.writer.read()
    }

    /// A failure only causes a warning: a spreadsheet may hold the file locked, and the scores are safe.
    pub fn write_after_listing(&mut self, first_pending: Option<Step>) -> WriteOutcome {
        match self.writer.write(first_pending) {
            Ok(written) => {
                self.failure = None;
                written
            }
            Err(error) => {
                if self.failure.is_none() {
                    log::warn!("{error:#}. Scoring goes on, and the table is written when it can be");
                }
                self.failure = Some(error);
                WriteOutcome::Failed
            }
        }
    }

    /// A shared table has to wait for the next listing, which shows what the others have written.
    pub fn write_after_score(&mut self) {
        if self.sharing == Sharing::Alone {
            self.write_after_listing(None);
        }
    }

    /// Fails if the last write did. An evaluator must not exit as if a stale table were complete.
    pub fn ensure_last_write_succeeded(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// The first step whose row is held back, if any is.
    pub fn first_held_back_step(&self) -> Option<Step> {
        self.writer.first_held_back_step()
    }

    /// The rows that have not been printed yet and are not held back, in step order.
    pub fn take_new_rows(&mut self) -> Vec<Row> {
        if self.sharing == Sharing::Shared && self.failure.is_some() {
            // Only a successful write shows which rows are held back.
            return Vec::new();
        }
        let held_back = self.first_held_back_step().map(|end| self.unprinted.split_off(&end)).unwrap_or_default();
        let ready = std::mem::replace(&mut self.unprinted, held_back);
        ready.into_values().collect()
    }

    pub fn append_event(&mut self, score: &Score) -> Result<()> {
        self.writer.append_event(score)
    }

    pub fn rewrite_events(&self, outputs: &dyn Storage) -> Result<()> {
        self.writer.rewrite_events(outputs)
    }
}

//! The stage that derives `results.tsv`, `results.partial.tsv` and TensorBoard's events from the scores.

mod appended;
mod swapped;
mod writer;

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::{SharedStorage, Sharing, Storage};

pub use writer::Written;

use super::settings::OutputSettings;
use crate::run::clock::Clock;
use crate::run::results::Row;
use crate::run::score::Score;
use crate::units::{Step, WallTime};
use appended::AppendedTables;
use swapped::SwappedTables;
use writer::TableWriter;

pub struct Tables {
    writer: Box<dyn TableWriter>,
    clock: Clock,
    /// Whether this evaluator's own scores are partial, and so which table it prints.
    is_partial: bool,
    name: String,
    /// When each step was scored, so that only a new score is printed again.
    scored_at: BTreeMap<Step, WallTime>,
    unprinted: BTreeMap<Step, Row>,
    /// Why the last write failed, if it did.
    failure: Option<anyhow::Error>,
}

impl Tables {
    pub fn new(storage: SharedStorage, settings: &OutputSettings, sharing: Sharing, is_partial: bool) -> Self {
        let OutputSettings { names, clock, .. } = settings;
        let writer: Box<dyn TableWriter> = match sharing {
            Sharing::Alone => Box::new(AppendedTables::new(storage, names, *clock)),
            Sharing::Shared => Box::new(SwappedTables::new(storage, names, *clock)),
        };
        Self {
            writer,
            clock: *clock,
            is_partial,
            name: if is_partial { names.partial_results() } else { names.results() },
            scored_at: BTreeMap::new(),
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
        let is_printed = if self.is_partial { score.is_partial() } else { score.is_whole() };
        let earlier_time = self.scored_at.insert(score.step, score.evaluated_at);
        if is_printed && earlier_time != Some(score.evaluated_at) {
            self.unprinted.insert(score.step, Row::of(score, self.clock));
        }
    }

    /// To be called before each listing.
    pub fn read(&mut self) -> Result<()> {
        self.writer.read()
    }

    /// A failure only causes a warning: a spreadsheet may hold the file locked, and the scores are safe.
    pub fn write_after_listing(&mut self, first_pending: Option<Step>) -> Written {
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
                Written::Failed
            }
        }
    }

    pub fn write_after_score(&mut self) {
        if self.writer.writes_at_once() {
            self.write_after_listing(None);
        }
    }

    /// Fails if the last write did. An evaluator must not exit as if a stale table were complete.
    pub fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// The first step whose row is held back, if any is.
    pub fn end(&self) -> Option<Step> {
        self.writer.end()
    }

    /// The rows that have not been printed yet and are not held back, in step order.
    pub fn take_new_rows(&mut self) -> Vec<Row> {
        let held_back = self.end().map(|end| self.unprinted.split_off(&end)).unwrap_or_default();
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

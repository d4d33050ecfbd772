//! The tables and events of an evaluator that works alone. It appends to them as each score arrives.

use anyhow::Result;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::events::{self, EventFile};
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::results::{ResultsFile, Row, WhenEmpty};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_storage::StorageHandle;

use super::writer::{TableWriter, WriteOutcome};

pub struct AppendedTables {
    storage: StorageHandle,
    clock: Clock,
    whole: ResultsFile,
    partial: ResultsFile,
    events: EventFile,
}

impl AppendedTables {
    pub fn new(storage: StorageHandle, names: &EvalNames, clock: Clock) -> Self {
        Self {
            storage,
            clock,
            whole: ResultsFile::new(names.results(), WhenEmpty::HeaderOnly),
            partial: ResultsFile::new(names.partial_results(), WhenEmpty::NoFile),
            events: EventFile::new(&format!("{}/", names.folder())),
        }
    }
}

impl TableWriter for AppendedTables {
    fn insert(&mut self, score: &Score) {
        let row = Row::of(score, self.clock);
        self.whole.set(score.step, score.covers_all_images().then_some(row));
        self.partial.set(score.step, score.is_partial().then_some(row));
    }

    fn write(&mut self, _first_pending: Option<Step>) -> Result<WriteOutcome> {
        self.whole.sync(&*self.storage)?;
        self.partial.sync(&*self.storage)?;
        Ok(WriteOutcome::UpToDate)
    }

    fn append_event(&mut self, score: &Score) -> Result<()> {
        if !score.covers_all_images() {
            return Ok(());
        }
        self.events.add(&*self.storage, &events::of_score(score))?;
        self.storage.flush()
    }
}

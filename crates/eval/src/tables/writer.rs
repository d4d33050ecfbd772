//! The two ways of writing the tables and TensorBoard's events have this in common.

use anyhow::Result;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;

#[derive(Clone, Copy, PartialEq)]
pub enum WriteOutcome {
    UpToDate,
    /// Another evaluator has changed a table since it was read.
    TableChanged,
    Failed,
}

pub trait TableWriter {
    /// Changes the tables in memory.
    fn insert(&mut self, score: &Score);

    /// Called before each listing.
    fn read(&mut self) -> Result<()> {
        Ok(())
    }

    /// `first_pending` is the first step whose row is still to come.
    fn write(&mut self, first_pending: Option<Step>) -> Result<WriteOutcome>;

    /// The first step whose row is held back, if any is.
    fn first_held_back_step(&self) -> Option<Step> {
        None
    }

    /// Called just before a new score is stored.
    fn append_event(&mut self, _score: &Score) -> Result<()> {
        Ok(())
    }

    /// Called when the report is written, with the storage that it is written to.
    fn rewrite_events(&self, _outputs: &dyn Storage) -> Result<()> {
        Ok(())
    }
}

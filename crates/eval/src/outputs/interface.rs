//! What every output implements. The scores are the truth, and an output is only ever derived from them.

use anyhow::Result;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_report::Criteria;
use dawnwatch_storage::Storage;

use crate::attempt::NewScore;
use crate::averages::Averages;
use crate::backlog::Backlog;
use crate::listing::Lister;
use crate::run_directory::Run;
use crate::score_store::ScoreStore;
use crate::scoring::Scorer;
use crate::settings::OutputSettings;

pub trait Output {
    /// Told of each score once it is stored, whoever stored it and whenever. It replaces any earlier one of its step.
    fn insert(&mut self, _score: &Score) {}

    /// Makes the output show the scores, whatever has become of it and wherever an earlier write was interrupted.
    fn write(&mut self, context: &mut OutputContext) -> Result<()>;

    /// Writes what must not be lost if the process dies just after this score is stored. A failure ends the evaluator.
    fn before_score(&mut self, _new: &NewScore, _context: &mut OutputContext) -> Result<()> {
        Ok(())
    }

    /// For an output that has to be read before the scores are.
    fn before_listing(&mut self, _storage: &dyn Storage) -> Result<()> {
        Ok(())
    }

    /// For an output that has work under way when the evaluator exits.
    fn close(&mut self, _context: &mut OutputContext) {}

    /// The first step whose row waits for an earlier one, if any does.
    fn held_back_from(&self) -> Option<Step> {
        None
    }
}

/// What an output may use.
pub struct OutputContext<'a> {
    /// Where it writes.
    pub storage: &'a dyn Storage,
    pub model_dir: &'a dyn Storage,
    pub settings: &'a OutputSettings,
    /// Those of the settings, as far as this run allows.
    pub criteria: &'a Criteria,
    pub scorer: &'a Scorer,
    pub run: &'a mut Run,
    pub lister: &'a Lister,
    pub backlog: &'a Backlog,
    pub scores: &'a ScoreStore,
    pub averages: &'a Averages,
    /// The first step whose row the table holds back, if it holds back any.
    pub held_back_from: Option<Step>,
    /// Whether the evaluator exits next.
    pub is_ending: bool,
}

/// Another evaluator has changed the table since it was read, so the directory has to be listed again.
#[derive(Debug, thiserror::Error)]
#[error("another evaluator is writing the table")]
pub struct TableChanged;

//! Letting the trainer's checkpoints go. One that has its score is kept only for as long as `--average` needs it.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::averaging::Needed;
use dawnwatch_core::run::names::AVERAGING;
use dawnwatch_core::units::Step;
use dawnwatch_runs::directory::RunDirectory;
use dawnwatch_storage::Storage;

pub struct Releaser {
    /// The versions of the scored checkpoints that are still held.
    kept: BTreeMap<Step, u64>,
    /// Whether the trainer is ours, and deletes by these scores. Its checkpoints are not held, so it has to be asked.
    asks_trainer: bool,
    /// `None` until the trainer has been told.
    asked: Option<Option<Needed>>,
}

impl Releaser {
    pub fn new(asks_trainer: bool) -> Self {
        Self { kept: BTreeMap::new(), asks_trainer, asked: None }
    }

    pub fn note_scored(&mut self, step: Step, version: u64) {
        self.kept.insert(step, version);
    }

    pub fn keep_only(
        &mut self,
        needed: Option<Needed>,
        directory: &mut dyn RunDirectory,
        outputs: &dyn Storage,
    ) -> Result<()> {
        let is_spare = |step: &Step| needed.as_ref().is_none_or(|needed| !needed.contains(*step));
        for (step, version) in self.kept.extract_if(.., |step, _| is_spare(step)) {
            directory.release(step, version);
        }
        if self.asks_trainer && self.asked.as_ref() != Some(&needed) {
            match &needed {
                Some(needed) => needed.write(outputs)?,
                None if outputs.stat(AVERAGING)?.is_some() => outputs.delete(AVERAGING)?,
                None => {}
            }
            self.asked = Some(needed);
        }
        Ok(())
    }
}

//! The checkpoints that a run still has, for a command that only reads them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::run::names;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Entry, Storage};

use crate::evidence::stored::StoredScores;
use crate::flags::Flags;
use crate::resolve::schedule::Schedule;
use crate::watch::discovery::Discovery;

/// They are numbered as the stored scores are. Nothing is held, so an evaluator may be at work on the run.
pub fn checkpoints(storage: &dyn Storage, flags: &Flags, stored: &StoredScores) -> Result<BTreeMap<Step, Entry>> {
    if flags.pattern.is_none() && RunFile::read_if_ours(storage)?.is_some() {
        return Ok(names::checkpoints_among(storage.list("")?.unwrap_or_default()));
    }
    let scan = Discovery::new(flags.pattern.as_ref(), false, Duration::ZERO).scan(storage)?;
    let numbered = Schedule::resolve(flags, &scan.files, stored)?.numbering.number(&scan.files);
    Ok(numbered.checkpoints.into_iter().map(|(step, found)| (step, found.file.entry)).collect())
}

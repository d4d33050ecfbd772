//! Whether a run is still being trained, told without opening its network or its images.

use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::run::names::{RUN_LOCK, TRAINER_LOCK};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::WallTime;
use dawnwatch_models::checkpoint::folder_of;
use dawnwatch_storage::Storage;

use crate::flags::Flags;
use crate::record::{Reading, Record};
use crate::search::FoundRun;
use crate::trainers::interface::{Epoch, Places};
use crate::watch::discovery::{Discovery, State};
use crate::watch::markers::DoneFile;

/// A run looks finished once it has been quiet this long, and also for this many of its longest gaps.
pub const QUIET_TIME: Duration = Duration::from_secs(3600);
const QUIET_GAPS: u32 = 3;

/// How long nothing has changed, if that is long enough for the run to look finished. `saves` are in order.
pub(crate) fn quiet_for(saves: &[WallTime], other_activity: Option<WallTime>) -> Option<Duration> {
    let longest_gap = saves.windows(2).map(|pair| pair[1].duration_since(pair[0])).max().unwrap_or_default();
    let quiet = saves.iter().copied().chain(other_activity).max()?.elapsed();
    (quiet > QUIET_TIME.max(longest_gap.saturating_mul(QUIET_GAPS))).then_some(quiet)
}

/// `storage` is the run's own folder.
pub fn is_live(storage: &dyn Storage, found: &FoundRun, flags: &Flags) -> Result<bool> {
    if storage.is_locked(TRAINER_LOCK)? || storage.is_locked(RUN_LOCK)? {
        return Ok(true);
    }
    // No gap is longer than the whole run, so most old runs need no reading.
    let is_old = !found.has_trainers_files || quiet_for(&[found.first_change, found.last_change], None).is_some();
    if is_old && flags.pattern.is_none() {
        return Ok(false);
    }
    if DoneFile::read(storage)? == DoneFile::Present || RunFile::read_if_ours(storage)?.is_some() {
        return Ok(false);
    }
    let scan = Discovery::new(flags.pattern.as_ref(), flags.has_command(), Duration::ZERO).scan(storage)?;
    let mut saves = Vec::from_iter(scan.files.iter().map(|file| file.modified()));
    saves.sort_unstable();
    if quiet_for(&saves, scan.last_change).is_some() {
        return Ok(false);
    }
    let Some(last) = scan.files.iter().max_by_key(|file| file.modified()).filter(|it| it.state == State::Whole) else {
        return Ok(true);
    };
    let Reading::Whole(Record { trainer, content }) = Record::read(storage, &last.entry)? else { return Ok(true) };
    let record =
        trainer.describe(&content, Places { run: storage, files: storage, folder: folder_of(&last.entry.name) });
    let planned = record.ok().and_then(|record| record.planned_epochs).or(flags.schedule.epochs);
    let is_planned_end = matches!((last.facts.epoch, planned), (Some(Epoch::Done(done)), Some(all)) if done >= all);
    Ok(!last.facts.ends_run && !is_planned_end)
}

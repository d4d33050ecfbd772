//! The tables of an evaluator that works alone. It appends each row as it arrives.

use anyhow::Result;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::kept_name;
use dawnwatch_core::run::results::{ResultsFile, Row, WhenEmpty};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_storage::Storage;

use super::interface::{Output, OutputContext};
use crate::settings::OutputSettings;

pub struct AppendedTable {
    clock: Clock,
    whole: ResultsFile,
    partial: ResultsFile,
    unconfirmed: ResultsFile,
}

impl AppendedTable {
    pub fn new(settings: &OutputSettings) -> Self {
        Self {
            clock: settings.clock,
            whole: ResultsFile::new(settings.names.results(), WhenEmpty::HeaderOnly),
            partial: ResultsFile::new(settings.names.partial_results(), WhenEmpty::NoFile),
            unconfirmed: ResultsFile::new(settings.names.unconfirmed_results(), WhenEmpty::NoFile),
        }
    }
}

impl Output for AppendedTable {
    fn insert(&mut self, score: &Score) {
        let row = Row::of(score, self.clock);
        self.whole.set(score.step, score.covers_all_images().then_some(row));
        self.partial.set(score.step, score.is_partial().then_some(row));
        self.unconfirmed.set(score.step, (score.status == Status::Unconfirmed).then_some(row));
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        self.whole.sync(context.storage)?;
        self.partial.sync(context.storage)?;
        self.unconfirmed.sync(context.storage)
    }
}

/// Keeps a copy of `table` as it is before the corrections, since the steps that are trained again get new scores.
pub fn announce_rollback(corrected: &[Score], storage: &dyn Storage, table: &str) -> Result<()> {
    let (abandoned, restored): (Vec<_>, Vec<_>) = corrected.iter().partition(|score| score.status == Status::Abandoned);
    if let Some(first) = restored.first() {
        let rows = counted(restored.len(), "row");
        log::info!("a rollback has been undone, which brings back {rows} from epoch {} on", format_epoch(first.epoch));
    }
    let Some(first) = abandoned.first() else { return Ok(()) };
    let mut remark = String::new();
    if let Some(content) = storage.read_range(table, 0, u64::MAX)? {
        let kept = kept_name(storage, table)?;
        storage.compare_and_swap(&kept, None, &content)?;
        remark = format!("; the table as it was is kept as {kept}");
    }
    log::warn!(
        "the trainer has gone back to an earlier step, so the abandoned rows are set aside: {} from epoch {} on{remark}",
        counted(abandoned.len(), "row"),
        format_epoch(first.epoch)
    );
    Ok(())
}

//! The tables of an evaluator that works alone. It appends each row as it arrives.

use anyhow::Result;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::metrics_table;
use dawnwatch_core::run::names::kept_name;
use dawnwatch_core::run::results::{Row, header};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::run::table_file::{TableFile, WhenEmpty};
use dawnwatch_metrics::Problem;
use dawnwatch_storage::Storage;

use super::interface::{Output, OutputContext};
use super::metrics_lines::{Changes, MetricsLines};
use crate::settings::OutputSettings;

pub struct AppendedTable {
    clock: Clock,
    whole: TableFile,
    partial: TableFile,
    unconfirmed: TableFile,
}

impl AppendedTable {
    pub fn new(settings: &OutputSettings, problem: Problem) -> Self {
        Self {
            clock: settings.clock,
            whole: TableFile::new(settings.names.results(), header(problem), WhenEmpty::HeaderOnly),
            partial: TableFile::new(settings.names.partial_results(), header(problem), WhenEmpty::NoFile),
            unconfirmed: TableFile::new(settings.names.unconfirmed_results(), header(problem), WhenEmpty::NoFile),
        }
    }
}

impl Output for AppendedTable {
    fn insert(&mut self, score: &Score) {
        let row = || Row::of(score, self.clock).to_string();
        self.whole.set(score.step, score.covers_all_images().then(row));
        self.partial.set(score.step, score.is_partial().then(row));
        self.unconfirmed.set(score.step, (score.status == Status::Unconfirmed).then(row));
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        self.whole.sync(context.storage)?;
        self.partial.sync(context.storage)?;
        self.unconfirmed.sync(context.storage)
    }
}

pub struct AppendedMetrics {
    lines: MetricsLines,
    file: TableFile,
    /// The file's version when it was last known to be ours.
    version: Option<u64>,
}

impl AppendedMetrics {
    pub fn new(settings: &OutputSettings, problem: Problem) -> Self {
        let (lines, [name, _]) = (MetricsLines::new(problem, settings.clock), settings.names.metrics());
        Self { file: TableFile::new(name, &lines.header(), WhenEmpty::NoFile), lines, version: None }
    }
}

impl Output for AppendedMetrics {
    fn insert(&mut self, score: &Score) {
        let Changes { new_header, lines } = self.lines.insert(score);
        new_header.iter().for_each(|header| self.file.set_header(header));
        lines.into_iter().for_each(|(step, line)| self.file.set(step, line));
    }

    fn write(&mut self, &mut OutputContext { storage, settings, .. }: &mut OutputContext) -> Result<()> {
        let version = |file: &TableFile| anyhow::Ok(storage.stat(file.name())?.map(|it| it.version));
        if self.version.is_none() || version(&self.file)? != self.version {
            let name = metrics_table::file_name(storage, &settings.names)?;
            if name != self.file.name() {
                log::info!("{} is not ours, so the metrics go to {name}", storage.locate(self.file.name()));
                self.file.move_to(name);
            }
        }
        self.file.sync(storage)?;
        self.version = version(&self.file)?;
        Ok(())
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

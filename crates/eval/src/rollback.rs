//! Setting aside the rows that a rollback has abandoned. `dawnwatch_core::run::lineage` says which those are.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::names::kept_name;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Entry, Storage};

use super::score_store::ScoreStore;

/// The stored scores whose status has to change, with their new one.
pub fn corrected_scores(scores: &ScoreStore, checkpoints: &BTreeMap<Step, Entry>) -> Result<Vec<Score>> {
    let mut corrected = Vec::new();
    for &step in scores.lineage().with_wrong_status() {
        if let Some(score) = scores.with_right_status(step)? {
            let file_version = score.file_version.filter(|_| checkpoints.contains_key(&step));
            corrected.push(Score { file_version, ..score });
        }
    }
    Ok(corrected)
}

/// Keeps a copy of `table` as it is before the corrections, since the steps that are trained again get new scores.
pub fn announce(corrected: &[Score], outputs: &dyn Storage, table: &str) -> Result<()> {
    let (abandoned, restored): (Vec<_>, Vec<_>) = corrected.iter().partition(|score| score.status == Status::Abandoned);
    if let Some(first) = restored.first() {
        let rows = counted(restored.len(), "row");
        log::info!("a rollback has been undone, which brings back {rows} from epoch {} on", format_epoch(first.epoch));
    }
    let Some(first) = abandoned.first() else { return Ok(()) };
    let mut remark = String::new();
    if let Some(content) = outputs.read_range(table, 0, u64::MAX)? {
        let kept = kept_name(outputs, table)?;
        outputs.compare_and_swap(&kept, None, &content)?;
        remark = format!("; the table as it was is kept as {kept}");
    }
    log::warn!(
        "the trainer has gone back to an earlier step, so the abandoned rows are set aside: {} from epoch {} on{remark}",
        counted(abandoned.len(), "row"),
        format_epoch(first.epoch)
    );
    Ok(())
}

//! How an evaluation ended.

use dawnwatch_core::progress::counted;
use dawnwatch_core::run::score::Status;
use dawnwatch_metrics::Target;
use dawnwatch_runs::directory::TrainerState;

use crate::backlog::Backlog;
use crate::confirmation::Confirmation;

/// A sweep ends with the last of these that any of its runs has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Finished,
    /// Finished without a row at `--target`.
    Missed,
    TimedOut,
    /// Finished, but some checkpoint was unconfirmed or corrupt, or vanished.
    Incomplete,
}

/// As in `12 checkpoints scored, 1 corrupt`. `whole_scores` counts those that cover every image.
pub fn summary(backlog: &Backlog, whole_scores: usize) -> String {
    let scored = backlog.count(Status::Scored);
    let mut summary = format!("{} scored", counted(scored, "checkpoint"));
    if scored > whole_scores {
        summary += &format!(" ({} of them only in part)", scored - whole_scores);
    }
    for (status, word) in [
        (Status::Unconfirmed, "unconfirmed"),
        (Status::Skipped, "skipped"),
        (Status::Corrupt, "corrupt"),
        (Status::Vanished, "vanished"),
        (Status::Abandoned, "abandoned"),
    ] {
        let count = backlog.count(status);
        if count > 0 {
            summary += &format!(", {count} {word}");
        }
    }
    summary
}

/// Says whether any score is unconfirmed. `table` is where those are.
pub fn explain_unconfirmed(backlog: &Backlog, table: &str, confirmation: &Confirmation) -> bool {
    let count = backlog.count(Status::Unconfirmed);
    if count > 0 {
        let has_rows = backlog.count(Status::Scored) > 0;
        let remark =
            if has_rows { " If the other rows share their cause, give --rescore with the remedy." } else { "" };
        log::warn!("{table} has {}.{remark} {}", counted(count, "unconfirmed score"), confirmation.last_advice());
    }
    count > 0
}

/// Logs what went wrong, if anything did.
pub fn conclude(backlog: &Backlog, trainer: TrainerState, missed_target: Option<Target>) -> Outcome {
    if trainer == TrainerState::Dead {
        log::warn!("the trainer is not running, and did not finish: it has died or been stopped");
    }
    // One of them may have reached the target.
    if backlog.count(Status::Unconfirmed) > 0 {
        return Outcome::Incomplete;
    }
    if let Some(target) = missed_target {
        log::warn!("the target, {target}, was missed");
        return Outcome::Missed;
    }
    let lost = backlog.count(Status::Corrupt) + backlog.count(Status::Vanished);
    if lost > 0 { Outcome::Incomplete } else { Outcome::Finished }
}

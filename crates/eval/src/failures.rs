//! What follows when a checkpoint cannot be scored: trying again later, giving up on it, or exiting.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use dawnwatch_core::config::text;
use dawnwatch_core::run::private::without_folders;
use dawnwatch_core::run::score::Status;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_storage::{Entry, Inaccessible, Outage, StorageHandle};

use crate::backlog::{Backlog, StepOutcome};

/// An evaluator that is about to exit tries an unreadable checkpoint this many times, with this pause.
const MAX_TRIES_AT_EXIT: u32 = 3;
const RETRY_AT_EXIT: Duration = Duration::from_millis(500);
/// A file that may not be read is tried this many times, since its writer may be about to allow it.
const MAX_TRIES_IF_INACCESSIBLE: u32 = 3;
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY_IN_OUTAGE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Failure {
    last_reason: String,
    tries: u32,
}

pub struct Failures {
    model_dir: StorageHandle,
    settle_time: Duration,
    by_step: BTreeMap<Step, Failure>,
}

impl Failures {
    pub fn new(model_dir: StorageHandle, settle_time: Duration) -> Self {
        Self { model_dir, settle_time, by_step: BTreeMap::new() }
    }

    /// Tells the backlog when to come back to the step. Returns an error if the evaluator should exit.
    pub fn retry_or_fail(
        &mut self,
        step: Step,
        file: &Entry,
        error: CheckpointError,
        exits_when_idle: bool,
        backlog: &mut Backlog,
    ) -> Result<()> {
        let now = Instant::now();
        let age = WallTime::from(file.modified).elapsed();
        let failure = self.by_step.entry(step).or_default();
        failure.tries += 1;
        let doubling_pause = Duration::from_secs(2u64.saturating_pow(failure.tries));
        match error {
            CheckpointError::Fatal(error) => return Err(error),
            CheckpointError::ConfigPending => backlog.retry_at(step, now + self.model_dir.pacing().poll_interval),
            // If nothing is scored yet, the other checkpoints are likely to be unsuitable too.
            CheckpointError::Unsuitable(cause)
                if backlog.count(Status::Scored) + backlog.count(Status::Unconfirmed) == 0 =>
            {
                bail!("cannot use {}: {cause}", self.model_dir.locate(&file.name))
            }
            // It may have been unfinished, so it is tried again if it changes.
            CheckpointError::CommandFailed(cause)
            | CheckpointError::Unsuitable(cause)
            | CheckpointError::UnsuitableAlone(cause) => {
                log::warn!("{}: {cause}", file.name);
                failure.last_reason = cause;
                backlog.mark_damaged(step, age, now);
            }
            CheckpointError::Damaged(cause) => {
                if failure.tries == 1 && age < self.settle_time {
                    log::info!("{} is not whole yet; waiting for its writer", file.name);
                }
                failure.last_reason = cause;
                backlog.mark_damaged(step, age, now);
            }
            CheckpointError::Gone if failure.tries == 1 => backlog.retry_at(step, now),
            // It has been listed again and still cannot be read, as with a dangling link.
            CheckpointError::Gone => {
                failure.last_reason = "it is listed, but leads to no file".into();
                backlog.mark_damaged(step, Duration::ZERO, now);
            }
            CheckpointError::StorageFailed(error) if error.is::<Outage>() => {
                backlog.mark_stalled(step, now + doubling_pause.min(LONGEST_RETRY_IN_OUTAGE));
            }
            CheckpointError::StorageFailed(error)
                if error.is::<Inaccessible>() && failure.tries >= MAX_TRIES_IF_INACCESSIBLE =>
            {
                failure.last_reason = format!("{error:#}");
                backlog.mark_damaged(step, Duration::MAX, now);
            }
            CheckpointError::StorageFailed(error) => {
                if exits_when_idle && failure.tries >= MAX_TRIES_AT_EXIT && backlog.ready_count() <= 1 {
                    return Err(error);
                }
                let pause = if exits_when_idle { RETRY_AT_EXIT } else { doubling_pause.min(LONGEST_RETRY) };
                log::warn!("{error:#}; trying again in {} s", pause.as_secs_f64());
                backlog.retry_at(step, now + pause);
            }
        }
        Ok(())
    }

    /// Logs why a step gets no row, and returns the reason to store with its score.
    pub fn explain(&self, step: Step, status: Status, file: Option<&Entry>) -> String {
        let name = self.describe(step, file);
        let reason = self.reason(step, status);
        match status {
            Status::Skipped => log::info!("skipped {name}; a run without --latest_only and --throttle_secs scores it"),
            Status::Vanished => log::warn!("{name} has vanished: {reason}"),
            Status::Corrupt | Status::Scored | Status::Unconfirmed | Status::Abandoned => log::warn!(
                "{name} is recorded as corrupt: {reason}. It is tried again if it changes, and at the next start"
            ),
        }
        without_folders(&reason)
    }

    /// For a checkpoint that was damaged after it was scored.
    pub fn keep_earlier_row(&mut self, step: Step, status: Status, file: Option<&Entry>, backlog: &mut Backlog) {
        let name = self.describe(step, file);
        log::warn!("{name} has been damaged since it was scored ({}); its row stays", self.reason(step, status));
        self.forget(step);
        let status = backlog.outcome(step).map_or(Status::Scored, |earlier| earlier.status);
        backlog.set_outcome(step, StepOutcome { status, version: file.map(|file| file.version) });
    }

    pub fn forget(&mut self, step: Step) {
        self.by_step.remove(&step);
    }

    fn describe(&self, step: Step, file: Option<&Entry>) -> String {
        match file {
            Some(file) => self.model_dir.locate(&file.name),
            None => format!("the checkpoint of step {step}"),
        }
    }

    fn reason(&self, step: Step, status: Status) -> String {
        match status {
            Status::Skipped => "a later checkpoint was scored instead".to_owned(),
            Status::Vanished => "it was deleted before its turn".to_owned(),
            Status::Corrupt | Status::Scored | Status::Unconfirmed | Status::Abandoned => {
                self.by_step.get(&step).map(|failure| text::shortened(failure.last_reason.clone())).unwrap_or_default()
            }
        }
    }
}

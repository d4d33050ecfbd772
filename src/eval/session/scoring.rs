//! Dealing with one checkpoint: scoring it, or recording why not.

use anyhow::{Result, bail};
use dawnwatch_storage::Entry;

use super::{ATTEMPTS, Session};
use crate::config::{WeightSet, format_epoch};
use crate::eval::examiner::{Examined, Turn};
use crate::eval::reading::Read;
use crate::eval::source::{LoadError, Loaded};
use crate::progress::counted;
use crate::run::backlog::Record;
use crate::run::clock;
use crate::run::results::Row;
use crate::run::score::{Score, Status, Tally};

const LONGEST_RETRY_SECS: f64 = 60.0;

impl Session<'_, '_> {
    pub(super) fn score(&mut self, step: u64) -> Result<()> {
        let (started, file) = (self.waiter.now(), self.checkpoints[&step].clone());
        let blank = self.blank(step, Status::Scored);
        // The last checkpoint's packed weights and this one's file need not be in memory together.
        if self.compute.is_cpu() {
            self.compute.release_memory();
        }
        let Loaded { read, epoch, image_size, started_at, wall_hours, train_hours } =
            match self.source.load(step, &file) {
                Ok(loaded) => loaded,
                Err(error) => return self.postpone(step, &file, error),
            };
        let Read { model, hash, weight_set, .. } = read;
        let earlier = if self.backlog.record(step).is_some() { self.ledger.read(step)? } else { None };
        let same = earlier
            .as_ref()
            .filter(|earlier| earlier.status == Status::Scored && earlier.weights.as_ref() == Some(&hash));
        if let Some(same) = same.filter(|same| self.ledger.suffices(same)) {
            // Copied or touched, but the same weights.
            return self.commit(&Score { file_version: blank.file_version, ..same.clone() }, f64::NEG_INFINITY);
        }

        let (settings, place) = (self.job.settings, self.job.model_dir.locate(&file.name));
        let turn = Turn {
            place: &place,
            step: Some(step),
            image_size,
            settings,
            compute: self.compute,
            report: self.job.report,
        };
        let Examined { tally, predictions, table } = match self.examiner.examine(model, &turn) {
            Ok(examined) => examined,
            Err(error) => return self.postpone(step, &file, error),
        };
        if table.is_some() || earlier.is_some() {
            self.ledger.replace_predictions(step, table)?;
        }
        // The same weights keep the hours first recorded, which a copy may no longer show.
        let (wall_hours, train_hours) =
            same.map_or((wall_hours, train_hours), |same| (same.wall_hours, same.train_hours));
        let score = Score {
            epoch,
            started_at: Some(started_at),
            weight_set,
            image_size,
            wall_hours,
            train_hours,
            eval_seconds: self.waiter.now() - started,
            weights: Some(hash),
            predictions_saved: settings.save_predictions,
            tally,
            ..blank
        };
        if self.is_best(&score) {
            self.with_outputs(true, |session| {
                // Before the score, which is what lets the trainer delete the checkpoint.
                session.honour_if_best(&score, &predictions)?;
                session.write_events(&score)?;
                session.commit(&score, started)
            })?;
        } else {
            self.write_events(&score)?;
            self.commit(&score, started)?;
        }
        self.exports.is_checked = false;
        self.log_score(&score);
        if earlier.is_some_and(|earlier| earlier.status == Status::Scored && earlier.weights != score.weights) {
            log::warn!(
                "step {step} was written again, so its row is replaced; any later rows may be from before that rollback"
            );
        }
        if self.team.is_none() {
            self.answer_target(step)?;
            (self.job.on_row)(Row::of(&score, settings.clock));
        }
        Ok(())
    }

    fn log_score(&self, Score { step, epoch, image_size, eval_seconds, tally, weight_set, .. }: &Score) {
        let [top1, top5] = tally.accuracies();
        let mut line = format!(
            "epoch {} (step {step}, {image_size} px): top-1 {top1:.2}%, top-5 {top5:.2}%, in {eval_seconds:.1} s",
            format_epoch(*epoch)
        );
        if *weight_set == Some(WeightSet::Ema) {
            line += ", with the EMA weights";
        }
        if tally.bad_images > 0 {
            line += &format!(", without {}", counted(tally.bad_images as usize, "undecodable image"));
        }
        if self.backlog.waiting() > 0 {
            line += &format!("; {} behind", counted(self.backlog.waiting(), "checkpoint"));
        }
        log::info!("{line}");
    }

    fn postpone(&mut self, step: u64, file: &Entry, error: LoadError) -> Result<()> {
        let (now, may_end) = (self.waiter.now(), self.may_end());
        let (reason, tries) = self.troubles.entry(step).or_default();
        *tries += 1;
        let error = match error {
            LoadError::Fatal(error) => return Err(error),
            LoadError::Early => {
                self.backlog.retry_at(step, now + 0.25);
                return Ok(());
            }
            // One odd checkpoint holds up no other; but if the first is unsuitable, all are likely to be.
            LoadError::Unsuitable(cause) if self.backlog.count(Status::Scored) == 0 => {
                bail!("cannot use {}: {cause}", self.job.model_dir.locate(&file.name))
            }
            // The checkpoint may have been unfinished, which a change in it will show.
            LoadError::Failed(cause) | LoadError::Unsuitable(cause) => {
                log::warn!("{}: {cause}", file.name);
                *reason = cause;
                self.backlog.found_damaged(step, clock::now() - file.modified, now);
                return Ok(());
            }
            LoadError::Damaged(cause) => {
                let age = clock::now() - file.modified;
                if *tries == 1 && age < self.job.settings.policy.settle_secs {
                    log::info!("{} is not whole yet; waiting for its writer", file.name);
                }
                *reason = cause;
                self.backlog.found_damaged(step, age, now);
                return Ok(());
            }
            LoadError::Gone if *tries == 1 => {
                self.backlog.retry_at(step, now);
                return Ok(());
            }
            // Still listed, yet not there to be read: a link to nothing.
            LoadError::Gone => {
                *reason = "it is listed, but leads to no file".into();
                self.backlog.found_damaged(step, 0.0, now);
                return Ok(());
            }
            LoadError::Unreadable(error) => error,
        };
        if may_end && *tries >= ATTEMPTS && self.backlog.waiting() <= 1 {
            return Err(error);
        }
        let pause = if may_end { 0.5 } else { f64::from(*tries).exp2().min(LONGEST_RETRY_SECS) };
        log::warn!("{error:#}; trying again in {pause} s");
        self.backlog.retry_at(step, now + pause);
        Ok(())
    }

    pub(super) fn give_up(&mut self, step: u64, status: Status) -> Result<()> {
        let name = self
            .checkpoints
            .get(&step)
            .map_or(format!("the checkpoint of step {step}"), |file| self.job.model_dir.locate(&file.name));
        let reason = match status {
            Status::Skipped => "a later checkpoint was scored instead".to_owned(),
            Status::Vanished => "it was deleted before its turn".to_owned(),
            _ => self.troubles.get(&step).map(|(reason, _)| reason.clone()).unwrap_or_default(),
        };
        let blank = self.blank(step, status);
        if self.backlog.record(step).is_some_and(|record| record.status == Status::Scored) {
            log::warn!("{name} has been damaged since it was scored ({reason}); its row stays");
            self.troubles.remove(&step);
            self.backlog.recorded(
                step,
                Record { status: Status::Scored, version: blank.file_version },
                f64::NEG_INFINITY,
            );
            return Ok(());
        }
        match status {
            Status::Skipped => log::info!("skipped {name}; a run without --latest_only and --throttle_secs scores it"),
            Status::Vanished => log::warn!("{name} has vanished: {reason}"),
            _ => log::warn!(
                "{name} is recorded as corrupt: {reason}. It is tried again if it changes, and at the next start"
            ),
        }
        self.commit(&Score { reason: Some(reason), ..blank }, f64::NEG_INFINITY)
    }

    fn blank(&self, step: u64, status: Status) -> Score {
        Score {
            step,
            epoch: self.source.epoch(step),
            status,
            reason: None,
            image_size: self.source.image_size(step),
            started_at: None,
            wall_hours: None,
            train_hours: None,
            evaluated_at: clock::now(),
            eval_seconds: 0.0,
            weights: None,
            weight_set: None,
            tta: self.job.settings.tta,
            file_version: self.checkpoints.get(&step).map(|file| file.version),
            predictions_saved: false,
            conditions: self.conditions.clone(),
            tally: Tally::default(),
        }
    }

    /// `started` is what `--throttle_secs` counts from.
    fn commit(&mut self, score: &Score, started: f64) -> Result<()> {
        self.ledger.write(score)?;
        self.reporting.is_stale = true;
        self.troubles.remove(&score.step);
        self.backlog.recorded(score.step, Record { status: score.status, version: score.file_version }, started);
        Ok(())
    }
}

//! What becomes of one checkpoint: it is scored or given up, and its score is stored.

use std::time::Instant;

use anyhow::Result;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Storage, without_waiting};

use super::stages::Evaluator;
use crate::attempt::{self, Attempt, NewScore};
use crate::backlog::StepOutcome;
use crate::error::CheckpointError;

impl Evaluator<'_> {
    /// Opens, scores and records one checkpoint. Its score is written through `claimed_storage`.
    pub(super) fn score(&mut self, step: Step, claimed_storage: &dyn Storage) -> Result<()> {
        let began = Instant::now();
        let file = self.lister.checkpoints()[&step].clone();
        let Self { directory, scorer, scores, io, .. } = self;
        let (attempt, outage) =
            without_waiting(|| attempt::score(step, &file, &mut **directory, scorer, scores, io.on_progress));
        match outage.map_or(attempt, |outage| Err(CheckpointError::StorageFailed(outage.into()))) {
            Ok(Attempt::SameWeights(score)) => self.store_score(&score, claimed_storage),
            Ok(Attempt::Scored(mut new)) => {
                self.scores.place_in_lineage(&mut new.score);
                self.correct_statuses(claimed_storage, true)?;
                self.store_new_score(&new, claimed_storage)?;
                self.backlog.throttle_from(began);
                new.log(self.backlog.ready_count());
                self.cross_check.check(&new.score);
                self.check_target_and_print_rows()
            }
            Err(error) => {
                let is_news = !matches!(error, CheckpointError::StorageFailed(_) | CheckpointError::ConfigPending);
                self.failures.retry_or_fail(step, &file, error, self.lister.exits_when_idle(), &mut self.backlog)?;
                if is_news {
                    self.waiter.reset_idle_timer();
                } else if self.backlog.ready_count() == 0 {
                    self.waiter.check_timeout();
                }
                Ok(())
            }
        }
    }

    fn store_new_score(&mut self, new: &NewScore, claimed_storage: &dyn Storage) -> Result<()> {
        self.scores.replace_predictions(claimed_storage, new.score.step, new.predictions_file.as_deref())?;
        // The export comes before the score, because the score is what lets the trainer delete the checkpoint.
        let outputs = if self.scores.would_be_best(&new.score) { Some(self.take_output_storage()?) } else { None };
        // Waiting for the claim may have brought another evaluator's better score.
        if let Some(outputs) = &outputs
            && self.scores.would_be_best(&new.score)
        {
            self.reporter.write_mistakes(&**outputs, &new.score, &new.predictions)?;
            let (exporter, mut inputs) = self.exporter_with_inputs(&**outputs);
            exporter.export_new_best(&mut inputs, &new.score);
        }
        self.tables.append_event(&new.score)?;
        self.store_score(&new.score, claimed_storage)?;
        self.exporter.request_check();
        Ok(())
    }

    /// Records that a step gets no row.
    pub(super) fn give_up(&mut self, step: Step, status: Status, claimed_storage: &dyn Storage) -> Result<()> {
        let file = self.lister.checkpoints().get(&step);
        if self.backlog.is_scored(step) {
            self.failures.keep_earlier_row(step, status, file, &mut self.backlog);
            return Ok(());
        }
        let reason = self.failures.explain(step, status, file);
        let blank = attempt::blank_score(step, file, &*self.directory, &self.scores);
        self.store_score(&Score { status, reason: Some(reason), ..blank }, claimed_storage)
    }

    /// The score reaches the disk before its row does.
    fn store_score(&mut self, score: &Score, claimed_storage: &dyn Storage) -> Result<()> {
        self.scores.write(claimed_storage, score)?;
        self.notify_stages(score, StepOutcome { status: score.status, version: score.file_version });
        self.tables.write_after_score();
        Ok(())
    }
}

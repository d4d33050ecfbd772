//! Bringing the stages up to date with the directory, and with the scores that are stored.

use anyhow::Result;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_storage::{Entry, Storage, without_waiting};

use super::stages::Evaluator;
use crate::backlog::StepOutcome;
use crate::rollback;
use crate::run_directory::Listing;
use crate::sharing::{self, Team};
use crate::tables::WriteOutcome;

pub(super) enum ListOutcome {
    Listed,
    /// Listed, but another evaluator wrote the table meanwhile, perhaps without one of this one's rows.
    TableChanged,
    Failed,
    RunReplaced,
}

impl Evaluator<'_> {
    /// Lists the directory for the backlog, and brings the tables up to date.
    pub(super) fn list(&mut self) -> Result<ListOutcome> {
        let began = self.lister.begin();
        let (listing, _outage) = without_waiting(|| self.read_directory());
        let listing = match listing {
            Ok(Some(listing)) => listing,
            Ok(None) => {
                self.note_run_is_gone();
                return Ok(ListOutcome::RunReplaced);
            }
            Err(error) => {
                self.lister.note_failure(error)?;
                return Ok(ListOutcome::Failed);
            }
        };
        for step in self.team.as_mut().map(Team::take_changed_steps).unwrap_or_default() {
            if let Some(score) = self.scores.read_if_new(step)? {
                self.adopt(&score, listing.checkpoints.get(&step));
            }
        }
        self.lister.accept(listing, began, &mut self.backlog);
        if self.tables.write_after_listing(self.lister.first_pending(&self.backlog)) == WriteOutcome::TableChanged {
            self.lister.mark_due();
            return Ok(ListOutcome::TableChanged);
        }
        // With `--shared`, rows are abandoned just before the score that explains it is written.
        self.correct_statuses(&*self.io.output_dir.clone(), self.team.is_none())?;
        self.check_target_and_print_rows()?;
        Ok(ListOutcome::Listed)
    }

    pub(super) fn note_run_is_gone(&mut self) {
        log::warn!("the run or its scores are no longer in {}; starting over", self.io.model_dir.locate(""));
        self.waiter.unwatch();
    }

    /// `None` if the run or its scores are gone.
    fn read_directory(&mut self) -> Result<Option<Listing>> {
        // Read the table, then the scores, then the checkpoints. That is the reverse of the order in which they are
        // written, so with `--shared` nothing refers to a file that was missed.
        self.tables.read()?;
        let scores_exist = match &mut self.team {
            Some(team) => team.list_scores(&self.scores)?,
            None => self.scores.folder_still_exists()?,
        };
        if scores_exist { self.directory.list() } else { Ok(None) }
    }

    /// Marks the rows that a rollback has abandoned and, if it `may_restore`, those that are no longer so.
    pub(super) fn correct_statuses(&mut self, claimed_storage: &dyn Storage, may_restore: bool) -> Result<()> {
        let mut corrected = rollback::corrected_scores(&self.scores, self.lister.checkpoints())?;
        corrected.retain(|score| may_restore || score.status == Status::Abandoned);
        if corrected.is_empty() {
            return Ok(());
        }
        rollback::announce(&corrected, claimed_storage, self.tables.name())?;
        for score in &corrected {
            self.scores.write(claimed_storage, score)?;
            self.notify_stages(score, self.scores.outcome_of(score));
        }
        self.tables.write_after_score();
        self.exporter.request_check();
        self.lister.mark_due();
        Ok(())
    }

    /// Learns of a score that another evaluator has written.
    pub(super) fn adopt(&mut self, score: &Score, file: Option<&Entry>) {
        let outcome = sharing::merge_outcomes(self.backlog.outcome(score.step), self.scores.outcome_of(score), file);
        self.notify_stages(score, outcome);
        self.exporter.request_check();
    }

    /// Tells the other stages of a stored score.
    pub(super) fn notify_stages(&mut self, score: &Score, outcome: StepOutcome) {
        self.backlog.set_outcome(score.step, outcome);
        if let Some(version) = outcome.version {
            self.directory.release(score.step, version);
        }
        self.failures.forget(score.step);
        self.tables.insert(score);
        self.target.insert(score);
        self.reporter.mark_stale();
        self.waiter.reset_idle_timer();
    }

    /// Prints the rows that are new in the table, and checks them against `--target`.
    pub(super) fn check_target_and_print_rows(&mut self) -> Result<()> {
        let rows = self.tables.take_new_rows();
        self.target.check(self.tables.first_held_back_step(), &self.backlog, self.lister.trainer())?;
        for row in rows {
            (self.io.on_row)(row);
            self.reporter.mark_stale();
        }
        Ok(())
    }
}

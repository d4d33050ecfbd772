//! The loop: it lists, works on a checkpoint or waits, until the run is finished.

use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_core::units::Step;
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Moved, Storage, stop_waiting};

use super::catching_up::ListOutcome;
use super::stages::Evaluator;
use crate::backlog::Action;
use crate::outcome::{self, Outcome};
use crate::run_directory::TrainerState;
use crate::sharing::{StepClaim, Team};

pub enum Ended {
    Exit(Outcome),
    /// The directory holds another run, or the scores were removed.
    RunReplaced,
}

impl Evaluator<'_> {
    pub fn run(mut self) -> Result<Ended> {
        match self.follow() {
            Err(error) if error.is::<Moved>() => {
                self.note_run_is_gone();
                Ok(Ended::RunReplaced)
            }
            ended => ended,
        }
    }

    fn follow(&mut self) -> Result<Ended> {
        while !self.waiter.has_timed_out() {
            if self.lister.is_due() {
                match self.list()? {
                    ListOutcome::Listed => {}
                    ListOutcome::TableChanged => {
                        self.wait(Some(Instant::now()));
                        continue;
                    }
                    ListOutcome::Failed => {
                        self.wait(None);
                        continue;
                    }
                    ListOutcome::RunReplaced => return Ok(Ended::RunReplaced),
                }
            }
            let exits_when_idle = self.lister.exits_when_idle();
            match self.backlog.next(Instant::now(), exits_when_idle) {
                Action::Score(step) => self.work_on(step, |this, claimed_storage| this.score(step, claimed_storage))?,
                Action::GiveUp(step, status) => {
                    self.work_on(step, |this, claimed_storage| this.give_up(step, status, claimed_storage))?
                }
                // Never sleep or exit on a listing from before the last piece of work.
                Action::WaitUntil(_) | Action::Idle if !self.lister.is_fresh() => self.lister.mark_due(),
                Action::WaitUntil(time) => self.wait(Some(time)),
                Action::Idle if !exits_when_idle && self.directory.has_successor() => return Ok(Ended::RunReplaced),
                Action::Idle if !exits_when_idle => self.idle(),
                Action::Idle => match self.finish() {
                    Err(error) if self.take_finish_retry(&error) => self.lister.mark_due(),
                    outcome => return outcome.map(Ended::Exit),
                },
            }
        }
        self.finish_after_timeout().map(Ended::Exit)
    }

    /// Does the work on one step. With `--shared` that happens under the step's claim, or not at all.
    fn work_on(&mut self, step: Step, work: impl FnOnce(&mut Self, &dyn Storage) -> Result<()>) -> Result<()> {
        let claim = match &mut self.team {
            Some(team) => team.claim_step(step, &mut self.scores)?,
            None => StepClaim::Granted(self.io.output_dir.clone()),
        };
        match claim {
            StepClaim::Granted(claimed_storage) => match (work(self, &*claimed_storage), &self.team) {
                (Err(error), Some(team)) if error.is::<LeaseLost>() => {
                    log::info!("leaving step {step}: {error}");
                    self.backlog.mark_claimed(step, team.retry_time());
                }
                (outcome, _) => outcome?,
            },
            StepClaim::Busy { retry_at } => {
                self.backlog.mark_claimed(step, retry_at);
                self.waiter.reset_idle_timer();
            }
            StepClaim::Done(score) => self.adopt(&score, self.lister.checkpoints().get(&step).cloned().as_ref()),
        }
        self.lister.mark_stale();
        self.write_report_if_due();
        Ok(())
    }

    /// Sleeps until the directory may have changed, or at most until the time given.
    fn wait(&mut self, until: Option<Instant>) {
        self.write_report_if_due();
        // Checkpoints that `--throttle_secs` holds back keep `--eval_timeout` from running out.
        if self.backlog.ready_count() > 0 && !self.lister.is_failing() {
            self.waiter.reset_idle_timer();
        }
        let report_due = self.report_due_at();
        self.waiter.wait(until.into_iter().chain(report_due).min(), self.lister.cost());
        self.lister.mark_due();
    }

    /// Everything is scored, but the run goes on.
    fn idle(&mut self) {
        if self.exporter.take_check_request()
            && let Err(error) = self.update_best_export()
        {
            self.exporter.note_failure(&error);
        }
        self.scorer.device().release_memory();
        self.waiter.announce_idle(self.lister.trainer());
        self.wait(None);
    }

    /// Everything is scored and no more will come, so all the outputs are brought up to date.
    fn finish(&mut self) -> Result<Outcome> {
        self.tables.ensure_last_write_succeeded()?;
        if let Some(team) = &self.team {
            team.remove_leftover_claims(&self.backlog)?;
        }
        let outputs = self.take_output_storage()?;
        let trainer = self.lister.trainer();
        let last_step = self.lister.last_step(&self.backlog);
        let (exporter, mut inputs) = self.exporter_with_inputs(&*outputs);
        exporter.update_best(&mut inputs)?;
        if trainer == TrainerState::Finished {
            exporter.update_final(&mut inputs, last_step)?;
        }
        self.write_report(&*outputs)?;

        let summary = outcome::summary(&self.backlog, self.scores.points().len());
        if self.lister.has_parent_trainer_died() {
            bail!("the trainer ended before its last step; {summary}");
        }
        log::info!("{summary}; the results are in {}", self.io.output_dir.locate(self.tables.name()));
        Ok(outcome::conclude(&self.backlog, trainer, self.target.missed()))
    }

    /// Whether to call `finish` again, because it only lost its claim to another evaluator. The retries are counted.
    fn take_finish_retry(&mut self, error: &anyhow::Error) -> bool {
        error.is::<LeaseLost>() && self.team.as_mut().is_some_and(Team::allow_another_finish)
    }

    fn finish_after_timeout(&mut self) -> Result<Outcome> {
        stop_waiting();
        if let Err(error) = self.try_write_report() {
            log::warn!("{error:#}");
        }
        // With `--shared`, another evaluator may still write the table.
        if self.team.is_none() {
            self.tables.ensure_last_write_succeeded()?;
        }
        Ok(Outcome::TimedOut)
    }
}

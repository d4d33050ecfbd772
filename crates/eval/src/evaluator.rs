//! The loop over one run. It only chooses what comes next; the work is in `stages`.

use std::time::Instant;

use anyhow::Result;
use dawnwatch_core::units::Step;
use dawnwatch_storage::{StorageHandle, locked};

use crate::backlog::Action;
use crate::confirmation::Outlook;
use crate::lag::Lag;
use crate::outcome::Outcome;
use crate::outputs::When;
use crate::settings::Settings;
use crate::sharing::{self, Coordinator};
use crate::stages::{ListOutcome, Stages, Task};
use crate::tick::{Ending, Tick, WouldBlock};
use crate::turns::Seat;
use crate::waiting::Waiter;

pub struct Evaluator<'a> {
    stages: Stages<'a>,
    coordinator: Box<dyn Coordinator>,
    waiter: Waiter,
    /// `None` unless naming a GPU might help.
    lag: Option<Lag>,
    has_loaded: bool,
    /// Whether it has worked since it last gave memory back.
    has_worked: bool,
}

fn done(outcome: Outcome) -> Tick {
    Tick::Done(Ending::Outcome(outcome))
}

impl<'a> Evaluator<'a> {
    pub fn new(stages: Stages<'a>, settings: &Settings) -> Self {
        let coordinator = sharing::coordinator(stages.output_dir(), settings);
        let scores_every_checkpoint = stages.runs_networks() && !settings.backlog.latest_only;
        let lag = (settings.leaves_gpus_alone && scores_every_checkpoint).then(Lag::default);
        Self {
            stages,
            coordinator,
            waiter: Waiter::new(&settings.watch, Instant::now()),
            lag,
            has_loaded: false,
            has_worked: true,
        }
    }

    /// Works on at most one checkpoint. Besides real errors, it may end with [`WouldBlock`] or `StartOver`.
    pub fn tick(&mut self, seat: &Seat) -> Result<Tick> {
        if !self.has_loaded {
            self.coordinator.load(&mut self.stages)?;
            self.has_loaded = true;
        }
        if self.coordinator.resume(&mut self.stages)? {
            return self.after_work();
        }
        if self.stages.lister().is_due() {
            match self.coordinator.list(&mut self.stages)? {
                ListOutcome::Listed => {}
                ListOutcome::TableChanged => return self.wait(Some(Instant::now())),
                ListOutcome::Failed => return self.wait(None),
            }
        }
        self.lag.iter_mut().for_each(|lag| lag.note_waiting(self.stages.backlog().ready_count()));
        let exits_when_idle = self.stages.lister().exits_when_idle();
        let should_leave = self.note_activity(seat);
        let action = self.stages.backlog().next(Instant::now(), exits_when_idle);
        // A row from the trainer's own logits takes no time, and so never waits for a mean.
        let row_comes_first = matches!(action, Action::Score(_) | Action::GiveUp(..)) && !self.stages.runs_networks();
        if self.stages.has_averages_to_update() && !row_comes_first {
            if !seat.try_take() {
                return self.wait_for_turn(seat);
            } else if self.coordinator.update_averages(&mut self.stages)? {
                return self.after_work();
            } else if matches!(action, Action::Idle) {
                return self.wait(None);
            }
        }
        match action {
            Action::Score(_) if !seat.try_take() => self.wait_for_turn(seat),
            Action::Score(step) => self.work_on(step, Task::Score),
            Action::GiveUp(step, status) => self.work_on(step, Task::GiveUp(status)),
            // Never wait or exit on a listing from before the last piece of work.
            Action::WaitUntil(_) | Action::Idle if !self.stages.lister().is_fresh() => {
                self.stages.lister_mut().mark_due();
                Ok(Tick::Again)
            }
            Action::WaitUntil(time) => self.wait(Some(time)),
            Action::Idle if exits_when_idle && self.stages.review(Outlook::Ending)? => self.after_work(),
            Action::Idle if (exits_when_idle || should_leave) && !seat.try_take() => self.wait_for_turn(seat),
            Action::Idle if exits_when_idle => self.coordinator.finish(&mut self.stages).map(done),
            Action::Idle if should_leave => self.leave(Outcome::Finished),
            Action::Idle => self.idle(),
        }
    }

    pub fn model_dir(&self) -> &StorageHandle {
        self.stages.model_dir()
    }

    pub fn output_dir(&self) -> &StorageHandle {
        self.stages.output_dir()
    }

    /// Returns whether the sweep needs this run's place.
    fn note_activity(&self, seat: &Seat) -> bool {
        let mut activity = locked(&seat.activity);
        (activity.backlog, activity.trainer) =
            (self.stages.backlog().ready_count(), Some(self.stages.lister().trainer()));
        activity.should_leave
    }

    /// The directory is listed again afterwards, since much may have changed.
    fn wait_for_turn(&mut self, seat: &Seat) -> Result<Tick> {
        seat.wait(self.waiter.listing_pause(self.stages.lister().cost()));
        self.stages.lister_mut().mark_due();
        Ok(Tick::Again)
    }

    fn work_on(&mut self, step: Step, task: Task) -> Result<Tick> {
        let began = Instant::now();
        self.coordinator.score_and_record(&mut self.stages, step, task)?;
        self.lag.iter_mut().for_each(|lag| lag.note_work(began.elapsed()));
        self.after_work()
    }

    fn after_work(&mut self) -> Result<Tick> {
        self.stages.lister_mut().mark_stale();
        self.has_worked = true;
        // Downloads that stall may leave the evaluator no time to wait.
        if !self.note_news() && self.stages.backlog().ready_count() == 0 && self.waiter.check_timeout() {
            return self.leave(Outcome::TimedOut);
        }
        self.write_if_due(When::Throttled);
        Ok(Tick::Again)
    }

    /// Everything is scored, but the run goes on.
    fn idle(&mut self) -> Result<Tick> {
        self.write_if_due(When::Idle);
        if std::mem::take(&mut self.has_worked) {
            self.stages.release_memory();
        }
        self.note_news();
        self.waiter.announce_idle(self.stages.lister().trainer());
        self.wait(self.stages.outputs_due_at(When::Idle))
    }

    /// Asks for a tick at the next poll, or at the time given if that is sooner.
    fn wait(&mut self, until: Option<Instant>) -> Result<Tick> {
        self.write_if_due(When::Throttled);
        self.note_news();
        // Checkpoints that `--throttle_secs` holds back keep `--eval_timeout` from running out.
        if self.stages.backlog().ready_count() > 0 && !self.stages.lister().is_failing() {
            self.waiter.reset_idle_timer();
        }
        if self.waiter.check_timeout() {
            return self.leave(Outcome::TimedOut);
        }
        self.stages.lister_mut().mark_due();
        let poll = self.waiter.after(self.waiter.listing_pause(self.stages.lister().cost()));
        Ok(Tick::At(until.into_iter().chain(self.stages.outputs_due_at(When::Throttled)).fold(poll, Instant::min)))
    }

    /// Restarts `--eval_timeout` if anything has happened, and says whether it has.
    fn note_news(&mut self) -> bool {
        let has_news = self.stages.take_news();
        if has_news {
            self.waiter.reset_idle_timer();
        }
        has_news
    }

    fn write_if_due(&mut self, when: When) {
        if self.stages.outputs_due_at(when).is_some_and(|due| due <= Instant::now()) {
            let storage = self.coordinator.output_storage(&mut self.stages);
            if let Err(error) = storage.and_then(|storage| self.stages.write_outputs(when, &*storage)) {
                self.stages.postpone_outputs(when, &error);
            }
        }
    }

    /// Ends before the run has.
    fn leave(&mut self, outcome: Outcome) -> Result<Tick> {
        let output_dir = self.stages.output_dir().clone();
        if outcome == Outcome::TimedOut {
            output_dir.stop_waiting();
            self.model_dir().stop_waiting();
        }
        if self.stages.review(Outlook::Ending)? {
            self.stages.write_outputs(When::AfterTable, &*output_dir)?;
        }
        let storage = self.coordinator.output_storage(&mut self.stages);
        if let Err(error) = storage.and_then(|storage| self.stages.finish_outputs(When::Throttled, &*storage))
            && !error.is::<WouldBlock>()
        {
            log::warn!("{error:#}");
        }
        // A table that is shared may still be written by another evaluator.
        self.stages.finish_outputs(When::AtOnce, &*output_dir)?;
        self.stages.close_outputs();
        Ok(done(if self.stages.explain_unconfirmed() { Outcome::Incomplete } else { outcome }))
    }
}

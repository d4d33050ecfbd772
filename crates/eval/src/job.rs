//! The work on one folder: waiting for a run to appear in it, evaluating that, and starting over if it is replaced.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use dawnwatch_core::config::DataSource;
use dawnwatch_core::log_subject;
use dawnwatch_core::run::eval_folder::outputs_in;
use dawnwatch_core::run::names::RUN_LOCK;
use dawnwatch_data::classes_around;
use dawnwatch_models::device::Device;
use dawnwatch_runs::liveness::is_live;
use dawnwatch_runs::opening::{Context, follows_runs_below};
use dawnwatch_runs::search::run_at;
use dawnwatch_storage::{Moved, StorageHandle, local_path, without_waiting};

use crate::evaluator::Evaluator;
use crate::notifications::Notifications;
use crate::outcome::Outcome;
use crate::run_directory::{Detected, Opener, Pool};
use crate::score_store::AnotherEvaluator;
use crate::settings::Settings;
use crate::stages::{EvalIo, Stages};
use crate::tick::{Ending, StartOver, Tick, WouldBlock};
use crate::turns::{Seat, Turns};
use crate::waiting::Waiter;

/// How soon `--once` looks again at a first checkpoint that is still being written.
const SETTLING_POLL: Duration = Duration::from_millis(100);

/// What all the jobs of a process have in common.
pub struct Common<'a> {
    pub settings: &'a Settings,
    pub device: &'a Device,
    pub turns: Turns,
    pool: Pool,
    is_sweep: AtomicBool,
}

impl<'a> Common<'a> {
    pub fn new(settings: &'a Settings, device: &'a Device) -> Self {
        Self { settings, device, turns: Turns::default(), pool: Pool::new(settings), is_sweep: false.into() }
    }

    /// Whether several runs are followed, or have been.
    pub fn is_sweep(&self) -> bool {
        self.is_sweep.load(Ordering::Relaxed)
    }

    pub fn become_sweep(&self) {
        self.is_sweep.store(true, Ordering::Relaxed);
    }
}

/// What a job is told of a run that a sweep has found.
pub struct Assignment {
    /// For the log.
    pub label: String,
    /// Its folder below `--model_dir`, if it has the `--output_dir` itself.
    pub shared_by: Option<String>,
    pub found_at: Instant,
    pub takes_notifications: bool,
}

pub struct Job<'a> {
    io: EvalIo<'a>,
    common: &'a Common<'a>,
    seat: Seat<'a>,
    /// `None` for the one folder that the command names.
    assignment: Option<Assignment>,
    is_in_sweep: bool,
    /// Whether it has looked once, and found no run.
    has_waited: bool,
    notifications: Notifications,
    /// For the time without a run.
    waiter: Waiter,
    evaluator: Option<Evaluator<'a>>,
}

impl<'a> Job<'a> {
    pub fn new(io: EvalIo<'a>, common: &'a Common<'a>, seat: Seat<'a>, assignment: Option<Assignment>) -> Self {
        let watch = &common.settings.watch;
        io.model_dir.never_make_again();
        if io.output_dir.locate("") == io.model_dir.locate("") {
            io.output_dir.never_make_again();
        }
        let is_notified =
            watch.takes_notifications && !watch.once && assignment.as_ref().is_none_or(|it| it.takes_notifications);
        Self {
            io,
            common,
            seat,
            assignment,
            is_in_sweep: false,
            has_waited: false,
            notifications: Notifications::new(local_path(&**io.model_dir, "").filter(|_| is_notified)),
            waiter: Waiter::new(watch, Instant::now()),
            evaluator: None,
        }
    }

    /// For a folder that has been seen without a run. What has appeared in it is then known to be new.
    pub fn after_waiting(self, has_waited: bool) -> Self {
        Self { has_waited, ..self }
    }

    pub fn has_waited(&self) -> bool {
        self.has_waited
    }

    /// Ticks, and sleeps in between.
    pub fn run(&mut self) -> Result<Ending> {
        loop {
            match self.tick()? {
                Tick::Again => {}
                Tick::At(due) => {
                    while Instant::now() < due && !self.notifications.take() && !self.is_outdated() {
                        // A notification unparks this thread, and so does the sweep.
                        std::thread::park_timeout(due.saturating_duration_since(Instant::now()));
                    }
                }
                Tick::Done(ending) => return Ok(ending),
            }
        }
    }

    /// Whether it took its run for the only one.
    fn is_outdated(&self) -> bool {
        self.is_in_sweep != self.common.is_sweep()
    }

    /// Does one piece of work, or says when to come back.
    pub fn tick(&mut self) -> Result<Tick> {
        if self.is_outdated() {
            // The flags may have been meant for the other run.
            (self.is_in_sweep, self.evaluator) = (true, None);
            log_subject::set(self.assignment.as_ref().map(|it| it.label.clone()));
        }
        let tick = match &mut self.evaluator {
            Some(evaluator) => evaluator.tick(&self.seat),
            None => self.look_for_run(),
        };
        self.seat.end_tick(matches!(tick, Ok(Tick::Again)));
        tick.or_else(|error| self.recover(error))
    }

    fn recover(&mut self, error: anyhow::Error) -> Result<Tick> {
        if let Some(&WouldBlock { retry_at }) = error.downcast_ref() {
            return Ok(Tick::At(retry_at));
        }
        if error.is::<AnotherEvaluator>() && self.is_in_sweep {
            return Ok(Tick::Done(Ending::Elsewhere));
        }
        // Whatever failed, a folder that was being deleted is the cause. Nothing may begin again before that is over.
        let is_emptied = self.evaluator.as_ref().is_some_and(|it| it.output_dir().wait_out_deletions().is_err());
        if is_emptied || error.is::<Moved>() || error.downcast_ref() == Some(&StartOver::RunIsGone) {
            log::warn!("the run or its scores are no longer in {}; starting over", self.io.model_dir.locate(""));
            // Another directory may have taken its path.
            self.notifications.stop();
        } else if !error.is::<StartOver>() {
            return Err(error);
        }
        self.evaluator = None;
        self.has_waited = false;
        self.assignment.iter_mut().for_each(|assignment| assignment.found_at = Instant::now());
        self.waiter.reset_idle_timer();
        Ok(Tick::Again)
    }

    fn look_for_run(&mut self) -> Result<Tick> {
        self.notifications.start();
        let began = Instant::now();
        let (found, outage) = without_waiting(|| self.detect());
        let mut pause = self.waiter.search_pause(self.io.model_dir.pacing(), began.elapsed());
        let settings = self.common.settings;
        let watch = &settings.watch;
        match outage.is_none().then_some(found).transpose()? {
            None => {}
            Some(Err(ending)) => return Ok(Tick::Done(ending)),
            Some(Ok((Detected::Run(run), outputs))) => {
                self.notifications.start();
                let mut stages = Stages::new(self.io, &outputs, settings, *run)?;
                stages.lister_mut().is_in_sweep = self.is_in_sweep;
                self.evaluator = Some(Evaluator::new(stages, settings));
                return Ok(Tick::Again);
            }
            Some(Ok((Detected::Settling(missing), _))) => {
                if watch.once {
                    pause = SETTLING_POLL;
                }
                self.note_missing(&missing);
            }
            Some(Ok((Detected::Nothing(missing) | Detected::Starting(missing), _))) => {
                if watch.once || watch.started_by_trainer {
                    bail!("there is nothing to score: {missing}. Check --model_dir, or leave out --once to wait");
                }
                if self.assignment.is_some() && !self.may_get_checkpoints() {
                    log::warn!("there is nothing to score: {missing}");
                    return Ok(Tick::Done(Ending::NothingToScore));
                }
                self.note_missing(&missing);
            }
        }
        self.notifications.stop_if_folder_is_gone();
        let timed_out = Tick::Done(Ending::Outcome(Outcome::TimedOut));
        Ok(if self.waiter.check_timeout() { timed_out } else { Tick::At(self.waiter.after(pause)) })
    }

    fn note_missing(&mut self, missing: &str) {
        if !self.common.settings.watch.once {
            self.waiter.announce(&format!("waiting for a trainer: {missing}"));
            self.has_waited = true;
        }
    }

    fn may_get_checkpoints(&self) -> bool {
        let (folder, flags) = (&**self.io.model_dir, &self.common.settings.run);
        let look = || run_at(folder)?.map_or(Ok(flags.pattern.is_some()), |found| is_live(folder, &found, flags));
        without_waiting(look).0.unwrap_or(true)
    }

    /// Also returns where the outputs go. An [`Ending`] says why the folder is not this job's to evaluate.
    fn detect(&self) -> Result<Result<(Detected, StorageHandle), Ending>> {
        let Common { settings, device, ref pool, .. } = *self.common;
        let names = &settings.outputs.names;
        self.ensure_apart_from_images()?;
        if self.has_own_evaluator()? {
            return Ok(Err(Ending::Elsewhere));
        }
        let outputs: StorageHandle = Arc::new(outputs_in(self.io.output_dir.clone(), names)?);
        outputs.give_way_to_deletions(&names.outputs());
        let context = Context {
            model_dir: self.io.model_dir,
            output_dir: &outputs,
            shared_by: self.assignment.as_ref().and_then(|it| it.shared_by.as_deref()),
            may_search: self.assignment.is_none()
                && settings.run.pattern.is_none()
                && !settings.watch.started_by_trainer,
            is_in_sweep: self.is_in_sweep,
            flags: &settings.run,
            names,
            settle_time: settings.backlog.settle_time,
            is_once: settings.watch.once,
            has_waited: self.has_waited,
        };
        let found_at = self.assignment.as_ref().map(|it| it.found_at);
        Ok(match (Opener { context, settings, device, pool, seat: &self.seat, found_at }).detect()? {
            Detected::Nothing(_) if follows_runs_below(context)? => Err(Ending::RunsBelow),
            Detected::Run(_) if self.has_own_evaluator()? => Err(Ending::Elsewhere),
            detected => Ok((detected, outputs.clone())),
        })
    }

    /// One that a trainer has started would be refused if this one came first.
    fn has_own_evaluator(&self) -> Result<bool> {
        let has_same_outputs = self.io.output_dir.locate("") == self.io.model_dir.locate("");
        let may_collide = self.assignment.is_some() && has_same_outputs && !self.common.settings.run.is_named();
        Ok(may_collide && self.io.model_dir.is_locked(RUN_LOCK)?)
    }

    fn ensure_apart_from_images(&self) -> Result<()> {
        if let Some(DataSource::Path(data)) = &self.common.settings.run.data.source
            && let Some(outputs) = local_path(&**self.io.output_dir, "")
            && let Some(classes) = classes_around(&outputs, data)
        {
            bail!(
                "the results would be written among the images in {}, where a folder counts as a class; give an \
                 --output_dir outside it",
                classes.display()
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;

//! The work on one `--model_dir`: waiting for a run to appear, evaluating it, and starting over if it is replaced.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use dawnwatch_core::config::DataSource;
use dawnwatch_core::run::eval_folder::outputs_in;
use dawnwatch_data::classes_around;
use dawnwatch_models::device::Device;
use dawnwatch_runs::directory::FoundIn;
use dawnwatch_runs::opening::Context;
use dawnwatch_runs::search;
use dawnwatch_storage::{Moved, StorageHandle, local_path, open_folder, without_waiting};

use crate::evaluator::Evaluator;
use crate::notifications::Notifications;
use crate::outcome::Outcome;
use crate::run_directory::{self, Detected};
use crate::settings::Settings;
use crate::stages::{EvalIo, Stages};
use crate::tick::{StartOver, Tick, WouldBlock};
use crate::waiting::Waiter;

/// How soon `--once` looks again at a first checkpoint that is still being written.
const SETTLING_POLL: Duration = Duration::from_millis(100);

/// Where a run was looked for, and where its outputs go.
struct Folders {
    run: StorageHandle,
    outputs: StorageHandle,
}

pub struct Job<'a> {
    io: EvalIo<'a>,
    settings: &'a Settings,
    device: &'a Device,
    context: Context<'a>,
    starts_at: Instant,
    notifications: Notifications,
    /// For the time without a run.
    waiter: Waiter,
    /// What the log last said of the run below `--model_dir`.
    last_choice: String,
    evaluator: Option<Evaluator<'a>>,
}

impl<'a> Job<'a> {
    pub fn new(io: EvalIo<'a>, settings: &'a Settings, device: &'a Device) -> Self {
        let watch = &settings.watch;
        if !watch.start_delay.is_zero() {
            log::info!("waiting {} s before starting (--start_delay_secs)", watch.start_delay.as_secs_f64());
        }
        let has_own_output_dir = io.output_dir.locate("") != io.model_dir.locate("");
        io.model_dir.never_make_again();
        if !has_own_output_dir {
            io.output_dir.never_make_again();
        }
        let context = Context {
            model_dir: io.model_dir,
            output_dir: io.output_dir,
            has_own_output_dir,
            found_in: None,
            flags: &settings.run,
            names: &settings.outputs.names,
            settle_time: settings.backlog.settle_time,
            is_once: watch.once,
            has_waited: false,
        };
        let starts_at = Instant::now() + watch.start_delay;
        let notifications = Notifications::new(watch.notify_path.clone().filter(|_| !watch.once));
        let waiter = Waiter::new(watch, starts_at);
        Self {
            io,
            settings,
            device,
            context,
            starts_at,
            notifications,
            waiter,
            last_choice: String::new(),
            evaluator: None,
        }
    }

    /// Does one piece of work, or says when to come back.
    pub fn tick(&mut self) -> Result<Tick> {
        let tick = match &mut self.evaluator {
            Some(evaluator) => evaluator.tick(),
            None if Instant::now() < self.starts_at => Ok(Tick::At(self.starts_at)),
            None => self.look_for_run(),
        };
        tick.or_else(|error| self.recover(error))
    }

    /// Whether the directory has changed since this was last asked.
    pub fn take_notification(&self) -> bool {
        self.notifications.take()
    }

    fn recover(&mut self, error: anyhow::Error) -> Result<Tick> {
        if let Some(&WouldBlock { retry_at }) = error.downcast_ref() {
            return Ok(Tick::At(retry_at));
        }
        // Whatever failed, a folder that was being deleted is the cause. Nothing may begin again before that is over.
        let is_emptied = self.evaluator.as_ref().is_some_and(|it| it.output_dir().wait_out_deletions().is_err());
        if is_emptied || error.is::<Moved>() || error.downcast_ref() == Some(&StartOver::RunIsGone) {
            let folder = self.evaluator.as_ref().map_or(self.io.model_dir, Evaluator::model_dir).locate("");
            log::warn!("the run or its scores are no longer in {folder}; starting over");
            // Another directory may have taken its path.
            self.notifications.stop();
        } else if !error.is::<StartOver>() {
            return Err(error);
        }
        self.evaluator = None;
        self.context.has_waited = false;
        self.waiter.reset_idle_timer();
        Ok(Tick::Again)
    }

    fn look_for_run(&mut self) -> Result<Tick> {
        self.notifications.start();
        let began = Instant::now();
        let (found, outage) = without_waiting(|| self.detect());
        let mut pause = self.waiter.search_pause(self.io.model_dir.pacing(), began.elapsed());
        if outage.is_none() {
            let watch = &self.settings.watch;
            match found? {
                (Detected::Run(run), folders) => {
                    self.notifications.start();
                    let stages = Stages::new(self.io, &folders.run, &folders.outputs, self.settings, *run)?;
                    self.evaluator = Some(Evaluator::new(stages, self.settings));
                    return Ok(Tick::Again);
                }
                (Detected::Settling(missing), _) => {
                    if watch.once {
                        pause = SETTLING_POLL;
                    }
                    self.note_missing(&missing);
                }
                (Detected::Nothing(missing) | Detected::Starting(missing), _) => {
                    if watch.once || watch.started_by_trainer {
                        bail!("there is nothing to score: {missing}. Check --model_dir, or leave out --once to wait");
                    }
                    self.note_missing(&missing);
                }
            }
        }
        self.notifications.stop_if_folder_is_gone();
        Ok(if self.waiter.check_timeout() { Tick::Done(Outcome::TimedOut) } else { Tick::At(self.waiter.after(pause)) })
    }

    fn note_missing(&mut self, missing: &str) {
        if !self.context.is_once {
            self.waiter.announce(&format!("waiting for a trainer: {missing}"));
            self.context.has_waited = true;
        }
    }

    /// Also returns where it looked last: in `--model_dir`, or in a folder below it.
    fn detect(&mut self) -> Result<(Detected, Folders)> {
        self.ensure_apart_from_images()?;
        let (detected, folders) = self.detect_in(self.io.model_dir, None)?;
        let may_search = self.settings.run.pattern.is_none() && !self.settings.watch.started_by_trainer;
        if may_search
            && matches!(detected, Detected::Nothing(_))
            && let Some(found_in) = self.newest_run_below()?
        {
            let folder = open_folder(&**self.io.model_dir, &found_in.folder)?;
            folder.never_make_again();
            return self.detect_in(&folder, Some(&found_in));
        }
        Ok((detected, folders))
    }

    fn detect_in(&self, folder: &StorageHandle, found_in: Option<&FoundIn>) -> Result<(Detected, Folders)> {
        let output_dir = if self.context.has_own_output_dir { self.io.output_dir } else { folder };
        let outputs: StorageHandle = Arc::new(outputs_in(output_dir.clone(), self.context.names)?);
        outputs.give_way_to_deletions(&self.context.names.outputs());
        let context = Context { model_dir: folder, output_dir: &outputs, found_in, ..self.context };
        let detected = run_directory::detect(context, self.settings, self.device)?;
        Ok((detected, Folders { run: folder.clone(), outputs }))
    }

    fn ensure_apart_from_images(&self) -> Result<()> {
        if let Some(DataSource::Path(data)) = &self.settings.run.data.source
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

    /// `None` also if a trainer has begun to write in the directory itself.
    fn newest_run_below(&mut self) -> Result<Option<FoundIn>> {
        let parent = self.io.model_dir;
        if search::has_first_file(&**parent)? {
            return Ok(None);
        }
        let mut runs = search::runs_below(&**parent)?;
        runs.retain(|run| run.has_checkpoints || !self.context.is_once);
        let Some(newest) = runs.first() else { return Ok(None) };
        let which = match runs.len() {
            1 => "the only run".to_owned(),
            count => format!("the newest of {count} runs"),
        };
        let choice = format!("following {}, {which} below {}", parent.locate(&newest.folder), parent.locate(""));
        if self.last_choice != choice {
            log::info!("{choice}");
            self.last_choice = choice;
        }
        Ok(Some(FoundIn { parent: parent.clone(), folder: newest.folder.clone() }))
    }
}

//! One run of a sweep, and how far its evaluation has come.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::log_subject;
use dawnwatch_core::run::names::RUN_LOCK;
use dawnwatch_runs::liveness;
use dawnwatch_runs::search::{FoundRun, run_at};
use dawnwatch_storage::{self as storage, locked};

use super::audience::Audience;
use super::places::Folders;
use crate::job::{Assignment, Common, Job};
use crate::outcome::Outcome;
use crate::settings::Settings;
use crate::stages::EvalIo;
use crate::tick::Ending;
use crate::turns::{Activity, Seat};

/// How often a run is looked at that is training, but that this evaluator is not scoring.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const LOOK_RATIO: u32 = 1000;

pub enum Stage<'scope> {
    /// Old work, which is scored only if it is named, or changes.
    Passed,
    Queued,
    Open(ScopedJoinHandle<'scope, Result<Ending>>),
    /// Another evaluator is scoring it.
    Elsewhere,
    Closed,
}

pub struct Member<'scope> {
    pub label: String,
    pub folders: Folders,
    /// Its folder below `--model_dir`, if it has the `--output_dir` itself.
    pub shared_by: Option<String>,
    /// Whether that has been settled.
    pub is_placed: bool,
    pub found: FoundRun,
    pub stage: Stage<'scope>,
    /// Whether it is scored even beside a live run.
    pub is_wanted: bool,
    pub is_live: bool,
    /// Whether it has appeared while the evaluator was looking.
    pub is_new: bool,
    pub queued_at: Instant,
    pub next_look: Instant,
    pub activity: Arc<Mutex<Activity>>,
    /// How its last evaluation ended.
    pub result: Option<Result<Outcome>>,
    pub endings: usize,
    pub failures: usize,
    /// So that a run that is opened again does not repeat its rows.
    printed: Arc<Mutex<HashSet<String>>>,
}

impl Member<'_> {
    pub fn new(label: String, folders: Folders, found: FoundRun) -> Self {
        let (activity, printed) = Default::default();
        Self {
            label,
            folders,
            shared_by: None,
            is_placed: false,
            found,
            stage: Stage::Passed,
            is_wanted: false,
            is_live: false,
            is_new: false,
            queued_at: Instant::now(),
            next_look: Instant::now(),
            activity,
            result: None,
            endings: 0,
            failures: 0,
            printed,
        }
    }

    pub fn is_followed(&self) -> bool {
        !matches!(self.stage, Stage::Passed)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    pub fn queue(&mut self) {
        (self.stage, self.queued_at) = (Stage::Queued, Instant::now());
    }

    /// One that cannot be read counts as finished. Its job says what is wrong.
    pub fn check_if_live(&mut self, settings: &Settings) {
        let began = Instant::now();
        let look = || liveness::is_live(&*storage::open(&self.folders.run)?, &self.found, &settings.run);
        self.is_live = storage::without_waiting(look).0.unwrap_or(false);
        self.next_look = began + (LOOK_RATIO * began.elapsed()).clamp(LOOK_INTERVAL, 30 * LOOK_INTERVAL);
    }

    /// Takes in what its trainer has written by now.
    pub fn look_again(&mut self) {
        if let Ok(Some(found)) = storage::open(&self.folders.run).and_then(|folder| run_at(&*folder)) {
            self.found = FoundRun { folder: self.found.folder.clone(), first_change: self.found.first_change, ..found };
        }
    }

    pub fn has_another_evaluator(&self, settings: &Settings) -> bool {
        let is_locked =
            |name: &str| storage::open(&self.folders.outputs).and_then(|it| it.is_locked(name)).unwrap_or(true);
        (!settings.run.is_named() && is_locked(RUN_LOCK)) || is_locked(&settings.outputs.names.lock())
    }

    /// What its thread does.
    pub fn work<'env>(
        &mut self,
        common: &'env Common<'env>,
        audience: &'env dyn Audience,
        takes_notifications: bool,
    ) -> impl FnOnce() -> Result<Ending> + Send + use<'env> {
        self.activity = Arc::default();
        let (folders, label, printed) = (self.folders.clone(), self.label.clone(), self.printed.clone());
        let (activity, is_live, is_new) = (self.activity.clone(), self.is_live, std::mem::take(&mut self.is_new));
        let assignment =
            Assignment { label, shared_by: self.shared_by.clone(), found_at: self.queued_at, takes_notifications };
        move || {
            let [model_dir, output_dir] = &folders.open(&common.settings.outputs.names)?;
            // The job sets the subject once it knows of the sweep.
            let on_row = &|row| match log_subject::get() {
                Some(_) if !locked(&printed).insert(format!("{row}")) => {}
                label => audience.row(row, label.as_deref()),
            };
            let io = EvalIo { model_dir, output_dir, on_row, on_progress: &|progress| audience.progress(progress) };
            Job::new(io, common, Seat::new(&common.turns, is_live, activity), Some(assignment))
                .after_waiting(is_new)
                .run()
        }
    }
}

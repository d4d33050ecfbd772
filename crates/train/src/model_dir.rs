//! Taking over a model directory: starting a run in it, or finding where to continue.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_core::run::journal::{self, Event};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::{clock, names};
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Lock, LockAttempt, Sharing, Storage, StorageHandle, final_name_of_temp_file};

use super::plan::Plan;
use super::resume::{self, ResumePoint, SavedState};
use super::set_aside;
use super::state::TrainState;

/// A model directory that this trainer has locked.
pub struct ModelDir {
    pub storage: StorageHandle,
    pub run: RunFile,
    /// The steps that earlier trainers took.
    pub steps_taken: Step,
    /// How long earlier trainers worked on this run.
    earlier_seconds: f64,
    /// When this trainer started.
    began: Instant,
    _lock: Lock,
}

impl ModelDir {
    /// Also returns the state to continue from, if there is one.
    pub fn claim(storage: StorageHandle, plan: &Plan) -> Result<(Self, Option<TrainState>)> {
        check_no_foreign_run(&*storage)?;
        let _lock = lock(&*storage)?;
        storage.never_make_again();
        let entries = storage.list("")?.unwrap_or_default();
        let earlier_run = RunFile::read(&*storage)?;
        let checkpoints: BTreeSet<Step> = names::checkpoints_among(entries).into_keys().collect();
        let journal = JournalSummary::read(&*storage)?;
        remove_unfinished_files(&*storage)?;
        // It was meant for an earlier trainer.
        storage.delete(names::STOP)?;

        // A run that stopped before its first save keeps its clock, unless the flags have changed. A run whose
        // checkpoints were all removed is replaced.
        let should_continue =
            |run: &RunFile| !checkpoints.is_empty() || (journal.saved_steps.is_empty() && run.config == plan.config);
        let mut continued = None;
        if let Some(run) = earlier_run.filter(should_continue) {
            continued = continue_run(&*storage, plan, run, &checkpoints, &journal)?;
        }
        let Some((run, saved)) = continued else {
            let run = start_new_run(&*storage, plan)?;
            let model_dir = Self { storage, run, steps_taken: Step(0), earlier_seconds: 0.0, began: plan.began, _lock };
            return Ok((model_dir, None));
        };
        let steps_taken = saved.as_ref().map_or(Step(0), |saved| saved.metadata.step);
        let saved_seconds = saved.as_ref().map_or(0.0, |saved| saved.metadata.train_seconds);
        let earlier_seconds = journal.train_seconds.max(saved_seconds);
        let model_dir = Self { storage, run, steps_taken, earlier_seconds, began: plan.began, _lock };
        Ok((model_dir, saved.map(|saved| saved.state)))
    }

    /// How long this trainer and the earlier ones have worked on the run.
    pub fn train_seconds(&self) -> f64 {
        self.earlier_seconds + self.began.elapsed().as_secs_f64()
    }
}

/// What the journal says of earlier trainers.
#[derive(Default)]
struct JournalSummary {
    saved_steps: BTreeSet<Step>,
    train_seconds: f64,
    ends_mid_line: bool,
}

impl JournalSummary {
    fn read(storage: &dyn Storage) -> Result<Self> {
        let mut summary = Self::default();
        summary.ends_mid_line = journal::Reader::default().read_new(storage, |event| summary.add(&event))?;
        Ok(summary)
    }

    fn add(&mut self, event: &Event) {
        match *event {
            Event::Saved { step } => {
                self.saved_steps.insert(step);
            }
            Event::Progress { train_seconds, .. } => self.train_seconds = self.train_seconds.max(train_seconds),
        }
    }

    /// Makes up for a crash in the middle of a line, or between a checkpoint and its line.
    fn repair(&self, storage: &dyn Storage, checkpoints: &BTreeSet<Step>) -> Result<()> {
        if self.ends_mid_line {
            storage.append(names::JOURNAL, b"\n")?;
        }
        for &step in checkpoints.difference(&self.saved_steps) {
            journal::append(storage, &Event::Saved { step })?;
        }
        Ok(())
    }
}

/// This comes before the lock, so that nothing is left in another program's directory.
fn check_no_foreign_run(storage: &dyn Storage) -> Result<()> {
    const CHECKPOINT_PREFIXES: [&str; 3] = ["model.ckpt-", "checkpoint-", "epoch="];
    let entries = storage.list("")?.unwrap_or_default();
    let has_our_journal = storage.stat(names::JOURNAL)?.is_some();
    if RunFile::read(storage)?.is_some() {
        return Ok(());
    }
    for entry in entries {
        let is_checkpoint = CHECKPOINT_PREFIXES.iter().any(|prefix| entry.name.starts_with(prefix));
        if is_checkpoint || (entry.name == names::START && !has_our_journal) {
            bail!(
                "{} holds {} but no run.json, so it is not a run that can be continued; choose another --model_dir",
                storage.locate(""),
                entry.name
            );
        }
    }
    Ok(())
}

fn lock(storage: &dyn Storage) -> Result<Lock> {
    match storage.lock(names::TRAINER_LOCK, Sharing::Alone)? {
        LockAttempt::Granted(lock) => Ok(lock),
        LockAttempt::Refused(holder) => {
            let place = storage.locate("");
            bail!("another trainer ({holder}) is writing to {place}; stop it, or choose another --model_dir")
        }
    }
}

/// Removes what killed trainers left. A later save may never overwrite it, since saves by the clock fall on any step.
fn remove_unfinished_files(storage: &dyn Storage) -> Result<()> {
    for entry in storage.list("")?.unwrap_or_default() {
        if final_name_of_temp_file(&entry.name).and_then(names::checkpoint_step).is_some() {
            storage.delete(&entry.name)?;
        }
    }
    for entry in storage.list(names::TRAIN_FOLDER)?.unwrap_or_default() {
        if final_name_of_temp_file(&entry.name).is_some_and(|target| target.starts_with("optimizer-")) {
            storage.delete(&format!("{}/{}", names::TRAIN_FOLDER, entry.name))?;
        }
    }
    Ok(())
}

/// In this order no crash leaves `START` without its `run.json`, or `run.json` with another run's files.
fn start_new_run(storage: &dyn Storage, plan: &Plan) -> Result<RunFile> {
    for name in [names::START, names::RUN, names::DONE, names::JOURNAL] {
        storage.delete(name)?;
    }
    let run = RunFile::new(plan.config.clone(), plan.classes.clone(), plan.began_at);
    run.write(storage)?;
    clock::write_start(storage, run.started_at)?;
    log::info!("starting a run in {}", storage.locate(""));
    plan.log_config(&run.config);
    Ok(run)
}

/// Checks that the plan continues `run`, updates the run's files, and returns the newest state that can be read.
/// `None` if all its checkpoints are damaged, so that it has been set aside.
fn continue_run(
    storage: &dyn Storage,
    plan: &Plan,
    mut run: RunFile,
    checkpoints: &BTreeSet<Step>,
    journal: &JournalSummary,
) -> Result<Option<(RunFile, Option<SavedState>)>> {
    let ResumePoint { saved, damaged } = resume::find(storage, &run, checkpoints)?;
    let steps_taken = saved.as_ref().map_or(Step(0), |saved| saved.metadata.step);
    let config = plan.config_continuing(&run.config)?;
    resume::check_same_run(&run, &config, &plan.classes, steps_taken, &storage.locate(""))?;
    if saved.is_none() && !damaged.is_empty() {
        set_aside::whole_run(storage, checkpoints)?;
        return Ok(None);
    }
    set_aside::damaged_checkpoints(storage, &damaged)?;
    journal.repair(storage, checkpoints)?;
    if steps_taken < config.total_steps {
        storage.delete(names::DONE)?;
    }
    plan.log_config(&config);
    resume::log_continuation(&run.config, &config, steps_taken);
    if run.config != config {
        run.config = config;
        run.write(storage)?;
    }
    if storage.stat(names::START)?.is_none() {
        clock::write_start(storage, run.started_at)?;
    }
    Ok(Some((run, saved)))
}

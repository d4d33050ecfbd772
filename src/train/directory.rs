//! Taking over a model directory: starting a run in it, or finding where to continue.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage::{Claim, Lock, SharedStorage, Sharing, Storage, unfinished_target};

use super::Plan;
use super::learner::State;
use crate::checkpoint;
use crate::checkpoint::native::{self, Metadata, NativeError};
use crate::config::{DataSource, LearningRate, RunConfig, format_epoch};
use crate::model::{NamedTensors, Weights};
use crate::run::journal::{self, Event};
use crate::run::run_file::RunFile;
use crate::run::{clock, names};

pub struct Directory {
    pub storage: SharedStorage,
    pub run: RunFile,
    pub steps_taken: u64,
    /// How long earlier trainers worked on this run.
    pub earlier_seconds: f64,
    _lock: Lock,
}

/// What the journal says of earlier trainers.
#[derive(Default)]
struct History {
    saved: BTreeSet<u64>,
    train_seconds: f64,
    is_torn: bool,
}

impl History {
    fn read(storage: &dyn Storage) -> Result<Self> {
        let mut history = Self::default();
        history.is_torn = journal::Reader::default().read_new(storage, |event| match event {
            Event::Saved { step } => drop(history.saved.insert(step)),
            Event::Progress { train_seconds, .. } => history.train_seconds = history.train_seconds.max(train_seconds),
        })?;
        Ok(history)
    }

    /// Makes up for a crash in the middle of a line, or between a checkpoint and its line.
    fn repair(&self, storage: &dyn Storage, checkpoints: &BTreeSet<u64>) -> Result<()> {
        if self.is_torn {
            storage.append(names::JOURNAL, b"\n")?;
        }
        checkpoints.difference(&self.saved).try_for_each(|&step| journal::append(storage, &Event::Saved { step }))
    }
}

impl Directory {
    /// Also returns the state to continue from, if there is one.
    pub fn claim(storage: SharedStorage, plan: &Plan) -> Result<(Self, Option<State>)> {
        let (disk, place) = (&*storage, storage.locate(""));
        check_not_anothers(disk)?;
        let _lock = match disk.lock(names::TRAINER_LOCK, Sharing::Alone)? {
            Claim::Granted(lock) => lock,
            Claim::Refused(holder) => {
                bail!("another trainer ({holder}) is writing to {place}; stop it, or choose another --model_dir")
            }
        };
        let entries = disk.list("")?.unwrap_or_default();
        let earlier = RunFile::read(disk)?;
        let checkpoints: BTreeSet<u64> = names::checkpoints_among(entries).into_keys().collect();
        let history = History::read(disk)?;
        // A run stopped before its first save keeps its clock; one whose checkpoints were all
        // removed, or that left nothing to protect, gives way.
        let continued =
            earlier.filter(|run| !checkpoints.is_empty() || (history.saved.is_empty() && run.config == plan.config));
        remove_unfinished_files(disk)?;
        // It was meant for an earlier trainer.
        disk.delete(names::STOP)?;
        let Some(mut run) = continued else {
            let run = start_new_run(disk, plan)?;
            plan.log_config(&run.config);
            return Ok((Self { storage, run, steps_taken: 0, earlier_seconds: 0.0, _lock }, None));
        };

        let (state, metadata) = newest_intact(disk, &run, &checkpoints)?.unzip();
        let (steps_taken, saved_seconds) = metadata.map_or((0, 0.0), |saved| (saved.step, saved.train_seconds));
        let config = plan.continuing(&run.config)?;
        check_same_run(&run, (&config, &plan.classes), steps_taken, &place)?;
        history.repair(disk, &checkpoints)?;
        if steps_taken < config.total_steps {
            disk.delete(names::DONE)?;
        }
        plan.log_config(&config);
        log_continuation(&run.config, &config, steps_taken);
        if run.config != config {
            run.config = config;
            run.write(disk)?;
        }
        if disk.stat(names::START)?.is_none() {
            clock::write_start(disk, run.started_at)?;
        }
        Ok((
            Self { storage, run, steps_taken, earlier_seconds: history.train_seconds.max(saved_seconds), _lock },
            state,
        ))
    }
}

/// Before the lock, so that nothing is left in another trainer's directory.
fn check_not_anothers(storage: &dyn Storage) -> Result<()> {
    let (entries, was_ours) = (storage.list("")?.unwrap_or_default(), storage.stat(names::JOURNAL)?.is_some());
    let is_of_a_run = |name: &str| {
        ["model.ckpt-", "checkpoint-", "epoch="].iter().any(|start| name.starts_with(start))
            || (name == names::START && !was_ours)
    };
    if let (None, Some(entry)) = (RunFile::read(storage)?, entries.iter().find(|entry| is_of_a_run(&entry.name))) {
        bail!(
            "{} holds {} but no run.json, so it is not a run that can be continued; choose another --model_dir",
            storage.locate(""),
            entry.name
        );
    }
    Ok(())
}

/// What killed trainers left; a checkpoint saved by the clock never has its name used again.
fn remove_unfinished_files(storage: &dyn Storage) -> Result<()> {
    for entry in storage.list("")?.unwrap_or_default() {
        if unfinished_target(&entry.name).and_then(names::checkpoint_step).is_some() {
            storage.delete(&entry.name)?;
        }
    }
    for entry in storage.list(names::TRAIN_FOLDER)?.unwrap_or_default() {
        if unfinished_target(&entry.name).is_some_and(|target| target.starts_with("optimizer-")) {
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
    Ok(run)
}

/// `None`, with a warning, if the file is damaged or is not what its name says.
fn read_intact(
    storage: &dyn Storage,
    name: &str,
    run: &RunFile,
    step: u64,
) -> Result<Option<(NamedTensors, Metadata)>> {
    let Some(bytes) = storage.read(name, checkpoint::MAX_BYTES)? else { return Ok(None) };
    let cause = match native::decode(&bytes) {
        Ok(read) if read.1.run_id == run.run_id && read.1.step == step => return Ok(Some(read)),
        Ok(_) => "it belongs to another run or step".to_owned(),
        Err(error @ NativeError::Newer(_)) => bail!("cannot resume from {}: {error}", storage.locate(name)),
        Err(error) => error.to_string(),
    };
    log::warn!("cannot resume from {}: {cause}", storage.locate(name));
    Ok(None)
}

/// The newest checkpoint with its optimiser state or, failing that, the newest without.
fn newest_intact(
    storage: &dyn Storage,
    run: &RunFile,
    checkpoints: &BTreeSet<u64>,
) -> Result<Option<(State, Metadata)>> {
    let weights_at = |step: u64| {
        let name = names::checkpoint(step);
        let Some((tensors, metadata)) = read_intact(storage, &name, run, step)? else { return Ok(None) };
        let weights = Weights::from_named(metadata.architecture(), tensors);
        anyhow::Ok(Some((weights.with_context(|| format!("cannot resume from {}", storage.locate(&name)))?, metadata)))
    };
    let mut damaged = BTreeSet::new();
    for &step in names::optimizer_steps(storage)?.iter().rev().filter(|step| checkpoints.contains(step)) {
        let Some((weights, metadata)) = weights_at(step)? else {
            damaged.insert(step);
            continue;
        };
        // Equal metadata shows that one save wrote both.
        let optimizer = read_intact(storage, &names::optimizer_state(step), run, step)?;
        if let Some((mut tensors, _)) = optimizer.filter(|(_, its)| *its == metadata) {
            let velocities = weights.architecture.take_parameters(&mut tensors)?;
            return Ok(Some((State { weights, velocities }, metadata)));
        }
    }
    for &step in checkpoints.iter().rev().filter(|step| !damaged.contains(step)) {
        if let Some((weights, metadata)) = weights_at(step)? {
            log::warn!("step {step} has no optimiser state, so momentum starts from zero: the resume is not exact");
            return Ok(Some((State::at_rest(weights), metadata)));
        }
    }
    Ok(None)
}

fn check_same_run(
    run: &RunFile,
    (config, classes): (&RunConfig, &[String]),
    steps_taken: u64,
    place: &str,
) -> Result<()> {
    if let (DataSource::Path(path), DataSource::Synthetic | DataSource::Noise(_)) =
        (&run.config.data.source, &config.data.source)
    {
        bail!("{place} holds a run on {}; give that as --data_dir, with the run's other flags", path.display());
    }
    let mut differences = run.config.differences(config, steps_taken);
    if let Some((old, new)) = run.classes.iter().zip(classes).find(|(old, new)| old != new) {
        differences.push(format!("the classes (--classes): `{old}` is now `{new}`"));
    }
    ensure!(
        differences.is_empty(),
        "{place} holds a different run:\n  {}\nRestore these to continue it, or choose another --model_dir",
        differences.join("\n  ")
    );
    ensure!(
        steps_taken <= config.total_steps,
        "the run in {place} is at epoch {}, past the {} asked for; raise --train_epochs, or choose another --model_dir",
        format_epoch(config.epoch(steps_taken)),
        format_epoch(config.epoch(config.total_steps))
    );
    Ok(())
}

fn log_continuation(old: &RunConfig, new: &RunConfig, steps_taken: u64) {
    let epoch = format_epoch(new.epoch(steps_taken));
    if steps_taken == new.total_steps {
        log::info!("the run is already finished, at epoch {epoch}; a larger --train_epochs extends it");
        return;
    }
    log::info!("resuming from step {steps_taken} (epoch {epoch})");
    if new.total_steps > old.total_steps.max(new.planned_steps)
        && !matches!(new.learning_rate, LearningRate::Stepped { .. })
    {
        let rate = new.learning_rate.after(new.total_steps);
        log::warn!("the extension keeps the schedule's last rate, {rate:.1e}, at which little is learnt");
    }
}

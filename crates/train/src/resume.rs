//! Continuing a run: finding the newest state that can be read, and checking that the flags still fit it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{DataSource, LearningRate, RunConfig, format_epoch};
use dawnwatch_core::run::names;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::Step;
use dawnwatch_models::builtin::{NamedTensors, Weights};
use dawnwatch_models::checkpoint;
use dawnwatch_models::checkpoint::native::{self, Metadata, NativeError};
use dawnwatch_storage::Storage;

use super::state::TrainState;

pub struct SavedState {
    pub state: TrainState,
    pub metadata: Metadata,
}

pub struct ResumePoint {
    pub saved: Option<SavedState>,
    /// The later checkpoints that cannot be read. Training would come to their steps again.
    pub damaged: BTreeSet<Step>,
}

pub fn find(storage: &dyn Storage, run: &RunFile, checkpoints: &BTreeSet<Step>) -> Result<ResumePoint> {
    let mut damaged = BTreeSet::new();
    let saved = newest_intact(storage, run, checkpoints, &mut damaged)?;
    if let Some(saved) = &saved {
        damaged.retain(|&step| step > saved.metadata.step);
        for &step in checkpoints.range(saved.metadata.step.next()..) {
            if !damaged.contains(&step) && read_weights(storage, run, step)?.is_none() {
                damaged.insert(step);
            }
        }
    }
    Ok(ResumePoint { saved, damaged })
}

/// The newest checkpoint with its optimiser state or, failing that, the newest without.
fn newest_intact(
    storage: &dyn Storage,
    run: &RunFile,
    checkpoints: &BTreeSet<Step>,
    damaged: &mut BTreeSet<Step>,
) -> Result<Option<SavedState>> {
    for &step in names::optimizer_steps(storage)?.iter().rev().filter(|step| checkpoints.contains(step)) {
        let Some((weights, metadata)) = read_weights(storage, run, step)? else {
            damaged.insert(step);
            continue;
        };
        let Some((mut tensors, of_optimizer)) = read_file(storage, &names::optimizer_state(step), run, step)? else {
            continue;
        };
        // Equal metadata shows that one save wrote both.
        if of_optimizer == metadata {
            let velocities = weights.architecture.take_parameters(&mut tensors)?;
            return Ok(Some(SavedState { state: TrainState { weights, velocities }, metadata }));
        }
    }
    for &step in (checkpoints - damaged).iter().rev() {
        if let Some((weights, metadata)) = read_weights(storage, run, step)? {
            log::warn!("step {step} has no optimiser state, so momentum starts from zero: the resume is not exact");
            return Ok(Some(SavedState { state: TrainState::without_momentum(weights), metadata }));
        }
        damaged.insert(step);
    }
    Ok(None)
}

fn read_weights(storage: &dyn Storage, run: &RunFile, step: Step) -> Result<Option<(Weights, Metadata)>> {
    let name = names::checkpoint(step);
    let Some((tensors, metadata)) = read_file(storage, &name, run, step)? else { return Ok(None) };
    let weights = Weights::from_named(metadata.architecture(), tensors)
        .with_context(|| format!("cannot resume from {}", storage.locate(&name)))?;
    Ok(Some((weights, metadata)))
}

/// A checkpoint, or optimiser state. `None`, with a warning, if the file is damaged or is not what its name says.
fn read_file(storage: &dyn Storage, name: &str, run: &RunFile, step: Step) -> Result<Option<(NamedTensors, Metadata)>> {
    let Some(bytes) = storage.read(name, checkpoint::MAX_BYTES)? else { return Ok(None) };
    let cause = match native::decode(&bytes) {
        Ok((tensors, metadata)) if metadata.run_id == run.run_id && metadata.step == step => {
            return Ok(Some((tensors, metadata)));
        }
        Ok(_) => "it belongs to another run or step".to_owned(),
        Err(error @ NativeError::Newer(_)) => bail!("cannot resume from {}: {error}", storage.locate(name)),
        Err(error) => error.to_string(),
    };
    log::warn!("cannot resume from {}: {cause}", storage.locate(name));
    Ok(None)
}

pub fn check_same_run(
    run: &RunFile,
    config: &RunConfig,
    classes: &[String],
    steps_taken: Step,
    place: &str,
) -> Result<()> {
    if let DataSource::Path(path) = &run.config.data.source
        && matches!(config.data.source, DataSource::Synthetic | DataSource::Noise(_))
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

pub fn log_continuation(old: &RunConfig, new: &RunConfig, steps_taken: Step) {
    let epoch = format_epoch(new.epoch(steps_taken));
    if steps_taken == new.total_steps {
        log::info!("the run is already finished, at epoch {epoch}; a larger --train_epochs extends it");
        return;
    }
    log::info!("resuming from step {steps_taken} (epoch {epoch})");
    let is_extended = new.total_steps > old.total_steps.max(new.planned_steps);
    if is_extended && !matches!(new.learning_rate, LearningRate::Stepped { .. }) {
        let rate = new.learning_rate.after(new.total_steps);
        log::warn!("the extension keeps the schedule's last rate, {rate:.1e}, at which little is learnt");
    }
}

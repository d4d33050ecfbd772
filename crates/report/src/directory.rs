//! Reading a run, finished or not, from its model directory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::run::eval_folder::outputs_in;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_core::run::lineage::Lineage;
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::overlap::Overlap;
use dawnwatch_core::run::results::header;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Problem;
use dawnwatch_storage::{Storage, StorageHandle};

use super::average;
use super::criteria::{Criteria, ReadOptions};
use super::details::Details;
use super::health::Health;
use super::point::Point;
use super::run::Run;
use super::source::Source;
use super::state::{RunState, TrainerStatus};

/// `None` if it has no scores, and either no run of ours or a results table to read in their place.
pub(super) fn read(folder: &StorageHandle, options: &ReadOptions, criteria: &Criteria) -> Result<Option<Run>> {
    let evaluation = &options.evaluation;
    let outputs: StorageHandle = Arc::new(outputs_in(folder.clone(), evaluation)?);
    let storage = &*outputs;
    let own_run = RunFile::read_if_ours(storage)?;
    let scored_steps = Score::steps(storage, evaluation)?;
    if scored_steps.is_empty() && (own_run.is_none() || table_has_rows(storage, evaluation)?) {
        return Ok(None);
    }
    let is_running = storage.is_locked(names::TRAINER_LOCK)? || storage.is_locked(names::RUN_LOCK)?;
    let is_done = storage.stat(names::DONE)?.is_some();
    let entries = storage.list("")?.unwrap_or_default();
    let mut pending: BTreeSet<Step> = names::checkpoints_among(entries).into_keys().collect();
    let has_last_checkpoint = own_run.as_ref().is_some_and(|own| pending.contains(&own.config.total_steps));
    let trainer = if is_running {
        TrainerStatus::Running
    } else if is_done || has_last_checkpoint {
        TrainerStatus::Finished
    } else if own_run.is_some() {
        TrainerStatus::Dead
    } else {
        TrainerStatus::Unknown
    };

    let mut run = Run { path: storage.locate(""), ..Run::default() };
    let mut state = RunState { trainer, ..RunState::default() };
    let (mut lineage, mut health) = (Lineage::default(), Health::default());
    let mut weights = BTreeMap::new();
    for step in scored_steps {
        let Some(mut score) = Score::read(storage, evaluation, step)? else { continue };
        if own_run.as_ref().is_some_and(|own| own.run_id != score.conditions.run_id) {
            continue;
        }
        // An evaluator may have been killed before it had marked every row that a rollback abandons.
        lineage.place(&mut score);
        pending.remove(&step);
        state.count(&score);
        health.insert(&score);
        if score.covers_all_images() {
            run.points.push(Point::of(&score, options.clock));
            weights.extend(score.weights.clone().map(|hash| (step, hash)));
        } else if !score.has_counts() || score.status == Status::Unconfirmed {
            run.unscored_epochs.push(score.epoch);
        }
        if trainer == TrainerStatus::Unknown && score.status != Status::Abandoned {
            state.trainer = if score.ends_run { TrainerStatus::Finished } else { trainer };
        }
    }
    run.state = Some(RunState { pending: pending.len(), ..state });
    // Its classes and notes are worth having even if no row has the metric.
    if let Some(step) = run.best(criteria).or(run.points.last()).and_then(|point| point.step) {
        let classes = own_run.as_ref().map(|own| &own.classes[..]);
        run.details = Details::read(storage, evaluation, step, classes)?;
    }
    run.means = average::read(storage, options, &weights)?;
    run.overlap = Overlap::read(storage, evaluation)?;
    run.death = health.death();
    run.hyperparameters = Hyperparameters::read(storage, evaluation)?.unwrap_or_default();
    let image_place = ImagePlace::read(storage, evaluation)?.map(Arc::new);
    run.source = Some(Source { storage: outputs.clone(), names: evaluation.clone(), image_place });
    if let Some(own) = own_run {
        run.hyperparameters = Hyperparameters::of_config(&own.config);
        run.training.update(storage, own.config.steps_per_epoch.get())?;
        run.config = Some(own.config);
    }
    Ok(Some(run))
}

pub(super) fn table_has_rows(storage: &dyn Storage, evaluation: &EvalNames) -> Result<bool> {
    Ok(storage.stat(&evaluation.results())?.is_some_and(|table| table.size > header(Problem::SingleLabel).len() as u64))
}

//! What a run's scores store of how they were made.

use dawnwatch_core::config::{Sourced, WeightSet};
use dawnwatch_core::run::basis::{Basis, Statement, Topic};
use dawnwatch_core::run::conditions::{HoursFrom, SizeRule};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::Step;

use super::inputs::Inputs;
use super::network;
use super::spec::{TableSpec, Timeline, Transform};
use super::transform::{USUAL_IMAGE_SIZE, own_size};
use crate::evidence::Directory;
use crate::evidence::stored::StoredRows;

pub fn of_own_run(inputs: &Inputs, run: &RunFile) -> TableSpec {
    let flags = inputs.flags;
    if !flags.superseded_by_run_json.is_empty() {
        let unused = flags.superseded_by_run_json.join(", ");
        inputs.warn(format!("run.json describes this run, so these are unused: {unused}"));
    }
    TableSpec {
        run_id: run.run_id.clone(),
        size_rule: match flags.image_size {
            Some(pixels) => SizeRule::Fixed { pixels },
            None => SizeRule::AsTrained { boundary: flags.boundary },
        },
        steps_per_epoch: None,
        hours_from: None,
        ema_weights: false,
        network: None,
        basis: None,
        misfit: None,
    }
}

pub fn of_other_run(
    inputs: &Inputs,
    directory: &Directory,
    timeline: &Timeline,
    transform: &Transform,
    statements: &[Statement],
    is_matched: bool,
) -> TableSpec {
    let Inputs { flags, records, evidence, .. } = *inputs;
    let Timeline { schedule, start, .. } = timeline;
    // Where the size is each checkpoint's own, or else the usual one, scores do not store it.
    let is_fixed = own_size(inputs).is_none() && transform.size.value != USUAL_IMAGE_SIZE;
    let size_rule = schedule.size_rule(records.sidecar.image_size.or(is_fixed.then_some(transform.size.value)));
    // So a flag that only states the usual size changes nothing.
    let is_as_before = |rows: &StoredRows| {
        let was_usual = rows.conditions.method.as_ref().is_some_and(|it| it.image_size == SizeRule::FromCheckpoint);
        was_usual && own_size(inputs).is_none() && size_rule == SizeRule::Fixed { pixels: rows.image_size }
    };
    let size_rule =
        if inputs.stored.own.as_ref().is_some_and(is_as_before) { SizeRule::FromCheckpoint } else { size_rule };
    let by_files = if timeline.start_file.is_some() { HoursFrom::StartFile } else { HoursFrom::FirstTrace };
    let hours_from = flags.start_time.map_or(by_files, HoursFrom::Given);

    let mut statements = statements.to_vec();
    for size in statements.iter_mut().filter(|it| it.topic == Topic::Size && schedule.has_several_sizes()) {
        size.value = size_rule.to_string();
    }
    let by_flags = schedule.steps_per_epoch.clone().map(|steps| steps.map(|steps| format!("{steps} steps each")));
    let by_passes = || Sourced::recorded("passes over the training images".to_owned(), "dawnwatch run");
    let epochs = by_flags
        .or(records.run.logits_are_for.is_some().then(by_passes))
        .unwrap_or_else(|| schedule.numbering.explain(&directory.first.0));
    statements.extend([Statement::new(Topic::Epochs, epochs), Statement::new(Topic::Clock, start.explanation.clone())]);
    TableSpec {
        run_id: directory.run_id.clone(),
        size_rule,
        steps_per_epoch: schedule.numbering.steps_per_epoch,
        hours_from: Some(hours_from),
        ema_weights: network::weights(inputs).is_some_and(|set| set.value == WeightSet::Ema),
        network: evidence.network.as_ref().and_then(|network| network.flag_value.clone()),
        basis: Some(Basis {
            trainer: records.trainer.name().to_owned(),
            statements,
            is_start_known: start.is_known && !(records.run.is_continuation && hours_from == HoursFrom::FirstTrace),
            save_interval: records.run.save_interval,
            counting: schedule.numbering.counting,
            is_matched,
        }),
        misfit: inputs.stored.own.as_ref().and_then(|rows| misfit(rows, directory, timeline)),
    }
}

/// Rows without a basis pass on neither their numbering nor, under `--rescore`, their start.
fn misfit(rows: &StoredRows, directory: &Directory, timeline: &Timeline) -> Option<&'static str> {
    let is_misplaced = |(step, found)| {
        let Some(epoch) = timeline.schedule.epoch(found, &directory.checkpoints) else { return false };
        let is_at_epoch = |key: &Step| rows.epochs_without_basis.get(key).map(|stored| (stored - epoch).abs() < 1e-6);
        match rows.steps.contains(step) {
            true => is_at_epoch(step) == Some(false),
            false => is_at_epoch(&Step(epoch as u64)) == Some(true),
        }
    };
    if directory.checkpoints.iter().any(is_misplaced) {
        return Some("their epochs or steps are not those that the run records");
    }
    let has_other_start = rows.basis.is_none() && rows.started_at.is_some_and(|time| time != timeline.start.time);
    has_other_start.then_some("their hours count from another start")
}

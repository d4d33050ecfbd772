//! Recognising another trainer's run, and settling how it is scored.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_core::config::{Origin, Tta, WeightSet};
use dawnwatch_core::run::basis::{Basis, Statement, Topic};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::conditions::{Conditions, HoursFrom, Method};
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_models::checkpoint::{Kind, native};
use dawnwatch_runs::search::runs_below;
use dawnwatch_runs::trainers::{Epoch, StartTrace};
use dawnwatch_storage::Storage;

use super::calibration::{Calibration, Witness};
use super::discovery::{Discovery, Scan, Sighting, State};
use super::earlier::{Earlier, FormerReading};
use super::events::Events;
use super::hold::Hold;
use super::hours::{self, Hours};
use super::model_config::{ModelConfig, Prepared};
use super::network::is_damage;
use super::numbering::{FoundCheckpoint, Numbering, infer_counting};
use super::run::{ForeignRun, QUIET_TIME, RunFiles, Siblings};
use super::start::script_start;
use super::timeline::Timeline;
use super::tracker::{SharedTracker, Tracker};
use super::view::View;
use crate::engines::described::Store;
use crate::run_directory::interface::{Detected, OpenedRun, RunContext};
use crate::scoring::{Scorer, Validation};

/// A preprocessing must reproduce the accuracy of the first checkpoint, and of this many of the latest.
const LATER_WITNESSES: usize = 2;
const NAMES_SHOWN: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("the checkpoints were deleted while they were being read")]
struct Deleted;

pub fn detect(context: &RunContext) -> Result<Detected> {
    let storage = &**context.model_dir;
    let place = storage.locate("");
    let mut discovery = Discovery::new(context.settings.pattern.as_ref(), context.scoring);
    // Before the scan, or a last checkpoint and its `DONE` could both arrive in between.
    let was_done_at_start = !context.has_waited && hours::is_done(storage)?;
    let scan = discovery.scan(storage)?;
    if let Some(unfinished) = only_unfinished(&scan, context) {
        return Ok(Detected::Settling(format!("{} is not whole yet; waiting for its writer", unfinished.file.name)));
    }
    let (run_id, _) = hours::identity(context)?;
    let earlier = Earlier::read(&**context.output_dir, &context.outputs.names, &run_id)?;
    let has_steps_flag = context.settings.schedule.gives_epoch_length();
    let stored_counting = earlier.as_ref().and_then(Earlier::basis).map(|basis| basis.counting);
    let counting = stored_counting.unwrap_or_else(|| infer_counting(&scan.sightings, has_steps_flag));
    let numbering = Numbering { counting, steps_per_epoch: None, settle_time: context.settle_time };
    let found = numbering.number(&scan.sightings).checkpoints;
    let Some(first) = found.values().next() else {
        if was_done_at_start && runs_below(storage)?.is_empty() {
            bail!("{place} has DONE but no checkpoints; check --model_dir, or name them with --checkpoint_pattern");
        }
        return Ok(Detected::Nothing(format!(
            "{place} has no {} and no checkpoints{}",
            names::RUN,
            contents(storage, &scan)?
        )));
    };
    if context.settings.pattern.is_none() && native::may_be_ours(storage, &first.sighting.file)? {
        let missing =
            format!("{place} has checkpoints like ours but no {} (--checkpoint scores one without it)", names::RUN);
        return Ok(Detected::Starting(missing));
    }
    let steps: Vec<Step> = found.values().filter_map(|found| found.step).collect();
    let kind = Kind::of(&first.sighting.file.name);
    let earlier_steps = earlier.as_ref().and_then(Earlier::method).and_then(|method| method.steps_per_epoch);
    let was_settled = earlier.as_ref().is_some_and(|earlier| earlier.basis().is_some());
    let timeline = Timeline::new(context, kind, &steps, earlier_steps.filter(|_| was_settled))?;
    let numbering = Numbering { steps_per_epoch: timeline.steps_per_epoch(), ..numbering };
    let files = gather(context, discovery, numbering, timeline, earlier.as_ref());
    match files.and_then(|files| settle(context, files, numbering, earlier)) {
        Err(error) if error.is::<Deleted>() => Ok(Detected::Starting(format!("in {place}, {Deleted}"))),
        Err(error) if is_damage(&error) && !context.is_once => Ok(Detected::Starting(format!("{error:#}"))),
        opened => Ok(Detected::Run(Box::new(opened?))),
    }
}

/// A checkpoint that is still being written, if there is no other to learn of the run from.
fn only_unfinished<'a>(scan: &'a Scan, context: &RunContext) -> Option<&'a Sighting> {
    let is_unfinished = |sighting: &Sighting| match sighting.content.state {
        State::Whole => false,
        State::Damaged => sighting.age() < context.settle_time,
        State::Undescribed => true,
    };
    scan.sightings.first().filter(|_| scan.sightings.iter().all(is_unfinished))
}

/// What the directory has in place of checkpoints, as the end of a sentence.
fn contents(storage: &dyn Storage, scan: &Scan) -> Result<String> {
    let mut names: Vec<String> = scan.sightings.iter().map(|sighting| sighting.file.name.clone()).collect();
    names.extend(scan.unrecognised.iter().cloned());
    let mut remark =
        ", in which no step or epoch is recognised (see --checkpoint_pattern, or --checkpoint for one file)";
    if names.is_empty() {
        let entries = storage.list("")?.unwrap_or_default().into_iter().filter(|entry| !entry.name.starts_with('.'));
        names = entries.map(|entry| entry.name + if entry.is_folder { "/" } else { "" }).collect();
        remark = "";
    }
    names.sort_unstable();
    Ok(match names.len() {
        0 => "; it is empty".to_owned(),
        1..=NAMES_SHOWN => format!("; it holds {}{remark}", names.join(", ")),
        count => format!("; it holds {} and {} more{remark}", names[..NAMES_SHOWN].join(", "), count - NAMES_SHOWN),
    })
}

/// The first checkpoint that is whole, or else the first.
fn first_usable(tracker: &Tracker) -> Option<(Step, FoundCheckpoint)> {
    let available = tracker.available();
    let first = available.iter().min_by_key(|(_, found)| found.sighting.content.state != State::Whole);
    first.map(|(&step, &found)| (step, found.clone()))
}

/// Reads the run's records, and starts to keep its checkpoints if it is still going on.
fn gather(
    context: &RunContext,
    discovery: Discovery,
    numbering: Numbering,
    timeline: Timeline,
    earlier: Option<&Earlier>,
) -> Result<RunFiles> {
    let storage = context.model_dir;
    let hold = Hold::open(&**context.output_dir, &context.outputs.names, &discovery, numbering)?;
    let mut tracker = Tracker::new(storage.clone(), discovery, numbering, hold)?;
    let is_opaque = context.scoring.command.is_some();
    let is_recent = tracker.seen().values().any(|found| found.sighting.age() < QUIET_TIME);
    if (is_recent || context.has_waited) && !hours::is_done(&**storage)? {
        let keeps_rows = |earlier: &&Earlier| earlier.basis().is_some() && !context.outputs.rescore;
        tracker.start_keeping(earlier.filter(keeps_rows).map_or(&BTreeSet::new(), |earlier| &earlier.steps));
    }
    let mut tracker = SharedTracker::new(tracker);
    if !context.is_once {
        tracker.start_thread();
    }
    let (first, found) = first_usable(&tracker.lock()).ok_or(Deleted)?;
    // Now, because the trainer may end while the images are loaded, and our own Python may run in its folder too.
    let starts_with_process = matches!(found.sighting.content.trainer.habits().start, StartTrace::Process);
    let script_start = if starts_with_process { script_start(&**storage) } else { None };
    let last = tracker.lock().available().into_keys().next_back().ok_or(Deleted)?;
    let config = match read_config(context, &tracker, first) {
        Err(error) if is_damage(&error) && last != first => read_config(context, &tracker, last)?,
        config => config?,
    };
    let mut files = RunFiles {
        storage: storage.clone(),
        tracker,
        timeline,
        config,
        events: Events::default(),
        script_start,
        weight_set: context.settings.weight_set,
        is_opaque,
        settle_time: context.settle_time,
    };
    files.refresh_events();
    Ok(files)
}

fn read_config(context: &RunContext, tracker: &SharedTracker, step: Step) -> Result<ModelConfig> {
    let source = tracker.lock().source(step, false).ok_or(Deleted)?;
    let names = context.outputs.names.clone();
    let store = Store { outputs: context.output_dir.clone(), names, model_dir: context.model_dir.clone() };
    let config = ModelConfig::read(store, &*source.storage, &source.name, context.settings, context.scoring);
    // A file that is gone would seem to record nothing.
    source.storage.stat(&source.name)?.ok_or(Deleted)?;
    config
}

/// Gives the view its size, and refuses a run whose epochs cannot be told before anything is written.
fn read_first_checkpoint(files: &mut RunFiles) -> Result<FoundCheckpoint> {
    let tracker = files.tracker.lock();
    let (step, first) = first_usable(&tracker).ok_or(Deleted)?;
    let epoch = files.epoch(&first, &tracker);
    drop(tracker);
    let may_be_told_later =
        files.config.native.is_some() || first.sighting.content.facts.epoch == Some(Epoch::Unfinished);
    if epoch.is_none() && !may_be_told_later {
        return Err(files.unknown_epoch(&first));
    }
    let mut own_size = files.config.own_size;
    if files.runs_graphs()
        && files.config.network.is_none()
        && let Ok(checkpoint) = files.open(step, &first)
    {
        own_size = checkpoint.own_image_size();
        if checkpoint.model.takes_bytes() {
            files.config.view.leave_bytes();
        }
    }
    let by_flags = files.timeline.image_size(&first, epoch.unwrap_or(0.0));
    files.config.view.set_size(by_flags, own_size);
    Ok(first)
}

fn witnesses(files: &RunFiles) -> Vec<Witness<'_>> {
    let tracker = files.tracker.lock();
    let available: Vec<_> = tracker.available().into_iter().map(|(step, found)| (step, found.clone())).collect();
    drop(tracker);
    let measure = |(step, found): (Step, FoundCheckpoint)| {
        let measured = files.measured(step, &found)?;
        Some(Witness { measured, open: Box::new(move || Some(files.open(step, &found).ok()?.model)) })
    };
    let whole = available.into_iter().filter(|(_, found)| found.sighting.content.state == State::Whole);
    let mut measured = whole.filter_map(measure);
    let first = measured.next();
    first.into_iter().chain(measured.rev().take(LATER_WITNESSES)).collect()
}

/// Opens the validation images, and settles what the run leaves open about them.
fn prepare(
    context: &RunContext,
    files: &RunFiles,
    earlier: Option<&Earlier>,
    view: &mut View,
    statements: &mut Vec<Statement>,
) -> Result<Validation> {
    let RunContext { scoring, outputs, .. } = *context;
    let prepared = files.config.validation(view, scoring, files.timeline.small_copies_up_to())?;
    let Prepared { mut validation, statements: of_data, image_sizes } = prepared;
    statements.extend(of_data);

    // Another evaluation of the run, perhaps on other images, takes what was matched for the first.
    let (run_id, _) = hours::identity(context)?;
    let of_default_name = match earlier {
        None => Earlier::read(&**context.output_dir, &EvalNames::default(), &run_id)?
            .filter(|other| other.basis().is_some()),
        Some(_) => None,
    };
    let precedent = earlier.filter(|_| !outputs.rescore).or(of_default_name.as_ref());
    if let Some(precedent) = precedent {
        precedent.pass_on(view, files.config.kind.usual_preprocessing(), &**validation.images());
    }
    let is_settled = precedent.is_some_and(|precedent| precedent.basis().is_some());
    let may_calibrate =
        view.has_open_part() && files.config.scores_the_validated_weights() && !files.timeline.has_several_sizes();
    let mut matched = None;
    if may_calibrate && !is_settled {
        matched =
            Calibration::new(witnesses(files), &validation, context.device, scoring.batch_size).find(view, image_sizes);
    }
    // The trainer's accuracy also confirms the network, the labels and the width of the last layer.
    let was_matched = |topic| {
        earlier
            .and_then(Earlier::basis)
            .and_then(|basis| basis.statement(topic))
            .is_some_and(|was| was.origin == Origin::Matched)
    };
    for statement in statements.iter_mut().filter(|statement| statement.origin == Origin::Assumed) {
        if matched.is_some() || was_matched(statement.topic) {
            statement.origin = Origin::Matched;
        }
    }
    let had_spare_outputs =
        earlier.is_some_and(|earlier| earlier.last.tally.per_class.images.len() > validation.class_names().len());
    if matched.is_some() || had_spare_outputs {
        validation.allow_spare_outputs();
    }
    if let Some(matched) = matched {
        *view = matched;
    }
    validation.set_preprocessing(view.preprocessing());
    Ok(validation)
}

/// Why the stored scores have to be set aside, if they do.
fn outdated_because(
    context: &RunContext,
    files: &RunFiles,
    earlier: &Earlier,
    conditions: &Conditions,
) -> Result<Option<&'static str>> {
    let former = FormerReading {
        size_rule: files.timeline.size_rule(None),
        steps_per_epoch: files.timeline.steps_rounded_down(),
    };
    if earlier.are_corrected_by(conditions, former, &files.config, context)? {
        return Ok(Some("they were not scored as the run records"));
    }
    let tracker = files.tracker.lock();
    let epochs =
        tracker.available().into_iter().filter_map(|(step, found)| Some((step, files.epoch(found, &tracker)?)));
    let is_misplaced =
        earlier.last.conditions == *conditions && earlier.has_misplaced_score(&epochs.collect::<Vec<_>>(), context)?;
    Ok(is_misplaced.then_some("their epochs or steps are not those that the run records"))
}

fn settle(
    context: &RunContext,
    mut files: RunFiles,
    numbering: Numbering,
    earlier: Option<Earlier>,
) -> Result<OpenedRun> {
    let RunContext { settings, scoring, outputs, .. } = *context;
    let first = read_first_checkpoint(&mut files)?;
    if outputs.clock == Clock::Train && files.config.native.is_none() {
        log::warn!(
            "hours are left empty: another trainer's checkpoints do not tell its downtime, which --clock train needs"
        );
    }
    if earlier.is_some() && files.config.network.as_ref().is_some_and(|network| network.value.has_edited_code) {
        log::warn!("the file that --network names has changed. If the network has too, add --rescore to mend its rows");
    }
    let mut view = files.config.view.clone();
    let mut statements = files.config.network_statements();
    let load_images = || prepare(context, &files, earlier.as_ref(), &mut view, &mut statements);
    let device = files.config.device_for(context.device, scoring);
    let is_resnet = !files.runs_graphs();
    let device = &context.continuing(device, earlier.as_ref().map(|earlier| &earlier.last.conditions), is_resnet);
    let scorer = Scorer::new(scoring, device, scoring.data.source.as_ref(), load_images)?;

    let (run_id, hours_from) = hours::identity(context)?;
    let method = Method {
        image_size: files.timeline.size_rule(files.config.fixed_size(&view)),
        scored_by: scorer.scored_by(),
        steps_per_epoch: files.timeline.steps_per_epoch(),
        hours_from: Some(hours_from),
        ema_weights: files.config.weight_set.as_ref().is_some_and(|set| set.value == WeightSet::Ema),
        network: files.config.named_network(),
    };
    let conditions = Conditions { run_id, data: scorer.data_id()?, method: Some(method) };
    let outdated =
        earlier.as_ref().map(|earlier| outdated_because(context, &files, earlier, &conditions)).transpose()?.flatten();
    let is_replaced = |earlier: &Earlier| outdated.is_some() || earlier.last.conditions != conditions;
    let keeps_start = |earlier: &&Earlier| earlier.basis().is_some() || !is_replaced(earlier);
    let habits = files.config.trainer.habits();
    let hours = Hours::new(
        context,
        files.tracker.lock().seen(),
        habits,
        files.script_start,
        &files.events,
        earlier.as_ref().filter(keeps_start),
    )?;

    statements.extend(files.config.view_statements(&view));
    files.timeline.describe_sizes(&mut statements);
    statements
        .push(Statement::new(Topic::Epochs, files.timeline.explain().unwrap_or_else(|| numbering.explain(&first))));
    statements.push(Statement::new(Topic::Clock, hours.start().explanation.clone()));
    let basis = Basis {
        trainer: files.config.trainer.name().to_owned(),
        statements,
        is_start_known: hours.start().is_known
            && !(files.config.description.is_continuation && hours_from == HoursFrom::FirstTrace),
        save_interval: files.config.description.save_interval,
        counting: numbering.counting,
    };
    let run = ForeignRun {
        is_comparable: files.config.scores_the_validated_weights() && scoring.tta.unwrap_or_default() == Tta::None,
        files,
        hours,
        image_size: view.size.value,
        has_pattern: settings.pattern.is_some(),
        is_once: context.is_once,
        appeared_at: context.has_waited.then(WallTime::now),
        looks_finished: false,
        accounted_epoch: earlier
            .as_ref()
            .filter(|earlier| !is_replaced(earlier))
            .map_or(0.0, |earlier| earlier.last.epoch),
        siblings: context.found_in.map(|found| Siblings {
            parent: found.parent.clone(),
            own_folder: found.folder.clone(),
            next_search: Instant::now(),
        }),
    };
    Ok(OpenedRun {
        directory: Box::new(run),
        scorer,
        conditions,
        basis: Some(basis),
        outdated,
        journal_steps_per_epoch: None,
    })
}

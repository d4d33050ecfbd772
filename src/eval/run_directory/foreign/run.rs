//! Recognising another trainer's run, and following it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use dawnwatch_storage::{Entry, Storage, StorageHandle};

use super::discovery::{Discovery, FoundCheckpoint};
use super::hours::{self, Hours};
use super::model_config::ModelConfig;
use super::timeline::Timeline;
use crate::checkpoint::sidecar::{self, Sidecar};
use crate::checkpoint::{Kind, native};
use crate::config::WeightSet;
use crate::eval::error::CheckpointError;
use crate::eval::open::{Checkpoint, USUAL_IMAGE_SIZE, open};
use crate::eval::run_directory::interface::{
    Detected, Listing, OpenedRun, RunContext, RunDirectory, RunProgress, TrainerState,
};
use crate::eval::scoring::Scorer;
use crate::progress::duration;
use crate::run::clock::Clock;
use crate::run::conditions::{Conditions, Method};
use crate::run::names;
use crate::run::run_file::RunFile;
use crate::units::{Step, WallTime};

/// A run looks finished once it has been quiet this long, and also for this many of its longest gaps.
const QUIET_TIME: Duration = Duration::from_secs(3600);
const QUIET_GAPS: u32 = 3;
/// How long after the weights a trainer may write the files that describe them.
const CONFIG_DELAY: Duration = Duration::from_secs(3);

struct ForeignRun {
    storage: StorageHandle,
    weight_set: Option<WeightSet>,
    has_pattern: bool,
    settle_time: Duration,
    discovery: Discovery,
    /// Every checkpoint seen so far, even if it has been deleted since.
    seen: BTreeMap<Step, FoundCheckpoint>,
    timeline: Timeline,
    hours: Hours,
    config: ModelConfig,
    /// When this evaluator last saw a checkpoint arrive. A copied one comes with an old modification time.
    last_arrival: Option<WallTime>,
    looks_finished: bool,
}

pub fn detect(context: &RunContext) -> Result<Detected> {
    let storage = &**context.model_dir;
    let place = storage.locate("");
    let mut discovery = Discovery::new(context.settings.pattern.as_ref(), context.scoring);
    let found = discovery.scan(storage)?.checkpoints;
    let Some(first) = found.values().next().cloned() else {
        if !context.has_waited && is_done(storage)? {
            bail!("{place} has DONE but no checkpoints; check --model_dir, or name them with --checkpoint_pattern");
        }
        return Ok(Detected::Nothing(format!("{place} has no {} and no checkpoints", names::RUN)));
    };
    if context.settings.pattern.is_none() && native::may_be_ours(storage, &first.file)? {
        let missing =
            format!("{place} has checkpoints like ours but no {} (--checkpoint scores one without it)", names::RUN);
        return Ok(Detected::Nothing(missing));
    }
    if !first.folder().is_empty() {
        std::thread::sleep(CONFIG_DELAY.saturating_sub(age(&first.file)));
    }
    Ok(Detected::Run(Box::new(open_run(context, discovery, found, &first.file.name)?)))
}

fn open_run(
    context: &RunContext,
    discovery: Discovery,
    found: BTreeMap<Step, FoundCheckpoint>,
    first_name: &str,
) -> Result<OpenedRun> {
    let RunContext { settings, scoring, .. } = *context;
    let config = ModelConfig::read(&**context.model_dir, first_name, &settings.preprocessing, scoring)?;
    let timeline = Timeline::new(settings, Kind::of(first_name), scoring)?;
    let seen = timeline.assign_steps(found);
    let hours = Hours::new(context, &seen)?;
    if context.outputs.clock == Clock::Train && config.native.is_none() {
        log::warn!(
            "hours are left empty: another trainer's checkpoints do not tell its downtime, which --clock train needs"
        );
    }
    let load_images = || config.validation(scoring, timeline.small_copies_up_to());
    let scorer = Scorer::new(scoring, context.compute, scoring.data.source.as_ref(), load_images)?;
    let method = Method {
        image_size: timeline.size_rule(config.sidecar.image_size),
        scored_by: scorer.scored_by(),
        steps_per_epoch: timeline.steps_per_epoch(),
        hours_from: Some(hours.counted_from()),
        ema_weights: settings.weight_set == Some(WeightSet::Ema),
    };
    let conditions = Conditions { run_id: hours.run_id(), data: scorer.data_id()?, method: Some(method) };
    let run = ForeignRun {
        storage: context.model_dir.clone(),
        weight_set: settings.weight_set,
        has_pattern: settings.pattern.is_some(),
        settle_time: context.settle_time,
        discovery,
        seen,
        timeline,
        hours,
        config,
        last_arrival: context.has_waited.then(WallTime::now),
        looks_finished: false,
    };
    // A run whose epochs cannot be told is refused before anything is written.
    if let Some(first) = run.seen.values().next()
        && run.config.native.is_none()
    {
        run.required_epoch(first)?;
    }
    Ok(OpenedRun { directory: Box::new(run), scorer, conditions, journal_steps_per_epoch: None })
}

/// A time in the future counts too, since the writer's clock may be ahead.
fn age(file: &Entry) -> Duration {
    WallTime::now().abs_diff(file.modified.into())
}

/// Whether there is a `DONE` that is not left from before the latest `START`.
fn is_done(storage: &dyn Storage) -> Result<bool> {
    let Some(done) = storage.stat(names::DONE)? else { return Ok(false) };
    Ok(hours::trusted_start(storage)?.is_none_or(|start| !hours::is_older_than(&done, start)))
}

impl ForeignRun {
    /// From the name and the flags, or else from Hugging Face's `trainer_state.json`.
    fn known_epoch(&self, found: &FoundCheckpoint) -> Result<Option<f64>> {
        match self.timeline.epoch(found) {
            Some(epoch) => Ok(Some(epoch)),
            None => sidecar::epoch(&*self.storage, found.folder()),
        }
    }

    /// `None` if the checkpoint is in our format, and so holds its epoch itself.
    fn required_epoch(&self, found: &FoundCheckpoint) -> Result<Option<f64>> {
        match self.known_epoch(found)? {
            None if self.config.native.is_none() => Err(self.unknown_epoch(found)),
            epoch => Ok(epoch),
        }
    }

    /// For scores without a row, where an unknown epoch does no harm.
    fn epoch_or_zero(&self, found: &FoundCheckpoint) -> f64 {
        self.known_epoch(found).ok().flatten().unwrap_or(0.0)
    }

    fn unknown_epoch(&self, found: &FoundCheckpoint) -> anyhow::Error {
        anyhow!(
            "the epoch of {} is not known; give --steps_per_epoch, or --num_train_images with --train_batch_size",
            self.storage.locate(&found.file.name)
        )
    }

    /// Whether the checkpoint before or after this one would get the same epoch.
    fn shares_its_epoch(&self, step: Step, found: &FoundCheckpoint) -> bool {
        let neighbours = [self.seen.range(..step).next_back(), self.seen.range(step.next()..).next()];
        neighbours.into_iter().flatten().any(|(_, other)| self.timeline.gives_same_epoch(found, other))
    }

    fn has_gone_quiet(&mut self, last_change: Option<WallTime>) -> bool {
        let times: Vec<WallTime> = self.seen.values().map(FoundCheckpoint::modified).collect();
        let longest_gap = times.windows(2).map(|pair| pair[1].duration_since(pair[0])).max().unwrap_or_default();
        let last_activity = times.into_iter().chain(last_change).chain(self.last_arrival).max();
        let quiet = last_activity.map_or(Duration::ZERO, WallTime::elapsed);
        let is_quiet = quiet > QUIET_TIME.max(longest_gap.saturating_mul(QUIET_GAPS));
        if is_quiet && !self.looks_finished {
            log::info!("the run looks finished: nothing has changed for {}", duration(quiet.as_secs_f64()));
        }
        self.looks_finished = is_quiet;
        is_quiet
    }

    /// Reads the JSON files beside a checkpoint. Beside fresh weights they may still be missing or half written.
    fn read_config(&self, found: &FoundCheckpoint) -> Result<(Sidecar, Option<f64>), CheckpointError> {
        let classify = |error: anyhow::Error| {
            if age(&found.file) < self.settle_time.max(CONFIG_DELAY) {
                CheckpointError::ConfigPending
            } else {
                CheckpointError::Unsuitable(format!("{error:#}"))
            }
        };
        let sidecar = self.config.matching_sidecar(&*self.storage, &found.file.name).map_err(classify)?;
        let epoch = self.required_epoch(found).map_err(classify)?;
        Ok((sidecar, epoch))
    }
}

impl RunDirectory for ForeignRun {
    fn list(&mut self) -> Result<Option<Listing>> {
        let is_done = is_done(&*self.storage)?;
        let scan = self.discovery.scan(&*self.storage)?;
        let has_become_ours = !self.has_pattern && RunFile::read_if_ours(&*self.storage)?.is_some();
        if has_become_ours || !scan.directory_exists || self.hours.start_has_changed(&*self.storage)? {
            return Ok(None);
        }
        let mut listed = self.timeline.assign_steps(scan.checkpoints);
        let leftovers = self.hours.remove_leftovers(&mut listed);
        self.discovery.log_passed_over(leftovers, "older than START, and left from an earlier run");

        let checkpoints = listed.iter().map(|(&step, found)| (step, found.file.clone())).collect();
        let newest = listed.values().next_back().filter(|found| !self.hours.is_before_start(&found.file));
        let has_last = newest.is_some_and(|found| self.timeline.is_last(found, self.epoch_or_zero(found)));
        if listed.keys().any(|step| !self.seen.contains_key(step)) {
            self.last_arrival = Some(WallTime::now());
        }
        self.seen.extend(listed);
        let is_over = is_done || has_last || self.has_gone_quiet(scan.last_change);
        let trainer = if is_over { TrainerState::Finished } else { TrainerState::Running };
        Ok(Some(Listing { trainer, newly_saved: Vec::new(), checkpoints }))
    }

    fn epoch(&self, step: Step) -> f64 {
        self.seen.get(&step).map_or(0.0, |found| self.epoch_or_zero(found))
    }

    fn image_size(&self, step: Step) -> usize {
        let by_flags =
            self.seen.get(&step).and_then(|found| self.timeline.image_size(found, self.epoch_or_zero(found)));
        by_flags.or(self.config.sidecar.image_size).unwrap_or(USUAL_IMAGE_SIZE)
    }

    fn open(&mut self, step: Step, file: &Entry) -> Result<(Checkpoint, RunProgress), CheckpointError> {
        let found = self.seen.get(&step).ok_or(CheckpointError::Gone)?;
        if self.shares_its_epoch(step, found) {
            return Err(CheckpointError::Fatal(self.unknown_epoch(found)));
        }
        let (sidecar, epoch) = self.read_config(found)?;
        let checkpoint = open(&*self.storage, &file.name, self.config.expected(&sidecar), self.weight_set)?;
        let saved = checkpoint.native.as_ref();
        let Some(epoch) = epoch.or(saved.map(|saved| saved.epoch)) else {
            return Err(CheckpointError::Fatal(self.unknown_epoch(found)));
        };
        let progress = RunProgress {
            epoch,
            image_size: self.timeline.image_size(found, epoch).unwrap_or_else(|| checkpoint.own_image_size(&sidecar)),
            run_start: self.hours.origin(),
            wall_hours: self.hours.of(&*self.storage, found, saved.map(|saved| saved.saved_at)),
            train_hours: saved.map(|saved| saved.train_hours()),
        };
        Ok((checkpoint, progress))
    }
}

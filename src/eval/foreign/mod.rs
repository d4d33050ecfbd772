//! A directory that another trainer writes, of which flags and file names have to tell the rest.

mod discovery;
mod events;
mod hours;
mod timeline;
pub mod treatment;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};

pub use discovery::Pattern;

use dawnwatch_storage::{Entry, SharedStorage, Storage};

use super::examiner::Examiner;
use super::reading::Read;
use super::source::{Arrival, LoadError, Loaded, Look, Source, Subject, TrainerState};
use super::{Job, Settings};
use crate::checkpoint::sidecar::{self, Sidecar};
use crate::checkpoint::{Kind, native};
use crate::compute::Compute;
use crate::config::{Interpolation, Overrides, RecipeName, WeightSet};
use crate::progress::duration;
use crate::run::run_file::RunFile;
use crate::run::score::Conditions;
use crate::run::{clock, names};
use discovery::{Discovery, Found};
use hours::Hours;
use timeline::Timeline;
use treatment::Treatment;

/// A run that has been quiet this long, and for this many of its longest gaps, looks finished.
const QUIET_SECS: f64 = 3600.0;
const QUIET_GAPS: f64 = 3.0;
/// How long after the weights a trainer may write the files that describe them.
const SIDECAR_SECS: f64 = 3.0;

/// What flags say of a run that does not describe itself.
#[derive(Clone, Default)]
pub struct Told {
    /// The names of the flags that were given.
    pub flags: Vec<String>,
    pub pattern: Option<Pattern>,
    pub weight_set: Option<WeightSet>,
    pub recipe: Option<RecipeName>,
    pub schedule: Overrides,
    pub steps_per_epoch: Option<u64>,
    pub train_images: Option<u64>,
    pub class_count: Option<usize>,
    pub start_time: Option<f64>,
    pub interpolation: Option<Interpolation>,
    pub crop_pct: Option<f64>,
    pub mean: Option<[f32; 3]>,
    pub std: Option<[f32; 3]>,
    pub ignore_saved_preprocessing: bool,
}

struct ForeignRun {
    storage: SharedStorage,
    settings: Settings,
    discovery: Discovery,
    /// Every checkpoint seen so far.
    found: BTreeMap<u64, Found>,
    timeline: Timeline,
    hours: Hours,
    treatment: Treatment,
    /// When this evaluator last saw a checkpoint arrive, which may have come with an old time.
    last_arrival: f64,
    looks_finished: bool,
}

fn age(file: &Entry) -> f64 {
    (clock::now() - file.modified).abs()
}

/// Whether there is a `DONE` that is not left from before the latest `START`.
fn is_done(storage: &dyn Storage) -> Result<bool> {
    let Some(done) = storage.stat(names::DONE)? else { return Ok(false) };
    Ok(hours::trusted_start(storage)?.is_none_or(|start| !hours::is_before(&done, start)))
}

pub fn open(job: Job, compute: &Compute, has_waited: bool) -> Result<Arrival> {
    let (storage, settings, place) = (job.model_dir, job.settings, job.model_dir.locate(""));
    let mut discovery = Discovery::new(settings);
    let found = discovery.list(&**storage)?.checkpoints;
    let Some(first) = found.values().next() else {
        if !has_waited && is_done(&**storage)? {
            bail!("{place} has DONE but no checkpoints; check --model_dir, or name them with --checkpoint_pattern");
        }
        return Ok(Arrival::Missing(format!("{place} has no {} and no checkpoints", names::RUN)));
    };
    if settings.told.pattern.is_none() && native::may_be_ours(&**storage, &first.file)? {
        let missing =
            format!("{place} has checkpoints like ours but no {} (--checkpoint scores one without it)", names::RUN);
        return Ok(Arrival::Missing(missing));
    }
    if !first.folder().is_empty() {
        std::thread::sleep(std::time::Duration::from_secs_f64((SIDECAR_SECS - age(&first.file)).max(0.0)));
    }
    let treatment = Treatment::of(&**storage, &first.file.name, settings)?;
    let timeline = Timeline::new(settings, Kind::of(&first.file.name))?;
    let found = timeline.by_step(found);
    let hours = Hours::new(job, &found)?;
    if settings.clock == clock::Clock::Train && treatment.native.is_none() {
        log::warn!(
            "hours are left empty: another trainer's checkpoints do not tell its downtime, which --clock train needs"
        );
    }
    let examiner = match &settings.command {
        Some(command) => Examiner::Command(command.on(settings.source.as_ref())?),
        None => Examiner::Images(Box::new(treatment.validation(settings, timeline.small_copies_up_to())?)),
    };
    let how = [timeline.describe(treatment.image_size), examiner.method(compute), hours.describe()];
    let ema = if settings.told.weight_set == Some(WeightSet::Ema) { ", EMA weights" } else { "" };
    let conditions =
        Conditions { run_id: hours.run_id(), data: examiner.fingerprint()?, preprocessing: how.join(", ") + ema };
    let (storage, settings) = (storage.clone(), settings.clone());
    let run = ForeignRun {
        storage,
        settings,
        discovery,
        found,
        timeline,
        hours,
        treatment,
        last_arrival: if has_waited { clock::now() } else { 0.0 },
        looks_finished: false,
    };
    run.check_epochs_are_known()?;
    Ok(Arrival::Ready(Box::new(Subject { source: Box::new(run), examiner, conditions, steps_per_epoch: None })))
}

impl ForeignRun {
    fn known_epoch(&self, found: &Found) -> Result<Option<f64>> {
        match self.timeline.epoch(found) {
            None => sidecar::epoch(&*self.storage, found.folder()),
            known => Ok(known),
        }
    }

    /// For records without a row, where an unknown epoch does no harm.
    fn epoch_of(&self, found: &Found) -> f64 {
        self.known_epoch(found).ok().flatten().unwrap_or(0.0)
    }

    fn unknown_epoch(&self, found: &Found) -> anyhow::Error {
        anyhow!(
            "the epoch of {} is not known; give --steps_per_epoch, or --num_train_images with --train_batch_size",
            self.storage.locate(&found.file.name)
        )
    }

    /// Before anything is written.
    fn check_epochs_are_known(&self) -> Result<()> {
        match self.found.values().next() {
            Some(first) if self.treatment.native.is_none() && self.known_epoch(first)?.is_none() => {
                bail!(self.unknown_epoch(first))
            }
            _ => Ok(()),
        }
    }

    fn has_gone_quiet(&mut self, last_change: f64) -> bool {
        let times: Vec<f64> = self.found.values().map(|found| found.file.modified).collect();
        let longest_gap = times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
        let quiet = clock::now() - times.iter().fold(last_change.max(self.last_arrival), |a, &b| a.max(b));
        let is_quiet = quiet > QUIET_SECS.max(QUIET_GAPS * longest_gap);
        if is_quiet && !self.looks_finished {
            log::info!("the run looks finished: nothing has changed for {}", duration(quiet));
        }
        self.looks_finished = is_quiet;
        is_quiet
    }

    /// The files beside fresh weights may be missing or half written, so faults in them can pass.
    fn describe(&self, found: &Found) -> Result<(Sidecar, Option<f64>), LoadError> {
        let described = self.treatment.sidecar_alike(&*self.storage, &found.file.name).and_then(|sidecar| {
            let epoch = self.known_epoch(found)?;
            if epoch.is_none() && self.treatment.native.is_none() {
                Err(self.unknown_epoch(found))
            } else {
                Ok((sidecar, epoch))
            }
        });
        described.map_err(|error| match error {
            _ if age(&found.file) < self.settings.policy.settle_secs.max(SIDECAR_SECS) => LoadError::Early,
            error => LoadError::Unsuitable(format!("{error:#}")),
        })
    }
}

impl Source for ForeignRun {
    fn look(&mut self) -> Result<Option<Look>> {
        let is_done = is_done(&*self.storage)?;
        let listing = self.discovery.list(&*self.storage)?;
        let is_ours_now = self.settings.told.pattern.is_none() && RunFile::read_if_ours(&*self.storage)?.is_some();
        if is_ours_now || !listing.exists || self.hours.start_has_changed(&*self.storage)? {
            return Ok(None);
        }
        let mut listed = self.timeline.by_step(listing.checkpoints);
        self.discovery
            .explain(self.hours.take_leftovers(&mut listed), "older than START, and left from an earlier run");
        let checkpoints = listed.iter().map(|(&step, found)| (step, found.file.clone())).collect();
        let newest = listed.values().next_back().filter(|found| !self.hours.is_before_start(&found.file));
        let has_last = newest.is_some_and(|found| self.timeline.is_last(found, self.epoch_of(found)));
        if listed.keys().any(|step| !self.found.contains_key(step)) {
            self.last_arrival = clock::now();
        }
        self.found.extend(listed);
        let is_over = is_done || has_last || self.has_gone_quiet(listing.last_change);
        let trainer = if is_over { TrainerState::Finished } else { TrainerState::Running };
        Ok(Some(Look { trainer, saved: Vec::new(), checkpoints }))
    }

    fn epoch(&self, step: u64) -> f64 {
        self.found.get(&step).map_or(0.0, |found| self.epoch_of(found))
    }

    fn image_size(&self, step: u64) -> usize {
        let planned = self.found.get(&step).and_then(|found| self.timeline.image_size(found, self.epoch_of(found)));
        planned.or(self.treatment.image_size).unwrap_or(treatment::USUAL_SIZE)
    }

    fn load(&mut self, step: u64, file: &Entry) -> Result<Loaded, LoadError> {
        let found = self.found.get(&step).ok_or(LoadError::Gone)?;
        let neighbours = [self.found.range(..step).next_back(), self.found.range(step + 1..).next()];
        if neighbours.into_iter().flatten().any(|(_, other)| self.timeline.confuses(found, other)) {
            return Err(LoadError::Fatal(self.unknown_epoch(found)));
        }
        let (sidecar, epoch) = self.describe(found)?;
        let read = Read::from_file(&*self.storage, &file.name, &sidecar, &self.settings)?;
        let epoch = epoch
            .or(read.native.as_ref().map(|saved| saved.epoch))
            .ok_or_else(|| LoadError::Fatal(self.unknown_epoch(found)))?;
        let wall_hours = self.hours.of(&*self.storage, found, read.native.as_ref().map(|saved| saved.saved_at));
        Ok(Loaded {
            epoch,
            image_size: self.timeline.image_size(found, epoch).unwrap_or_else(|| read.own_size(&sidecar)),
            started_at: self.hours.origin(),
            wall_hours,
            train_hours: read.native.as_ref().map(|saved| saved.train_seconds / 3600.0),
            read,
        })
    }
}

//! Following another trainer's run.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use dawnwatch_core::config::WeightSet;
use dawnwatch_core::progress::duration;
use dawnwatch_core::run::gaps::Gap;
use dawnwatch_core::run::names::DONE;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_runs::search::runs_below;
use dawnwatch_runs::trainers::{Epoch, Measured};
use dawnwatch_storage::{Entry, StorageHandle};

use super::discovery::{CONFIG_DELAY, State};
use super::events::Events;
use super::hold::is_replaced;
use super::hours::{DoneFile, Hours, done_file};
use super::model_config::ModelConfig;
use super::numbering::FoundCheckpoint;
use super::timeline::Timeline;
use super::tracker::{SharedTracker, Tracker};
use crate::error::CheckpointError;
use crate::open::{Checkpoint, open};
use crate::run_directory::interface::{LaterFile, Listing, RunDirectory, RunProgress, TrainerState};

/// A run looks finished once it has been quiet this long, and also for this many of its longest gaps.
pub const QUIET_TIME: Duration = Duration::from_secs(3600);
const QUIET_GAPS: u32 = 3;
/// Looking for a newer run takes at most 1/N of the time.
const SEARCH_RATIO: u32 = 400;

/// A run's checkpoints and records, which are needed before its scoring is settled.
pub struct RunFiles {
    pub storage: StorageHandle,
    pub tracker: SharedTracker,
    pub timeline: Timeline,
    pub config: ModelConfig,
    pub events: Events,
    /// When the trainer's process began, for a trainer that leaves no other trace of its start.
    pub script_start: Option<WallTime>,
    /// `--weights`.
    pub weight_set: Option<WeightSet>,
    pub is_opaque: bool,
    pub settle_time: Duration,
}

pub struct ForeignRun {
    pub files: RunFiles,
    pub hours: Hours,
    /// For checkpoints that have no size of their own.
    pub image_size: usize,
    pub has_pattern: bool,
    /// Whether the scores should equal the trainer's own.
    pub is_comparable: bool,
    /// Whether the evaluator exits without waiting for later checkpoints.
    pub is_once: bool,
    /// When the evaluator found the run, if it had to wait for it.
    pub appeared_at: Option<WallTime>,
    pub looks_finished: bool,
    /// The latest epoch that has been scored, or named as missing.
    pub accounted_epoch: f64,
    pub siblings: Option<Siblings>,
}

/// The directory in which the run was found as the newest.
pub struct Siblings {
    pub parent: StorageHandle,
    pub own_folder: String,
    pub next_search: Instant,
}

impl RunFiles {
    /// Whether the checkpoints are of any other network than a ResNet of ours.
    pub fn runs_graphs(&self) -> bool {
        (self.config.kind.is_graph() || self.config.network.is_some()) && !self.is_opaque
    }

    pub fn found(&self, step: Step) -> Option<FoundCheckpoint> {
        self.tracker.lock().seen().get(&step).cloned()
    }

    /// From the flags, else from its record or its name, else from the length that another checkpoint gives an epoch.
    pub fn epoch(&self, found: &FoundCheckpoint, tracker: &Tracker) -> Option<f64> {
        let by_others = || {
            let steps = tracker.seen().values().find_map(|other| other.sighting.content.facts.steps_per_epoch)?;
            Some(found.step?.0 as f64 / steps)
        };
        self.timeline.epoch(found).or_else(by_others)
    }

    pub fn unknown_epoch(&self, found: &FoundCheckpoint) -> anyhow::Error {
        anyhow!(
            "the epoch of {} is not known; give --steps_per_epoch, or --num_train_images with --train_batch_size",
            self.storage.locate(&found.sighting.file.name)
        )
    }

    /// Whether the run's record says that nothing follows this checkpoint. Flags that give its end come first.
    pub fn is_last(&self, found: &FoundCheckpoint, tracker: &Tracker) -> bool {
        let epoch = self.epoch(found, tracker).unwrap_or(0.0);
        self.timeline.is_last(found, epoch).unwrap_or_else(|| {
            let planned = self.config.description.planned_epochs;
            found.sighting.content.facts.ends_run || planned.is_some_and(|planned| epoch >= planned)
        })
    }

    /// How long nothing has changed, if that is long enough for the run to look finished.
    pub fn quiet_for(
        &self,
        last_activity: Option<WallTime>,
        start: Option<WallTime>,
        tracker: &Tracker,
    ) -> Option<Duration> {
        let saved = tracker.seen().values().map(|found| found.sighting.modified());
        // A run that plans more may be in an epoch as long as its first.
        let start = start.filter(|_| self.config.description.planned_epochs.is_some() && tracker.seen().len() == 1);
        let times: Vec<WallTime> = start.into_iter().chain(saved).collect();
        let longest_gap = times.windows(2).map(|pair| pair[1].duration_since(pair[0])).max().unwrap_or_default();
        let others = [last_activity, tracker.last_arrival(), self.events.last_change()];
        let quiet = times.into_iter().chain(others.into_iter().flatten()).max()?.elapsed();
        (quiet > QUIET_TIME.max(longest_gap.saturating_mul(QUIET_GAPS))).then_some(quiet)
    }

    pub fn refresh_events(&mut self) {
        if let Err(error) = self.events.refresh(&*self.storage) {
            log::warn!("{error:#}; TensorBoard events may be missed");
        }
    }

    /// The trainer's own accuracy at this step.
    pub fn measured(&self, step: Step, found: &FoundCheckpoint) -> Option<Measured> {
        let content = &found.sighting.content;
        let habits = content.trainer.habits();
        let in_events = || {
            let logged_step = found.step?.0.checked_sub(habits.event_lag).filter(|_| habits.logs_accuracy_as_events)?;
            self.events.measured_at(Step(logged_step))
        };
        // A best accuracy that has risen since the last epoch is this epoch's.
        let by_rise = || {
            let best = content.facts.best_top1?;
            let tracker = self.tracker.lock();
            let (_, before) = tracker.seen().range(..step).next_back()?;
            let is_last_epoch = before.epochs.map(|epochs| epochs + 1.0) == found.epochs;
            let has_risen = is_last_epoch && before.sighting.content.facts.best_top1? < best;
            has_risen.then(|| Measured { top1: best, loss: None, place: "the checkpoint's best accuracy".into() })
        };
        let logged = content.trainer.logged_accuracy(&content.facts, &*self.storage).or_else(in_events);
        logged.or(content.facts.measured.clone()).or_else(by_rise)
    }

    pub fn open(&self, step: Step, found: &FoundCheckpoint) -> Result<Checkpoint, CheckpointError> {
        let sighting = &found.sighting;
        if sighting.content.state == State::Undescribed {
            return Err(CheckpointError::ConfigPending);
        }
        let source = self.tracker.lock().source(step, self.is_opaque).ok_or(CheckpointError::Gone)?;
        // Beside fresh weights, the JSON files may still be missing or half written.
        let sidecar = self.config.matching_sidecar(&*source.storage, &source.name).map_err(|error| {
            match sighting.age() < self.settle_time.max(CONFIG_DELAY) {
                true => CheckpointError::ConfigPending,
                false => CheckpointError::Unsuitable(format!("{error:#}")),
            }
        })?;
        let checkpoint = open(&*source.storage, &source.name, self.config.expected(&sidecar), self.weight_set);
        if !source.is_held && is_replaced(&*self.storage, sighting).map_err(CheckpointError::StorageFailed)? {
            return Err(CheckpointError::Gone);
        }
        checkpoint
    }
}

impl ForeignRun {
    /// Whether the checkpoint before or after this one would get the same epoch.
    fn shares_its_epoch(&self, step: Step, found: &FoundCheckpoint, tracker: &Tracker) -> bool {
        let seen = tracker.seen();
        let neighbours = [seen.range(..step).next_back(), seen.range(step.next()..).next()];
        neighbours.into_iter().flatten().any(|(_, other)| self.files.timeline.gives_same_epoch(found, other))
    }

    /// Names the epochs before this one whose checkpoints were never seen.
    fn note_gap(&mut self, step: Step, epoch: f64) {
        let Some(interval) = self.files.config.description.save_interval else { return };
        let tracker = self.files.tracker.lock();
        let previous =
            tracker.seen().range(..step).next_back().and_then(|(_, found)| self.files.epoch(found, &tracker));
        if let Some(gap) = Gap::between(previous.unwrap_or(0.0).max(self.accounted_epoch), epoch, interval) {
            log::warn!(
                "no row for {gap}: the trainer saved no checkpoint there, or deleted it before the evaluator saw it"
            );
        }
        self.accounted_epoch = self.accounted_epoch.max(epoch);
    }

    /// `None` if the checkpoint is in our format, and so holds its epoch itself.
    fn required_epoch(&self, step: Step, found: &FoundCheckpoint) -> Result<Option<f64>, CheckpointError> {
        let tracker = self.files.tracker.lock();
        let unknown = || self.files.unknown_epoch(found);
        if self.shares_its_epoch(step, found, &tracker) {
            return Err(CheckpointError::Fatal(unknown()));
        }
        let content = &found.sighting.content;
        match self.files.epoch(found, &tracker) {
            Some(epoch) => Ok(Some(epoch)),
            None if self.files.config.native.is_some() || content.state != State::Whole => Ok(None),
            // A later checkpoint will tell the length of an epoch.
            None if content.facts.epoch == Some(Epoch::Unfinished) => match self.is_once || self.looks_finished {
                true => Err(CheckpointError::Fatal(unknown())),
                false => Err(CheckpointError::ConfigPending),
            },
            None => Err(CheckpointError::Unsuitable(format!("{:#}", unknown()))),
        }
    }
}

impl RunDirectory for ForeignRun {
    fn list(&mut self) -> Result<Option<Listing>> {
        let files = &mut self.files;
        let done_file = done_file(&*files.storage)?;
        let look = files.tracker.lock().look()?;
        let has_become_ours = !self.has_pattern && RunFile::read_if_ours(&*files.storage)?.is_some();
        if has_become_ours || !look.directory_exists || self.hours.start_has_changed(&*files.storage)? {
            return Ok(None);
        }
        files.events.expect_new_files();
        let last_activity = look.last_change.max(self.appeared_at);
        let start = Some(self.hours.start().time);
        if files.quiet_for(last_activity, start, &files.tracker.lock()).is_some() {
            // Events may be all that the trainer still writes.
            files.refresh_events();
        }

        let mut tracker = files.tracker.lock();
        let mut checkpoints = BTreeMap::new();
        for (step, found) in tracker.available() {
            let mut file = found.sighting.file.clone();
            // A command that failed because the trainer deleted its file must be run again, on the copy.
            if files.is_opaque && !tracker.is_present(step) {
                file.version = !file.version;
            }
            checkpoints.insert(step, file);
        }
        let leftovers = self.hours.remove_leftovers(&mut checkpoints);
        for (step, file) in &leftovers {
            tracker.release(*step, &[file.version, !file.version]);
        }
        let names = leftovers.into_iter().map(|(_, file)| file.name).collect();
        tracker.log_passed_over(names, "older than START, and left from an earlier run");

        let newest = checkpoints.iter().next_back().filter(|(_, file)| !self.hours.is_before_start(file));
        let final_step = newest.map(|(&step, _)| step).filter(|step| files.is_last(&tracker.seen()[step], &tracker));
        if done_file == DoneFile::OlderThanStart {
            tracker.log_passed_over(vec![DONE.into()], "older than START, so it does not end this run");
        }
        let is_done = done_file == DoneFile::Present;
        let quiet = if is_done { None } else { files.quiet_for(last_activity, start, &tracker) };
        if let Some(quiet) = quiet.filter(|_| !self.looks_finished && final_step.is_none()) {
            log::info!("the run looks finished: nothing has changed for {}", duration(quiet.as_secs_f64()));
        }
        let has_ended = look.is_complete && (is_done || quiet.is_some());
        let final_step = final_step.filter(|_| look.is_complete);
        self.looks_finished = has_ended || final_step.is_some();
        let trainer = if has_ended { TrainerState::Finished } else { TrainerState::Running };
        // Only the tracker's thread may have seen a checkpoint that it could not keep.
        let gone = tracker.take_arrivals().into_iter().filter(|step| !tracker.is_present(*step));
        Ok(Some(Listing { trainer, final_step, newly_saved: gone.collect(), checkpoints }))
    }

    fn epoch(&self, step: Step) -> f64 {
        let tracker = self.files.tracker.lock();
        tracker.seen().get(&step).and_then(|found| self.files.epoch(found, &tracker)).unwrap_or(0.0)
    }

    fn image_size(&self, step: Step) -> usize {
        let by_flags =
            self.files.found(step).and_then(|found| self.files.timeline.image_size(&found, self.epoch(step)));
        by_flags.unwrap_or(self.image_size)
    }

    fn open(&mut self, step: Step, _file: &Entry) -> Result<(Checkpoint, RunProgress), CheckpointError> {
        let found = self.files.found(step).ok_or(CheckpointError::Gone)?;
        let epoch = self.required_epoch(step, &found)?;
        let checkpoint = self.files.open(step, &found)?;
        let saved = checkpoint.native.as_ref();
        let Some(epoch) = epoch.or(saved.map(|saved| saved.epoch)) else {
            return Err(CheckpointError::Damaged(format!("{:#}", self.files.unknown_epoch(&found))));
        };
        self.note_gap(step, epoch);
        self.files.refresh_events();
        let files = &self.files;
        let measured = if self.is_comparable { files.measured(step, &found) } else { None };
        let tracker = files.tracker.lock();
        let last_step = tracker.seen().values().next_back().and_then(|last| last.step).unwrap_or(step);
        let facts = &found.sighting.content.facts;
        let progress = RunProgress {
            epoch,
            image_size: files
                .timeline
                .image_size(&found, epoch)
                .or(checkpoint.own_image_size())
                .or(facts.image_size)
                .unwrap_or(self.image_size),
            run_start: self.hours.start().time,
            wall_hours: self.hours.of(
                &found,
                saved.map(|saved| saved.saved_at).or(facts.saved_at),
                &files.events,
                last_step,
            ),
            train_hours: saved.map(|saved| saved.train_hours()),
            trainer_top1: measured.map(|measured| measured.top1),
            ends_run: files.is_last(&found, &tracker),
        };
        Ok((checkpoint, progress))
    }

    fn later_files(&self, step: Step) -> Option<Vec<LaterFile>> {
        let tracker = self.files.tracker.lock();
        let own = tracker.seen().get(&step)?.sighting.modified();
        let later = tracker.seen().range(step.next()..).map(|(&step, found)| LaterFile {
            is_older: found.sighting.modified() <= own,
            is_present: tracker.is_present(step),
        });
        Some(later.collect())
    }

    fn release(&mut self, step: Step, version: u64) {
        self.files.tracker.lock().release(step, &[version, !version]);
    }

    /// A run that has saved anything since the evaluator began is followed to its end.
    fn has_successor(&mut self) -> bool {
        let began = Instant::now();
        let is_active = self.appeared_at.or(self.files.tracker.lock().last_arrival()).is_some();
        let Some(siblings) = self.siblings.as_mut().filter(|siblings| !is_active && siblings.next_search <= began)
        else {
            return false;
        };
        let runs = runs_below(&*siblings.parent).unwrap_or_default();
        siblings.next_search = began + SEARCH_RATIO * began.elapsed();
        runs.first().is_some_and(|newest| newest.folder != siblings.own_folder)
    }
}

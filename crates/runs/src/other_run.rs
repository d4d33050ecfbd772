//! Following another trainer's run, once it is settled how that is read.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use dawnwatch_core::config::ImageSize;
use dawnwatch_core::progress::duration;
use dawnwatch_core::run::gaps::Gap;
use dawnwatch_core::run::lineage::LaterFile;
use dawnwatch_core::run::names::DONE;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::{Entry, StorageHandle, local_path};

use crate::directory::{Listing, Load, RunDirectory, RunProgress, TrainerState};
use crate::error::CheckpointError;
use crate::evidence::records::Records;
use crate::hours;
use crate::liveness::quiet_for;
use crate::resolve::schedule::unknown_epoch;
use crate::resolve::spec::Timeline;
use crate::trainers::interface::{Epoch, ReportedAccuracy};
use crate::watch::discovery::State;
use crate::watch::files::RunFiles;
use crate::watch::markers::{DoneFile, StartFile};
use crate::watch::numbering::NumberedFile;
use crate::watch::order::{Save, continued_by_second_trainer, is_timed_by_training};
use crate::watch::tracker::Tracker;

pub struct OtherRun {
    pub files: RunFiles,
    pub outputs: StorageHandle,
    /// Those of its first checkpoint.
    pub records: Records,
    pub timeline: Timeline,
    /// For checkpoints that have no size of their own.
    pub image_size: ImageSize,
    /// Whether the evaluator exits without waiting for later checkpoints.
    pub is_once: bool,
    /// When the evaluator found the run, if it had to wait for it.
    pub appeared_at: Option<WallTime>,
    /// The latest epoch that has been scored, or named as missing.
    pub accounted_epoch: f64,
    pub looks_finished: bool,
    pub has_warned_of_copy: bool,
    /// Whether the trainer has been seen to save safetensors or ONNX files.
    pub saves_export_formats: bool,
}

/// The version that a checkpoint is listed in once only its held copy is left. A command that failed because the trainer
/// deleted its file is then run again. This is its own inverse.
fn version_of_copy(version: u64) -> u64 {
    !version
}

impl OtherRun {
    fn epoch_of(&self, found: &NumberedFile, tracker: &Tracker) -> Option<f64> {
        self.timeline.schedule.epoch(found, tracker.seen())
    }

    fn unknown_epoch(&self, found: &NumberedFile) -> anyhow::Error {
        unknown_epoch(&self.files.storage.locate(&found.file.entry.name), found)
    }

    /// Whether the run's record says that nothing follows this checkpoint. Flags that give its end come first.
    fn is_last(&self, found: &NumberedFile, tracker: &Tracker) -> bool {
        let epoch = self.epoch_of(found, tracker).unwrap_or(0.0);
        let is_planned_end = self.records.run.planned_epochs.is_some_and(|planned| epoch >= planned);
        self.timeline.schedule.is_last(found, epoch).unwrap_or(found.file.facts.ends_run || is_planned_end)
    }

    /// How long nothing has changed, if that is long enough for the run to look finished.
    fn quiet_for(&self, last_activity: Option<WallTime>, tracker: &Tracker) -> Option<Duration> {
        let saved = tracker.seen().values().map(|found| found.file.modified());
        // A run that plans more may be in an epoch as long as its first.
        let counts_start = self.records.run.planned_epochs.is_some() && tracker.seen().len() == 1;
        let times: Vec<WallTime> = counts_start.then_some(self.timeline.start.time).into_iter().chain(saved).collect();
        let others = [last_activity, tracker.last_arrival(), self.files.events.last_change()];
        quiet_for(&times, others.into_iter().flatten().max())
    }

    fn is_replaced_by_another_run(&self) -> Result<bool> {
        let storage = &*self.files.storage;
        let start = self.timeline.start_file.map(|start| start.content);
        Ok((self.files.flags.pattern.is_none() && RunFile::read_if_ours(storage)?.is_some())
            || StartFile::read(storage)?.is_some_and(|now| Some(now.content) != start))
    }

    /// A bucket's are those of the uploads.
    fn has_times_of_saving(&self) -> bool {
        self.timeline.untrusted_because.is_none() && local_path(&*self.files.storage, "").is_some()
    }

    /// Without those that an earlier run left.
    fn checkpoints(&self, tracker: &mut Tracker) -> BTreeMap<Step, Entry> {
        let mut checkpoints = BTreeMap::new();
        for (step, found) in tracker.available() {
            let entry = found.file.entry.clone();
            let runs_on_copy = self.files.flags.has_command() && !tracker.is_present(step);
            let version = if runs_on_copy { version_of_copy(entry.version) } else { entry.version };
            checkpoints.insert(step, Entry { version, ..entry });
        }
        let leftovers = hours::remove_leftovers(&self.timeline, &mut checkpoints);
        for (step, file) in &leftovers {
            tracker.release(*step, &[file.version, version_of_copy(file.version)]);
        }
        let names = leftovers.into_iter().map(|(_, file)| file.name).collect();
        tracker.log_passed_over(names, "older than START, and left from an earlier run");
        checkpoints
    }

    /// Names the epochs before this one whose checkpoints were never seen.
    fn note_gap(&mut self, step: Step, epoch: f64) {
        let Some(interval) = self.records.run.save_interval else { return };
        let tracker = self.files.tracker.lock();
        let previous = tracker.seen().range(..step).next_back().and_then(|(_, found)| self.epoch_of(found, &tracker));
        if let Some(gap) = Gap::between(previous.unwrap_or(0.0).max(self.accounted_epoch), epoch, interval) {
            log::warn!(
                "no row for {gap}: the trainer saved no checkpoint there, or deleted it before the evaluator saw it"
            );
        }
        self.accounted_epoch = self.accounted_epoch.max(epoch);
    }

    /// `None` if the checkpoint is in our format, and so holds its epoch itself.
    fn required_epoch(&self, step: Step, found: &NumberedFile) -> Result<Option<f64>, CheckpointError> {
        let tracker = self.files.tracker.lock();
        let unknown = || self.unknown_epoch(found);
        let neighbours = [tracker.seen().range(..step).next_back(), tracker.seen().range(step.next()..).next()];
        if neighbours.into_iter().flatten().any(|(_, other)| self.timeline.schedule.gives_same_epoch(found, other)) {
            return Err(CheckpointError::Fatal(unknown()));
        }
        match self.epoch_of(found, &tracker) {
            Some(epoch) => Ok(Some(epoch)),
            None if self.records.is_native() || found.file.state != State::Whole => Ok(None),
            // A later checkpoint will tell the length of an epoch.
            None if found.file.facts.epoch == Some(Epoch::Unfinished) => match self.is_once || self.looks_finished {
                true => Err(CheckpointError::Fatal(unknown())),
                false => Err(CheckpointError::ConfigPending),
            },
            None => Err(CheckpointError::Unsuitable(format!("{:#}", unknown()))),
        }
    }

    /// `saved_at` is the time inside the checkpoint, if it has one.
    fn wall_hours(&mut self, step: Step, found: &NumberedFile, saved_at: Option<WallTime>) -> Option<f64> {
        let last_step = self.files.tracker.lock().seen().values().next_back().and_then(|last| last.step);
        let by_files = || hours::time_of(&self.timeline, found, &self.files.events, last_step.unwrap_or(step));
        let time = saved_at.or_else(by_files);
        if let Some(cause) = self.timeline.untrusted_because.filter(|_| time.is_none() && !self.has_warned_of_copy) {
            log::warn!("hours are left empty, because {cause}. Copy with `cp -a` or `rsync -a` to keep the times");
            self.has_warned_of_copy = true;
        }
        hours::since_start(&self.timeline, time?, &found.file.entry.name)
    }
}

impl RunDirectory for OtherRun {
    fn list(&mut self) -> Result<Option<Listing>> {
        if self.outputs.wait_out_deletions().is_err() {
            return Ok(None);
        }
        let identity = self.files.tracker.lock().identity().clone();
        let done_file = identity.done_file(&*self.files.storage)?;
        let scan = self.files.tracker.lock().rescan()?;
        if self.is_replaced_by_another_run()? || identity.is_superseded()? || !scan.directory_exists {
            return Ok(None);
        }
        let mut names = scan.files.iter().map(|file| &file.entry.name).chain(&scan.unrecognised);
        self.saves_export_formats |= names.any(|name| name.ends_with(".safetensors") || name.ends_with(".onnx"));
        self.files.events.expect_new_files();
        let last_activity = scan.last_change.max(self.appeared_at);
        if self.quiet_for(last_activity, &self.files.tracker.lock()).is_some() {
            // Events may be all that the trainer still writes.
            self.files.refresh_events();
        }

        let mut tracker = self.files.tracker.lock();
        let checkpoints = self.checkpoints(&mut tracker);
        let newest = checkpoints.iter().next_back().filter(|(_, file)| !hours::is_before_start(&self.timeline, file));
        let final_step = newest.map(|(&step, _)| step).filter(|step| self.is_last(&tracker.seen()[step], &tracker));
        if done_file == DoneFile::OlderThanStart {
            tracker.log_passed_over(vec![DONE.into()], "older than the run's start, so it does not end it");
        }
        let is_done = done_file == DoneFile::Present;
        let quiet = if is_done { None } else { self.quiet_for(last_activity, &tracker) };
        if let Some(quiet) = quiet.filter(|_| !self.looks_finished && final_step.is_none()) {
            log::info!("the run looks finished: nothing has changed for {}", duration(quiet.as_secs_f64()));
        }
        let has_ended = scan.is_complete && (is_done || quiet.is_some());
        let final_step = final_step.filter(|_| scan.is_complete);
        self.looks_finished = has_ended || final_step.is_some();
        let trainer = if has_ended { TrainerState::Finished } else { TrainerState::Running };
        // Only the tracker's thread may have seen a checkpoint that it could not keep.
        let gone = tracker.take_arrivals().into_iter().filter(|step| !tracker.is_present(*step));
        Ok(Some(Listing { trainer, final_step, newly_saved: gone.collect(), checkpoints }))
    }

    fn epoch(&self, step: Step) -> f64 {
        let tracker = self.files.tracker.lock();
        tracker.seen().get(&step).and_then(|found| self.epoch_of(found, &tracker)).unwrap_or(0.0)
    }

    fn image_size(&self, step: Step) -> ImageSize {
        let by_flags = self.files.found(step).and_then(|it| self.timeline.schedule.image_size(&it, self.epoch(step)));
        by_flags.unwrap_or(self.image_size)
    }

    fn read(&mut self, step: Step, _file: &Entry, load: Load) -> Result<RunProgress, CheckpointError> {
        let found = self.files.found(step).ok_or(CheckpointError::Gone)?;
        let epoch = self.required_epoch(step, &found)?;
        let header = self.files.read(step, &found, &self.records.sidecar, load)?;
        let native = header.native.as_ref();
        let Some(epoch) = epoch.or(native.map(|native| native.epoch)) else {
            return Err(CheckpointError::Damaged(format!("{:#}", self.unknown_epoch(&found))));
        };
        self.note_gap(step, epoch);
        self.files.refresh_events();
        let facts = &found.file.facts;
        let by_flags = self.timeline.schedule.image_size(&found, epoch);
        Ok(RunProgress {
            epoch,
            image_size: by_flags.or(header.image_size).or(facts.image_size).unwrap_or(self.image_size),
            run_start: self.timeline.start.time,
            wall_hours: self.wall_hours(step, &found, native.map(|native| native.saved_at).or(facts.saved_at)),
            train_hours: native.map(|native| native.train_hours()),
            reported: self.files.reported_accuracy(step, &found),
            trainer_metrics: self.files.trainer_metrics(&found),
            ends_run: self.is_last(&found, &self.files.tracker.lock()),
        })
    }

    fn later_files(&self, step: Step) -> Option<Vec<LaterFile>> {
        let tracker = self.files.tracker.lock();
        let own = &tracker.seen().get(&step)?.file;
        let all = tracker.seen().values().map(|found| &found.file.entry);
        let is_trained = LazyCell::new(|| self.has_times_of_saving() && is_timed_by_training(&own.entry, all));
        let later = tracker.seen().range(step.next()..).map(|(&step, found)| LaterFile {
            is_older: found.file.modified() <= own.modified(),
            is_left_behind: found.file.modified() < own.modified() && *is_trained,
            is_present: tracker.is_present(step),
        });
        Some(later.collect())
    }

    fn validated(&mut self, most: usize) -> Vec<(Step, ReportedAccuracy)> {
        let tracker = self.files.tracker.lock();
        let mut whole = tracker.available().into_iter().filter(|(_, found)| found.file.state == State::Whole);
        let chosen = whole.next().into_iter().chain(whole.rev()).take(most);
        let chosen: BTreeMap<_, _> = chosen.map(|(step, found)| (step, found.clone())).collect();
        drop(tracker);
        self.files.refresh_events();
        chosen.iter().filter_map(|(&step, found)| Some((step, self.files.reported_accuracy(step, found)?))).collect()
    }

    fn peek(&mut self, step: Step, load: Load) -> Result<Option<ImageSize>, CheckpointError> {
        let found = self.files.found(step).ok_or(CheckpointError::Gone)?;
        let header = self.files.read(step, &found, &self.records.sidecar, load)?;
        let by_flags = self.timeline.schedule.image_size(&found, self.epoch(step));
        Ok(by_flags.or(header.image_size).or(found.file.facts.image_size))
    }

    fn set_image_size(&mut self, size: ImageSize) {
        self.image_size = size;
    }

    fn release(&mut self, step: Step, version: u64) {
        self.files.tracker.lock().release(step, &[version, version_of_copy(version)]);
    }

    fn begin_again(&mut self, step: Step) -> Result<bool> {
        let tracker = self.files.tracker.lock();
        let Some((_, first)) = tracker.seen().first_key_value().filter(|(first, _)| **first == step) else {
            return Ok(false);
        };
        let is_new = tracker.identity().begin_again(first.file.modified())?;
        if is_new {
            log::warn!(
                "{} was saved after later ones, with none to resume from: a new run has begun",
                first.file.entry.name
            );
        }
        Ok(is_new)
    }

    fn ensure_one_trainer(&self, step: Step, is_abandoned: &dyn Fn(Step) -> bool) -> Result<()> {
        let tracker = self.files.tracker.lock();
        let Some(new) = tracker.seen().get(&step).filter(|_| self.has_times_of_saving()) else { return Ok(()) };
        let save = |(&step, found): (&Step, &NumberedFile)| Save {
            step,
            time: found.file.modified(),
            is_abandoned: is_abandoned(step) || hours::is_before_start(&self.timeline, &found.file.entry),
        };
        let earlier = tracker.of_earlier_run().iter().map(|(&step, &time)| Save { step, time, is_abandoned: true });
        if let Some(ahead) =
            continued_by_second_trainer(save((&step, new)), tracker.seen().iter().map(save).chain(earlier))
        {
            bail!(
                "two trainers are writing to {}: {} follows on from step {ahead}, while another trainer has gone back to \
                 before that. Give each a folder of its own, and move this checkpoint and its successors out",
                self.files.storage.locate(""),
                new.file.entry.name
            );
        }
        Ok(())
    }

    fn may_claim_exports(&self) -> bool {
        self.saves_export_formats && !self.records.trainer.conventions().signs_its_records
    }
}

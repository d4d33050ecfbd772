//! Hours for checkpoints that carry no time. They come from modification times, or from TensorBoard's events.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::config::Sourced;
use dawnwatch_core::progress::duration;
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::run::conditions::HoursFrom;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::{clock, names};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_runs::trainers::{Habits, StartTrace};
use dawnwatch_storage::{Entry, Storage};

use super::earlier::Earlier;
use super::events::Events;
use super::numbering::FoundCheckpoint;
use super::start::{Start, first_written};
use crate::run_directory::interface::RunContext;

/// How far `START`'s modification time may lie from its content in a directory that was not copied.
const START_TOLERANCE: Duration = Duration::from_secs(2);
/// How far another host's clock may be ahead without anything being wrong.
const USUAL_CLOCK_SKEW: Duration = Duration::from_secs(60);
/// A copy takes at most this long to get from one file to the next, besides the time for the bytes.
const COPY_OVERHEAD: Duration = Duration::from_millis(20);
const SLOWEST_COPY_BYTES_PER_SECOND: f64 = 100e6;
/// Checkpoints that are further apart than this are taken to have been trained, whatever their size.
const LONGEST_COPY_GAP: Duration = Duration::from_millis(500);
/// A file that was modified later than this after its step's event has been copied since.
const LONGEST_SAVE: Duration = Duration::from_secs(600);
/// File systems' clocks tick coarsely, so a file can seem this much older than it is.
const CLOCK_TICK: Duration = Duration::from_millis(50);

pub struct Hours {
    /// What `START` holds.
    start_file: Option<WallTime>,
    /// What hours count from.
    start: Start,
    /// Why modification times cannot be used, if they cannot.
    untrusted_because: Option<&'static str>,
    has_warned: bool,
    /// Whether the evaluator's outputs show that the directory has held another run.
    is_directory_reused: bool,
    event_lag: u64,
}

struct StartFile {
    content: WallTime,
    modified: WallTime,
}

/// `None` also while the file is empty, as it is for a moment when it is written in place.
fn read_start(storage: &dyn Storage) -> Result<Option<StartFile>> {
    let Some(file) = storage.stat(names::START)?.filter(|file| file.size > 0) else { return Ok(None) };
    Ok(clock::read_start(storage)?.map(|content| StartFile { content, modified: file.modified.into() }))
}

/// What `START` holds, if modification times can be compared with it.
fn trusted_start(storage: &dyn Storage) -> Result<Option<WallTime>> {
    let start = read_start(storage)?.filter(|start| start.content.abs_diff(start.modified) <= START_TOLERANCE);
    Ok(start.map(|start| start.content))
}

/// No run has begun at a time in the future, so that tells nothing of a file.
fn is_older_than(file: &Entry, start: WallTime) -> bool {
    start.duration_since(file.modified.into()) > START_TOLERANCE && !is_in_the_future(start)
}

fn is_in_the_future(time: WallTime) -> bool {
    time.duration_since(WallTime::now()) > USUAL_CLOCK_SKEW
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DoneFile {
    Absent,
    /// It is left from an earlier run.
    OlderThanStart,
    Present,
}

pub fn done_file(storage: &dyn Storage) -> Result<DoneFile> {
    let Some(done) = storage.stat(names::DONE)? else { return Ok(DoneFile::Absent) };
    let is_left_over = trusted_start(storage)?.is_some_and(|start| is_older_than(&done, start));
    Ok(if is_left_over { DoneFile::OlderThanStart } else { DoneFile::Present })
}

pub fn is_done(storage: &dyn Storage) -> Result<bool> {
    Ok(done_file(storage)? == DoneFile::Present)
}

/// Which run the scores are of, and what its hours count from. Scores store the id, so its form must not change.
pub fn identity(context: &RunContext) -> Result<(String, HoursFrom)> {
    let start = read_start(&**context.model_dir)?.map(|start| start.content);
    let run_id = match (start, context.found_in.filter(|_| context.has_own_output_dir)) {
        (Some(start), _) => format!("START {start}"),
        // The runs below one directory take turns in the same `--output_dir`.
        (None, Some(found)) => format!("without START, in {}", found.folder),
        (None, None) => "without START".to_owned(),
    };
    let by_files = if start.is_some() { HoursFrom::StartFile } else { HoursFrom::FirstTrace };
    Ok((run_id, context.settings.start_time.map_or(by_files, HoursFrom::Given)))
}

fn has_held_another_run(outputs: &dyn Storage, names: &EvalNames, run_id: &str) -> Result<bool> {
    let is_of_another_run = |score: Score| score.conditions.run_id != run_id;
    if let Some(&step) = Score::steps(outputs, names)?.first()
        && Score::read(outputs, names, step)?.is_some_and(is_of_another_run)
    {
        return Ok(true);
    }
    let set_aside = format!("{}.kept-", names.folder());
    Ok(outputs.list("")?.unwrap_or_default().iter().any(|entry| entry.name.starts_with(&set_aside)))
}

/// The start of the earlier rows. The file that it was taken from may be gone.
fn stored_start(earlier: &Earlier) -> Option<Start> {
    let time = earlier
        .last
        .started_at
        .filter(|_| earlier.method().and_then(|method| method.hours_from) == Some(HoursFrom::FirstTrace))?;
    let statement = earlier.basis().and_then(|basis| Some((basis, basis.statement(Topic::Clock)?)));
    Some(match statement {
        Some((basis, statement)) => {
            let explanation = Sourced { value: statement.value.clone(), origin: statement.origin.clone() };
            Start { time, explanation, is_known: basis.is_start_known }
        }
        None if earlier.first.wall_hours == Some(0.0) => Start::at_first_checkpoint(time),
        None => Start::recorded(time, "the earlier rows"),
    })
}

/// Whether each file follows the last as fast as a copy would have written it.
fn are_all_at_once(files: &[&Entry]) -> bool {
    let is_copy_gap = |pair: &[&Entry]| {
        let for_bytes = Duration::from_secs_f64(pair[1].size as f64 / SLOWEST_COPY_BYTES_PER_SECOND);
        let gap = WallTime::from(pair[1].modified).duration_since(pair[0].modified.into());
        gap < (COPY_OVERHEAD + for_bytes).min(LONGEST_COPY_GAP)
    };
    files.len() > 1 && files.windows(2).all(is_copy_gap)
}

impl Hours {
    /// `earlier` are the rows whose start must be kept.
    pub fn new(
        context: &RunContext,
        checkpoints: &BTreeMap<Step, FoundCheckpoint>,
        habits: Habits,
        script_start: Option<WallTime>,
        events: &Events,
        earlier: Option<&Earlier>,
    ) -> Result<Self> {
        let storage = &**context.model_dir;
        let given_start = context.settings.start_time;
        let start_file = read_start(storage)?.map(|start| start.content);
        let files: Vec<&Entry> = checkpoints.values().map(|found| &found.sighting.file).collect();
        let first_saved = files.iter().map(|file| WallTime::from(file.modified)).min().unwrap_or_else(WallTime::now);
        // A copy would have written the trainer's first file along with the rest.
        let has_older_record = match habits.start {
            StartTrace::File(name) => {
                first_written(storage, name).is_some_and(|time| first_saved.duration_since(time) > START_TOLERANCE)
            }
            _ => false,
        };
        let looks_copied = are_all_at_once(&files) && given_start.is_none() && !has_older_record;
        // A rollback leaves files out of order too. One that has kept its time since it was scored rules out a copy.
        let is_as_scored = earlier.is_some_and(|Earlier { last, .. }| {
            let version = checkpoints.get(&last.step).map(|found| found.sighting.file.version);
            last.wall_hours.is_some() && version.is_some() && version == last.file_version
        });
        let untrusted_because = match start_file {
            Some(_) if trusted_start(storage)?.is_none() => Some(
                "START was modified at another time than it holds, as after a plain copy (if it was only written \
                 late, run `touch -d @$(cat START) START`)",
            ),
            None if !is_as_scored && (looks_copied || !files.is_sorted_by_key(|file| file.modified)) => {
                Some("the checkpoints were modified out of order or all at once, as after a plain copy")
            }
            _ => None,
        };
        let stated = given_start.map(Start::given).or(start_file.map(|time| Start::recorded(time, names::START)));
        if let Some(start) = start_file.filter(|&start| is_in_the_future(start)) {
            log::warn!(
                "{} is {} in the future, so checkpoints from before then get no hours. Correct it and the trainer's clock, \
                 or give --start_time",
                storage.locate(names::START),
                duration(start.duration_since(WallTime::now()).as_secs_f64())
            );
        }
        let touched_at =
            storage.stat(names::START)?.filter(|file| file.size == 0).map(|file| WallTime::from(file.modified));
        let touched = touched_at
            .filter(|&time| time <= first_saved)
            .map(|time| Start::recorded(time, "the time of the empty START"));
        let start = stated.or(earlier.and_then(stored_start)).or(touched);
        let (run_id, _) = identity(context)?;
        Ok(Self {
            start_file,
            start: start
                .unwrap_or_else(|| Start::infer(storage, habits.start, script_start, events.first_time(), first_saved)),
            untrusted_because,
            has_warned: false,
            is_directory_reused: has_held_another_run(&**context.output_dir, &context.outputs.names, &run_id)?,
            event_lag: habits.event_lag,
        })
    }

    pub fn is_before_start(&self, file: &Entry) -> bool {
        self.untrusted_because.is_none() && self.start_file.is_some_and(|start| is_older_than(file, start))
    }

    /// Takes out the checkpoints that an earlier run left. Being older than `START` is not enough, since `START` may
    /// have been added later.
    pub fn remove_leftovers(&self, checkpoints: &mut BTreeMap<Step, Entry>) -> Vec<(Step, Entry)> {
        let first_new = checkpoints.iter().find(|(_, file)| !self.is_before_start(file)).map(|(&step, _)| step);
        let is_leftover = |step: &Step, file: &mut Entry| {
            let follows_a_newer_file = first_new.is_some_and(|first| first < *step);
            self.is_before_start(file) && (self.is_directory_reused || follows_a_newer_file)
        };
        checkpoints.extract_if(.., is_leftover).collect()
    }

    pub fn start(&self) -> &Start {
        &self.start
    }

    pub fn start_has_changed(&self, storage: &dyn Storage) -> Result<bool> {
        Ok(read_start(storage)?.is_some_and(|start| Some(start.content) != self.start_file))
    }

    /// `saved_at` is the time inside the checkpoint, if it has one. `last_step` is that of the run's last checkpoint.
    pub fn of(
        &mut self,
        found: &FoundCheckpoint,
        saved_at: Option<WallTime>,
        events: &Events,
        last_step: Step,
    ) -> Option<f64> {
        let modified = self.untrusted_because.is_none().then(|| found.sighting.modified());
        let logged_step = found.step.and_then(|step| step.0.checked_sub(self.event_lag)).map(Step);
        let latest = modified.map(|time| time.plus_hours(START_TOLERANCE.as_secs_f64() / 3600.0));
        let logged = logged_step.and_then(|step| events.time_of(step, last_step, latest));
        // An event comes before the validation and the save, so the file's own time is the better one if it is near.
        let is_near = |modified: &WallTime| logged.is_none_or(|logged| modified.duration_since(logged) < LONGEST_SAVE);
        let Some(time) = saved_at.or(modified.filter(is_near)).or(logged) else {
            self.warn_of_copy();
            return None;
        };
        if self.start.time.duration_since(time) > CLOCK_TICK {
            log::warn!("{} was saved before the run's start, so its hours are left empty", found.sighting.file.name);
            return None;
        }
        Some(time.hours_since(self.start.time).unwrap_or(0.0))
    }

    fn warn_of_copy(&mut self) {
        if let Some(cause) = self.untrusted_because.filter(|_| !self.has_warned) {
            log::warn!("hours are left empty, because {cause}. Copy with `cp -a` or `rsync -a` to keep the times");
            self.has_warned = true;
        }
    }
}

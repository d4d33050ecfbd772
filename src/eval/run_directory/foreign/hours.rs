//! Hours for checkpoints that carry no time. They come from TensorBoard's events, or from modification times.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};

use super::discovery::FoundCheckpoint;
use super::events::Events;
use crate::eval::run_directory::interface::RunContext;
use crate::run::conditions::HoursFrom;
use crate::run::names::EvalNames;
use crate::run::score::Score;
use crate::run::{clock, names};
use crate::units::{Step, WallTime};

/// How far `START`'s modification time may lie from its content in a directory that was not copied.
const START_TOLERANCE: Duration = Duration::from_secs(2);
/// Checkpoints that follow each other faster than this were copied, not trained.
const SHORTEST_GAP: Duration = Duration::from_millis(500);
/// File systems' clocks tick coarsely, so a file can seem this much older than it is.
const CLOCK_TICK: Duration = Duration::from_millis(50);

pub struct Hours {
    /// What `START` holds.
    start: Option<WallTime>,
    /// What hours count from.
    origin: WallTime,
    /// Whether `--start_time` gave the origin.
    is_origin_given: bool,
    /// Why modification times cannot be used, if they cannot.
    untrusted_because: Option<&'static str>,
    has_warned: bool,
    /// Whether the evaluator's outputs show that the directory has held another run.
    is_directory_reused: bool,
    events: Events,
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
pub fn trusted_start(storage: &dyn Storage) -> Result<Option<WallTime>> {
    let start = read_start(storage)?.filter(|start| start.content.abs_diff(start.modified) <= START_TOLERANCE);
    Ok(start.map(|start| start.content))
}

pub fn is_older_than(file: &Entry, start: WallTime) -> bool {
    start.duration_since(file.modified.into()) > START_TOLERANCE
}

/// Scores store this, so its form must not change.
fn run_id(start: Option<WallTime>) -> String {
    match start {
        Some(start) => format!("START {start}"),
        None => "without START".to_owned(),
    }
}

fn has_held_another_run(outputs: &dyn Storage, names: &EvalNames, run_id: &str) -> Result<bool> {
    if let Some(&step) = Score::steps(outputs, names)?.first()
        && Score::read(outputs, names, step)?.is_some_and(|score| score.conditions.run_id != run_id)
    {
        return Ok(true);
    }
    let set_aside = format!("{}.kept-", names.folder());
    Ok(outputs.list("")?.unwrap_or_default().iter().any(|entry| entry.name.starts_with(&set_aside)))
}

/// The origin of the earlier rows of a run without `START`. The file that it was taken from may be gone.
fn stored_origin(outputs: &dyn Storage, names: &EvalNames) -> Result<Option<WallTime>> {
    for step in Score::steps(outputs, names)? {
        if let Some(score) = Score::read(outputs, names, step)?
            && score.conditions.run_id == run_id(None)
            && score.started_at.is_some()
        {
            return Ok(score.started_at);
        }
    }
    Ok(None)
}

/// For a run without `START` and `--start_time`.
fn infer_origin(context: &RunContext, events: &mut Events, saved_times: &[WallTime]) -> Result<WallTime> {
    events.refresh(&**context.model_dir)?;
    let (origin, source) = if let Some(origin) = stored_origin(&**context.output_dir, &context.outputs.names)? {
        (origin, "as in the earlier rows")
    } else if let Some(origin) = events.first_time() {
        (origin, "the first TensorBoard event")
    } else {
        let first_saved = saved_times.iter().copied().min().unwrap_or_else(WallTime::now);
        (first_saved, "when the first checkpoint was saved")
    };
    let time = chrono::DateTime::from_timestamp(origin.unix_seconds() as i64, 0).unwrap_or_default();
    log::warn!("there is no START, so hours are measured from {time}, {source}; --start_time sets another time");
    Ok(origin)
}

impl Hours {
    pub fn new(context: &RunContext, checkpoints: &BTreeMap<Step, FoundCheckpoint>) -> Result<Self> {
        let storage = &**context.model_dir;
        let given_origin = context.settings.start_time;
        let start = read_start(storage)?.map(|start| start.content);
        let times: Vec<WallTime> = checkpoints.values().map(FoundCheckpoint::modified).collect();
        let are_all_at_once =
            times.len() > 1 && times.windows(2).all(|pair| pair[1].duration_since(pair[0]) < SHORTEST_GAP);
        let untrusted_because = match start {
            Some(_) if trusted_start(storage)?.is_none() => Some(
                "START was modified at another time than it holds, as after a plain copy (if it was only written \
                 late, run `touch -d @$(cat START) START`)",
            ),
            None if !times.is_sorted() || (are_all_at_once && given_origin.is_none()) => {
                Some("the checkpoints were modified out of order or all at once, as after a plain copy")
            }
            _ => None,
        };
        let mut events = Events::default();
        let origin = match given_origin.or(start) {
            Some(origin) => origin,
            None => infer_origin(context, &mut events, &times)?,
        };
        Ok(Self {
            start,
            origin,
            is_origin_given: given_origin.is_some(),
            untrusted_because,
            has_warned: false,
            is_directory_reused: has_held_another_run(&**context.output_dir, &context.outputs.names, &run_id(start))?,
            events,
        })
    }

    pub fn is_before_start(&self, file: &Entry) -> bool {
        self.untrusted_because.is_none() && self.start.is_some_and(|start| is_older_than(file, start))
    }

    /// Takes out the checkpoints that an earlier run left, and returns their names. Being older than `START` is not
    /// enough, since `START` may have been added later.
    pub fn remove_leftovers(&self, checkpoints: &mut BTreeMap<Step, FoundCheckpoint>) -> Vec<String> {
        let first_new = checkpoints.iter().find(|(_, found)| !self.is_before_start(&found.file)).map(|(&step, _)| step);
        let is_leftover = |step: &Step, found: &mut FoundCheckpoint| {
            let follows_a_newer_file = first_new.is_some_and(|first| first < *step);
            self.is_before_start(&found.file) && (self.is_directory_reused || follows_a_newer_file)
        };
        checkpoints.extract_if(.., is_leftover).map(|(_, found)| found.file.name).collect()
    }

    pub fn origin(&self) -> WallTime {
        self.origin
    }

    pub fn run_id(&self) -> String {
        run_id(self.start)
    }

    pub fn counted_from(&self) -> HoursFrom {
        if self.is_origin_given {
            HoursFrom::Given(self.origin)
        } else if self.start.is_some() {
            HoursFrom::StartFile
        } else {
            HoursFrom::FirstTrace
        }
    }

    pub fn start_has_changed(&self, storage: &dyn Storage) -> Result<bool> {
        Ok(read_start(storage)?.is_some_and(|start| Some(start.content) != self.start))
    }

    /// `saved_at` is the time inside the checkpoint, if it has one.
    pub fn of(&mut self, storage: &dyn Storage, found: &FoundCheckpoint, saved_at: Option<WallTime>) -> Option<f64> {
        if let Err(error) = self.events.refresh(storage) {
            log::warn!("{error:#}; TensorBoard events may be missed");
        }
        let logged_at = found.step.and_then(|step| self.events.time_of(step));
        let time = match saved_at.or(logged_at) {
            Some(time) => time,
            None => self.trusted_modification_time(found)?,
        };
        if self.origin.duration_since(time) > CLOCK_TICK {
            log::warn!("{} was saved before the run's start, so its hours are left empty", found.file.name);
            return None;
        }
        Some(time.hours_since(self.origin).unwrap_or(0.0))
    }

    fn trusted_modification_time(&mut self, found: &FoundCheckpoint) -> Option<WallTime> {
        let Some(cause) = self.untrusted_because else { return Some(found.modified()) };
        if !self.has_warned {
            log::warn!("hours are left empty, because {cause}. Copy with `cp -a` or `rsync -a` to keep the times");
            self.has_warned = true;
        }
        None
    }
}

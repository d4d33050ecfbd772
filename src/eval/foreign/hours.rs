//! Hours for checkpoints that carry no time.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};

use super::discovery::Found;
use super::events::Events;
use crate::eval::Job;
use crate::run::score::Score;
use crate::run::{clock, names};

/// How far `START`'s modification time may lie from its content in a directory that was not copied.
const START_TOLERANCE_SECS: f64 = 2.0;

/// Checkpoints that follow each other faster than this were copied, not trained.
const SHORTEST_GAP_SECS: f64 = 0.5;

pub struct Hours {
    /// What `START` holds.
    start: Option<f64>,
    origin: f64,
    is_given: bool,
    /// Why modification times say nothing of the run.
    distrust: Option<&'static str>,
    has_explained: bool,
    /// Whether the outputs show that the directory has held another run.
    is_reused: bool,
    events: Events,
}

/// `None` also while it is empty, as it is for a moment when written in place.
fn read_start(storage: &dyn Storage) -> Result<Option<(f64, f64)>> {
    let Some(file) = storage.stat(names::START)?.filter(|file| file.size > 0) else { return Ok(None) };
    Ok(clock::read_start(storage)?.map(|start| (start, file.modified)))
}

/// What `START` holds, if modification times can be compared with it.
pub fn trusted_start(storage: &dyn Storage) -> Result<Option<f64>> {
    let agrees = |(start, modified): &(f64, f64)| (modified - start).abs() <= START_TOLERANCE_SECS;
    Ok(read_start(storage)?.filter(agrees).map(|(start, _)| start))
}

pub fn is_before(file: &Entry, start: f64) -> bool {
    file.modified < start - START_TOLERANCE_SECS
}

fn has_held_another_run(job: Job, start: Option<f64>) -> Result<bool> {
    let (outputs, evaluation) = (&**job.output_dir, &job.settings.evaluation);
    let kept = format!("{}.kept-", evaluation.folder());
    let scores = outputs.list(&evaluation.scores_folder())?.unwrap_or_default();
    let any_score = scores
        .iter()
        .find_map(|entry| names::score_step(&entry.name))
        .map(|step| Score::read(outputs, evaluation, step));
    Ok(any_score.transpose()?.flatten().is_some_and(|score| score.conditions.run_id != run_id(start))
        || outputs.list("")?.unwrap_or_default().iter().any(|entry| entry.name.starts_with(&kept)))
}

/// The origin that earlier rows have, since what it was taken from may be gone.
fn on_record(job: Job) -> Result<Option<f64>> {
    let evaluation = &job.settings.evaluation;
    let entries = job.output_dir.list(&evaluation.scores_folder())?.unwrap_or_default();
    for step in entries.iter().filter_map(|entry| names::score_step(&entry.name)) {
        let score =
            Score::read(&**job.output_dir, evaluation, step)?.filter(|score| score.conditions.run_id == run_id(None));
        if let Some(origin) = score.and_then(|score| score.started_at) {
            return Ok(Some(origin));
        }
    }
    Ok(None)
}

fn run_id(start: Option<f64>) -> String {
    start.map_or("without START".to_owned(), |start| format!("START {start}"))
}

impl Hours {
    pub fn new(job: Job, found: &BTreeMap<u64, Found>) -> Result<Self> {
        let (storage, given, mut events) = (&**job.model_dir, job.settings.told.start_time, Events::default());
        let times: Vec<f64> = found.values().map(|found| found.file.modified).collect();
        let start = read_start(storage)?.map(|(start, _)| start);
        let are_back_to_back = times.len() > 1 && times.windows(2).all(|pair| pair[1] - pair[0] < SHORTEST_GAP_SECS);
        let distrust = match start {
            Some(_) if trusted_start(storage)?.is_none() => Some(
                "START was modified at another time than it holds, as after a plain copy (if it was only written \
                 late, run `touch -d @$(cat START) START`)",
            ),
            None if !times.is_sorted() || (are_back_to_back && given.is_none()) => {
                Some("the checkpoints were modified out of order or all at once, as after a plain copy")
            }
            _ => None,
        };
        let origin = match given.or(start) {
            Some(origin) => origin,
            None => {
                events.refresh(storage)?;
                let (origin, source) = match (on_record(job)?, events.first_time()) {
                    (Some(origin), _) => (origin, "as in the earlier rows"),
                    (None, Some(origin)) => (origin, "the first TensorBoard event"),
                    (None, None) => {
                        (times.iter().copied().fold(f64::INFINITY, f64::min), "when the first checkpoint was saved")
                    }
                };
                let time = chrono::DateTime::from_timestamp(origin as i64, 0).unwrap_or_default();
                log::warn!(
                    "there is no START, so hours are measured from {time}, {source}; --start_time sets another time"
                );
                origin
            }
        };
        let is_reused = has_held_another_run(job, start)?;
        Ok(Self { is_reused, start, origin, is_given: given.is_some(), distrust, has_explained: false, events })
    }

    pub fn is_before_start(&self, file: &Entry) -> bool {
        self.distrust.is_none() && self.start.is_some_and(|start| is_before(file, start))
    }

    /// Removes what an earlier run left. Being older than `START` is not enough, as that may have been added later.
    pub fn take_leftovers(&self, found: &mut BTreeMap<u64, Found>) -> Vec<String> {
        let first_new = found.iter().find(|(_, found)| !self.is_before_start(&found.file)).map(|(&step, _)| step);
        let is_left = |step: &u64, found: &mut Found| {
            self.is_before_start(&found.file) && (self.is_reused || first_new.is_some_and(|first| first < *step))
        };
        found.extract_if(.., is_left).map(|(_, found)| found.file.name).collect()
    }

    pub fn origin(&self) -> f64 {
        self.origin
    }

    pub fn run_id(&self) -> String {
        run_id(self.start)
    }

    pub fn describe(&self) -> String {
        match self.start {
            _ if self.is_given => format!("hours from {}", self.origin),
            Some(_) => "hours from START".to_owned(),
            None => "hours from the run's first trace".to_owned(),
        }
    }

    pub fn start_has_changed(&self, storage: &dyn Storage) -> Result<bool> {
        Ok(read_start(storage)?.is_some_and(|(start, _)| Some(start) != self.start))
    }

    pub fn of(&mut self, storage: &dyn Storage, found: &Found, saved_at: Option<f64>) -> Option<f64> {
        if let Err(error) = self.events.refresh(storage) {
            log::warn!("{error:#}; TensorBoard events may be missed");
        }
        let time = match (saved_at.or_else(|| self.events.time_of(found.step?)), self.distrust) {
            (Some(time), _) => time,
            (None, None) => found.file.modified,
            (None, Some(cause)) => {
                if !std::mem::replace(&mut self.has_explained, true) {
                    log::warn!(
                        "hours are left empty, because {cause}. Copy with `cp -a` or `rsync -a` to keep the times"
                    );
                }
                return None;
            }
        };
        // File systems' clocks tick coarsely.
        if time < self.origin - 0.05 {
            log::warn!("{} was saved before the run's start, so its hours are left empty", found.file.name);
            return None;
        }
        Some((time - self.origin).max(0.0) / 3600.0)
    }
}

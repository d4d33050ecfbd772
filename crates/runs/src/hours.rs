//! Hours for checkpoints that carry no time. They come from modification times, or from TensorBoard's events.

use std::collections::BTreeMap;
use std::time::Duration;

use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::Entry;

use crate::resolve::spec::Timeline;
use crate::watch::events::Events;
use crate::watch::markers::START_TOLERANCE;
use crate::watch::numbering::NumberedFile;

/// A file that was modified later than this after its step's event has been copied since.
const LONGEST_SAVE: Duration = Duration::from_secs(600);
/// File systems' clocks tick coarsely, so a file can seem this much older than it is.
const CLOCK_TICK: Duration = Duration::from_millis(50);

pub fn is_before_start(timeline: &Timeline, file: &Entry) -> bool {
    timeline.start_file.is_some_and(|start| start.is_later_than(file))
}

/// Takes out the checkpoints that an earlier run left. Being older than `START` is not enough, since `START` may have
/// been added later.
pub fn remove_leftovers(timeline: &Timeline, checkpoints: &mut BTreeMap<Step, Entry>) -> Vec<(Step, Entry)> {
    let first_new = checkpoints.iter().find(|(_, file)| !is_before_start(timeline, file)).map(|(&step, _)| step);
    let is_leftover = |step: &Step, file: &mut Entry| {
        let follows_a_newer_file = first_new.is_some_and(|first| first < *step);
        is_before_start(timeline, file) && (timeline.is_directory_reused || follows_a_newer_file)
    };
    checkpoints.extract_if(.., is_leftover).collect()
}

/// When a checkpoint was saved. `last_step` is that of the run's last.
pub fn time_of(timeline: &Timeline, found: &NumberedFile, events: &Events, last_step: Step) -> Option<WallTime> {
    let modified = timeline.untrusted_because.is_none().then(|| found.file.modified());
    let logged_step = found.step.and_then(|step| step.0.checked_sub(found.file.trainer.conventions().event_lag));
    let latest = modified.map(|time| time.plus_hours(START_TOLERANCE.as_secs_f64() / 3600.0));
    let logged = logged_step.and_then(|step| events.time_of(Step(step), last_step, latest));
    // An event comes before the validation and the save, so the file's own time is the better one if it is near.
    let is_near = |modified: &WallTime| logged.is_none_or(|logged| modified.duration_since(logged) < LONGEST_SAVE);
    modified.filter(is_near).or(logged)
}

pub fn since_start(timeline: &Timeline, saved_at: WallTime, name: &str) -> Option<f64> {
    if timeline.start.time.duration_since(saved_at) > CLOCK_TICK {
        log::warn!("{name} was saved before the run's start, so its hours are left empty");
        return None;
    }
    Some(saved_at.hours_since(timeline.start.time).unwrap_or(0.0))
}

//! What another trainer's hours count from, and whether its files' times can be trusted.

use std::time::Duration;

use dawnwatch_core::config::Sourced;
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::conditions::HoursFrom;
use dawnwatch_core::run::names::START;
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::Entry;

use super::inputs::Inputs;
use super::schedule::Schedule;
use super::spec::{Start, Timeline};
use crate::evidence::Directory;
use crate::evidence::clock::ClockEvidence;
use crate::evidence::stored::StoredRows;
use crate::trainers::interface::StartTrace;
use crate::watch::markers::START_TOLERANCE;
use crate::watch::order::shows_rollback;

/// A copy takes at most this long to get from one file to the next, besides the time for the bytes.
const COPY_OVERHEAD: Duration = Duration::from_millis(20);
const SLOWEST_COPY_BYTES_PER_SECOND: f64 = 100e6;
/// Checkpoints that are further apart than this are taken to have been trained, whatever their size.
const LONGEST_COPY_GAP: Duration = Duration::from_millis(500);

pub fn timeline(inputs: &Inputs, directory: &Directory, schedule: Schedule) -> Timeline {
    let Inputs { flags, records, stored, .. } = *inputs;
    if flags.clock == Clock::Train && !records.is_native() {
        inputs.warn(
            "hours are left empty: another trainer's checkpoints do not tell its downtime, which --clock train needs",
        );
    }
    // `--rescore` may find a better start for rows that do not say where theirs came from.
    let earlier = stored.own.as_ref().filter(|rows| rows.basis.is_some() || !flags.rescore);
    let clock = &directory.clock;
    let saved = directory.checkpoints.values().map(|found| found.file.modified());
    let first_saved = saved.fold(directory.first.0.file.modified(), WallTime::min);
    let start =
        (flags.start_time.map(|time| Start { time, explanation: Sourced::flag(in_words(time)), is_known: true }))
            .or(clock.start_file.map(|start| recorded(start.content, START)))
            .or(earlier.and_then(of_earlier_rows))
            .or(clock
                .empty_start
                .filter(|&time| time <= first_saved)
                .map(|time| recorded(time, "the time of the empty START")))
            .or(by_traces(clock, records.trainer.conventions().start, first_saved))
            .unwrap_or_else(|| at_first_checkpoint(first_saved));
    Timeline {
        schedule,
        start,
        start_file: clock.start_file,
        untrusted_because: why_untrusted(inputs, directory, first_saved),
        is_directory_reused: stored.has_held_another_run,
    }
}

/// The earlier of the first event and the trainer's first file. Failing those, a weaker trace.
fn by_traces(clock: &ClockEvidence, trace: StartTrace, first_saved: WallTime) -> Option<Start> {
    let by_event = clock.first_event.map(|time| recorded(time, "the first TensorBoard event"));
    let by_trace = clock.trace.filter(|&time| time < first_saved).and_then(|time| match trace {
        StartTrace::File(name) => Some(recorded(time, name)),
        _ if by_event.is_some() => None,
        StartTrace::Folder => Some(assumed(time, "the run's folder was made")),
        StartTrace::Process => Some(recorded(time, "the start of the trainer's process")),
        StartTrace::Nothing => None,
    });
    by_event.into_iter().chain(by_trace).min_by_key(|start| start.time)
}

/// The file that their start was taken from may be gone.
fn of_earlier_rows(rows: &StoredRows) -> Option<Start> {
    let hours_from = rows.conditions.method.as_ref()?.hours_from;
    let time = rows.started_at.filter(|_| hours_from == Some(HoursFrom::FirstTrace))?;
    Some(match rows.basis.as_ref().and_then(|basis| Some((basis, basis.statement(Topic::Clock)?))) {
        Some((basis, statement)) => {
            let explanation = Sourced { value: statement.value.clone(), origin: statement.origin.clone() };
            Start { time, explanation, is_known: basis.is_start_known }
        }
        None if rows.begins_at_zero_hours => at_first_checkpoint(time),
        None => recorded(time, "the earlier rows"),
    })
}

fn why_untrusted(inputs: &Inputs, directory: &Directory, first_saved: WallTime) -> Option<&'static str> {
    if let Some(start) = directory.clock.start_file {
        return (!start.has_kept_its_time()).then_some(
            "START was modified at another time than it holds, as after a plain copy (if it was only written late, run \
             `touch -d @$(cat START) START`)",
        );
    }
    let files: Vec<&Entry> = directory.checkpoints.values().map(|found| &found.file.entry).collect();
    // A copy would have written the trainer's first file along with the rest.
    let has_older_record = matches!(inputs.records.trainer.conventions().start, StartTrace::File(_))
        && directory.clock.trace.is_some_and(|time| first_saved.duration_since(time) > START_TOLERANCE);
    let is_as_old_as_trace =
        |file: &Entry| directory.clock.trace.is_some_and(|time| is_copy_gap(time.abs_diff(file.modified.into()), file));
    let is_all_at_once = match files[..] {
        [only] => is_as_old_as_trace(only),
        _ => are_all_at_once(&files) && !has_older_record,
    };
    let looks_copied = (is_all_at_once || directory.clock.are_back_to_back) && inputs.flags.start_time.is_none();
    let is_out_of_order =
        !(files.is_sorted_by_key(|file| file.modified) || directory.clock.has_begun_again || shows_rollback(&files));
    // A rollback leaves files out of order too. One that has kept its time since it was scored rules out a copy.
    let is_as_scored = inputs.stored.own.as_ref().is_some_and(|rows| {
        directory.checkpoints.get(&rows.step).is_some_and(|found| Some(found.file.entry.version) == rows.timed_version)
    });
    (!is_as_scored && (looks_copied || is_out_of_order))
        .then_some("the checkpoints were modified out of order or all at once, as after a plain copy")
}

fn is_copy_gap(gap: Duration, before: &Entry) -> bool {
    let for_bytes = Duration::from_secs_f64(before.size as f64 / SLOWEST_COPY_BYTES_PER_SECOND);
    gap < (COPY_OVERHEAD + for_bytes).min(LONGEST_COPY_GAP)
}

/// Whether each file follows the last as fast as a copy would have written it.
fn are_all_at_once(files: &[&Entry]) -> bool {
    let gap = |last: &Entry, next: &Entry| next.modified.duration_since(last.modified).unwrap_or_default();
    files.len() > 1 && files.array_windows().all(|[last, next]| is_copy_gap(gap(last, next), next))
}

fn in_words(time: WallTime) -> String {
    let time = chrono::DateTime::from_timestamp(time.unix_seconds() as i64, 0).unwrap_or_default();
    format!("hours are measured from {time}")
}

fn recorded(time: WallTime, place: &str) -> Start {
    Start { time, explanation: Sourced::recorded(in_words(time), place), is_known: true }
}

fn assumed(time: WallTime, moment: &str) -> Start {
    Start { time, explanation: Sourced::assumed(format!("{}, when {moment}", in_words(time))), is_known: true }
}

fn at_first_checkpoint(time: WallTime) -> Start {
    Start { is_known: false, ..assumed(time, "the first checkpoint was saved") }
}

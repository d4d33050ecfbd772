//! What the order in which checkpoints were written shows: a copy, a trainer that went back, or two trainers.

use std::time::Duration;

use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::Entry;

/// Even a slow copy gets from one file to the next within this, and the time for the bytes.
const LONGEST_COPY_OVERHEAD: Duration = Duration::from_millis(500);
const SLOWEST_COPY_BYTES_PER_SECOND: f64 = 10e6;
/// How many saves before a trainer went back tell its pace.
const SAVES_FOR_PACE: usize = 3;

/// Whether the file's time is that of training: it follows every other later than a copy would have written it.
pub fn is_timed_by_training<'a>(file: &Entry, all: impl IntoIterator<Item = &'a Entry>) -> bool {
    // The best or the final weights are often written once more at the end.
    let name = file.name.to_lowercase();
    let is_written_again = ["best", "final", "last"].iter().any(|word| name.contains(word));
    let copying = LONGEST_COPY_OVERHEAD + Duration::from_secs_f64(file.size as f64 / SLOWEST_COPY_BYTES_PER_SECOND);
    let mut gaps =
        all.into_iter().filter(|other| other.name != file.name).map(|it| file.modified.duration_since(it.modified));
    !is_written_again && gaps.all(|gap| gap.ok().is_none_or(|gap| gap > copying))
}

/// Whether the trainer has gone back, and has saved twice since. `files` are in the order of their steps.
pub fn shows_rollback(files: &[&Entry]) -> bool {
    let mut oldest_later = None;
    files.array_windows().rev().any(|[file, next]| {
        let has_gone_back = oldest_later.is_some_and(|oldest| oldest < file.modified) && file.modified < next.modified;
        oldest_later = Some(oldest_later.map_or(next.modified, |oldest| next.modified.min(oldest)));
        has_gone_back && is_timed_by_training(file, files.iter().copied())
    })
}

#[derive(Clone, Copy)]
pub struct Save {
    pub step: Step,
    pub time: WallTime,
    /// Whether a rollback or a new run has left it behind.
    pub is_abandoned: bool,
}

/// The abandoned save that `new` follows on from, if a second trainer is the only way to explain it: one has gone back,
/// and cannot have come as far as `new` so soon.
pub fn continued_by_second_trainer(new: Save, others: impl Iterator<Item = Save>) -> Option<Step> {
    let mut saves: Vec<_> = others.filter(|save| save.time < new.time).collect();
    saves.sort_by_key(|save| save.time);
    let last = saves.last()?;
    let position = saves.iter().rposition(|save| save.step > last.step)?;
    let (ahead, gone_back_to) = (saves[position], saves[position + 1]);
    if !ahead.is_abandoned || ahead.step >= new.step {
        return None;
    }
    let seconds_a_step = |[first, second]: &[Save; 2]| {
        let steps = second.step.0.checked_sub(first.step.0).filter(|&steps| steps > 0)?;
        Some(second.time.duration_since(first.time).as_secs_f64() / steps as f64)
    };
    let recent = saves[position.saturating_sub(SAVES_FOR_PACE)..].array_windows();
    let fastest = recent.filter_map(seconds_a_step).min_by(f64::total_cmp)?;
    let least_time = fastest * (new.step.0 - gone_back_to.step.0) as f64;
    (new.time.duration_since(ahead.time).as_secs_f64() < least_time).then_some(ahead.step)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps 4 to 6 were saved a minute apart, at 60, 120 and 180 s.
    fn continued(are_abandoned: bool, since: &[(u64, f64)]) -> Option<Step> {
        let save = |&(step, seconds): &(u64, f64), is_abandoned| Save {
            step: Step(step),
            time: WallTime::from_unix_seconds(seconds),
            is_abandoned,
        };
        let before = [(4, 60.0), (5, 120.0), (6, 180.0)].map(|old| save(&old, are_abandoned));
        let (new, others) = since.split_last().unwrap();
        continued_by_second_trainer(save(new, false), before.into_iter().chain(others.iter().map(|it| save(it, false))))
    }

    #[test]
    fn only_a_leap_that_no_trainer_makes_shows_a_second() {
        assert_eq!(continued(true, &[(1, 200.0), (7, 250.0)]), Some(Step(6)));
        assert_eq!(continued(true, &[(1, 190.0), (2, 220.0), (7, 250.0)]), Some(Step(6)));
        // It saves only what improves.
        assert_eq!(continued(true, &[(1, 250.0), (7, 610.0)]), None);
        assert_eq!(continued(true, &[(1, 200.0), (2, 201.0)]), None);
        // Step 1 was only copied.
        assert_eq!(continued(false, &[(1, 200.0), (7, 240.0)]), None);
    }
}

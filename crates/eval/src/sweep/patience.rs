//! How long to wait for another run, once all have ended.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Python needs some seconds to start.
const SHORTEST: Duration = Duration::from_secs(20);
const LONGEST: Duration = Duration::from_secs(600);
/// A long run's successor also takes long to list its images.
const SHARE_OF_RUN: u32 = 20;
const LONGEST_FOR_FIRST_CHECKPOINT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Patience {
    /// When a trainer was last at work.
    last_activity: Option<Instant>,
    longest_run: Duration,
    longest_pause: Duration,
    /// The folders that are no runs, and when each appeared if the evaluator saw that.
    folders: HashMap<PathBuf, Option<Instant>>,
}

impl Patience {
    pub fn note_ended_run(&mut self, length: Duration, ago: Duration, now: Instant) {
        self.longest_run = self.longest_run.max(length);
        self.last_activity = self.last_activity.max(now.checked_sub(ago));
    }

    /// For a run that begins while no other is training.
    pub fn note_next_run(&mut self, now: Instant) {
        let pause = self.last_activity.map(|time| now - time).filter(|&pause| pause <= LONGEST_FOR_FIRST_CHECKPOINT);
        self.longest_pause = self.longest_pause.max(pause.unwrap_or_default());
    }

    /// Some trainers make their folder, and write nothing more until their first checkpoint.
    pub fn note_folder(&mut self, path: PathBuf, appeared_at: Option<Instant>) {
        self.folders.entry(path).or_insert(appeared_at);
    }

    pub fn note_run_in(&mut self, path: &Path) {
        self.folders.extend(path.ancestors().map(|folder| (folder.to_owned(), None)));
    }

    pub fn has_new_folder(&self) -> bool {
        self.folders.values().any(Option::is_some)
    }

    /// `first_checkpoint` is the longest that a run has taken to that. `asked` is `--eval_timeout`.
    pub fn ends_at(&self, first_checkpoint: Duration, asked: Option<Duration>) -> Option<Instant> {
        let usual = (self.longest_run / SHARE_OF_RUN).max(2 * self.longest_pause).clamp(SHORTEST, LONGEST);
        let for_folder = (2 * first_checkpoint).clamp(SHORTEST, LONGEST_FOR_FIRST_CHECKPOINT);
        let by_folder = self.folders.values().flatten().max().map(|&time| time + asked.unwrap_or(for_folder));
        self.last_activity.map(|time| time + asked.unwrap_or(usual)).max(by_folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_grows_with_the_runs_the_pauses_and_a_new_folder() {
        let (now, seconds) = (Instant::now(), Duration::from_secs);
        let mut patience = Patience::default();
        let wait = |patience: &Patience| (patience.ends_at(seconds(400), None).unwrap() - now).as_secs();
        patience.note_ended_run(seconds(60), seconds(5), now);
        assert_eq!(wait(&patience), 15);
        patience.note_next_run(now + seconds(12));
        assert_eq!(wait(&patience), 29);
        patience.note_ended_run(seconds(2000), seconds(0), now);
        assert_eq!(wait(&patience), 100);
        patience.note_folder("sweep/old".into(), None);
        patience.note_folder("sweep/next".into(), Some(now));
        assert_eq!(wait(&patience), 800);
        patience.note_run_in("sweep/next/version_0".as_ref());
        patience.note_ended_run(seconds(1_000_000), seconds(0), now);
        assert_eq!(wait(&patience), 600);
        assert_eq!(patience.ends_at(seconds(400), Some(seconds(7))), Some(now + seconds(7)));
    }
}

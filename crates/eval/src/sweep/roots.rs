//! The paths that the command names, and the runs in and below them.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::units::WallTime;
use dawnwatch_runs::search::{Found, FoundRun, Search, has_first_file, run_at};
use dawnwatch_storage::{self as storage, Looks, StorageHandle};
use xxhash_rust::xxh3::xxh3_64;

use crate::settings::Settings;

/// Quick looks take at most 1/N of the time, and so do whole ones, which also see changes deep in an old run.
const QUICK_RATIO: u32 = 1500;
const WHOLE_RATIO: u32 = 2000;
const LONGEST_QUICK_PAUSE: Duration = Duration::from_secs(5);
const WHOLE_PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(600)];

pub struct Root {
    pub path: PathBuf,
    storage: StorageHandle,
    /// Whether it is a run itself.
    pub is_run: bool,
    /// Whether it is known not to be one.
    is_parent: bool,
    pub exists: bool,
    /// Whether the last look found other runs than the one before.
    pub has_other_runs: bool,
    /// A hash of their folders, in any order.
    runs: u64,
    search: Search,
    looks: Looks,
    pub next_look: Instant,
    next_whole_look: Instant,
    has_warned: bool,
}

impl Root {
    pub fn new(path: PathBuf, is_parent: bool) -> Result<Self> {
        let (storage, now) = (storage::open(&path)?, Instant::now());
        let (search, looks) = Default::default();
        Ok(Self {
            path,
            storage,
            is_run: false,
            is_parent,
            exists: true,
            has_other_runs: false,
            runs: 0,
            search,
            looks,
            next_look: now,
            next_whole_look: now,
            has_warned: false,
        })
    }

    pub fn look_at_everything_next(&mut self) {
        (self.next_look, self.next_whole_look) = (Instant::now(), Instant::now());
    }

    pub fn look(&mut self, settings: &Settings) -> Result<Found> {
        let (began, pacing) = (Instant::now(), self.storage.pacing());
        let is_whole = began >= self.next_whole_look;
        if is_whole {
            self.search = Search::default();
        }
        let found = self.find(settings);
        let runs = found
            .as_ref()
            .map_or(self.runs, |found| found.runs.iter().fold(0, |all, it| all ^ xxh3_64(it.folder.as_bytes())));
        self.has_other_runs = runs != std::mem::replace(&mut self.runs, runs);
        let cost = began.elapsed().mul_f64(pacing.listing_work_share);
        if is_whole {
            self.next_whole_look = began + (WHOLE_RATIO * cost).clamp(WHOLE_PAUSES[0], WHOLE_PAUSES[1]);
        }
        let pause = match self.is_run {
            // Its job sees to all that happens until it has ended.
            true => self.next_whole_look.saturating_duration_since(began),
            false => (QUICK_RATIO * self.looks.cost_after(cost)).min(LONGEST_QUICK_PAUSE),
        };
        self.next_look = Instant::now() + settings.watch.poll_interval.unwrap_or(pause.max(pacing.poll_interval));
        found
    }

    fn find(&mut self, settings: &Settings) -> Result<Found> {
        let storage = &*self.storage;
        self.exists = storage.stat("")?.is_some();
        let below = if self.is_run { Found::default() } else { self.search.look(storage)? };
        if below.is_cut_short && !std::mem::replace(&mut self.has_warned, true) {
            below.warn_if_cut_short(storage);
        }
        if !self.is_parent && below.runs.iter().any(|run| run.checkpoints > 0) && !has_first_file(storage)? {
            // One file of weights beside the runs is more likely what they began from.
            self.is_parent = run_at(storage)?.is_none_or(|own| own.first_change == own.last_change);
        }
        if self.is_parent || !self.exists {
            return Ok(below);
        }
        // Only the user knows a run by its `--checkpoint_pattern`.
        let by_pattern = settings.run.pattern.as_ref().map(|_| FoundRun {
            folder: String::new(),
            checkpoints: 1,
            has_trainers_files: true,
            last_change: WallTime::from_unix_seconds(0.0),
            first_change: WallTime::from_unix_seconds(0.0),
        });
        let own = run_at(storage)?.or(by_pattern);
        self.is_run |= own.is_some();
        Ok(if self.is_run { Found { runs: Vec::from_iter(own), ..Found::default() } } else { below })
    }
}

//! The run's checkpoints as they come and go. A thread of its own secures each one, even while another is being scored.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::log_subject;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::{Looks, StorageHandle, locked, without_waiting};

use super::discovery::{Discovery, Scan, State};
use super::hold::Hold;
use super::identity::RunIdentity;
use super::numbering::{NumberedFile, Numbering};

/// The thread spends at most 1/N of its time on looking.
const LOOKING_RATIO: u32 = 400;
/// How long to leave a checkpoint that could not be kept before trying again.
const RETRY_KEEPING: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Tracker {
    run: StorageHandle,
    discovery: Discovery,
    numbering: Numbering,
    hold: Hold,
    identity: RunIdentity,
    /// When each checkpoint was saved that is left from before the trainer began again.
    of_earlier_run: BTreeMap<Step, WallTime>,
    /// Every checkpoint seen so far, even if it has been deleted since.
    seen: BTreeMap<Step, NumberedFile>,
    /// The steps whose files the trainer had at the last look.
    present: BTreeSet<Step>,
    /// The version of each step that needs no keeping, because it has a score.
    released: BTreeMap<Step, u64>,
    /// Whether the trainer may still delete or overwrite anything.
    is_keeping: bool,
    /// When keeping a step last failed.
    failed_at: BTreeMap<Step, Instant>,
    /// The files that the log has mentioned as passed over.
    logged: HashSet<String>,
    /// When a checkpoint was last seen to arrive. A copied one comes with an old modification time.
    last_arrival: Option<WallTime>,
    /// The steps that have arrived, until they are taken.
    arrivals: Vec<Step>,
}

/// Where to read a checkpoint.
pub struct Source {
    pub storage: StorageHandle,
    pub name: String,
    pub is_held: bool,
}

impl Tracker {
    /// Takes a first look.
    pub fn new(
        run: StorageHandle,
        discovery: Discovery,
        numbering: Numbering,
        mut hold: Hold,
        identity: RunIdentity,
    ) -> Result<Self> {
        hold.number(numbering);
        let mut tracker = Self {
            run,
            discovery,
            numbering,
            seen: hold.checkpoints().map(|(step, found)| (step, found.clone())).collect(),
            hold,
            identity,
            of_earlier_run: BTreeMap::new(),
            present: BTreeSet::new(),
            released: BTreeMap::new(),
            is_keeping: false,
            failed_at: BTreeMap::new(),
            logged: HashSet::new(),
            last_arrival: None,
            arrivals: Vec::new(),
        };
        tracker.rescan()?;
        tracker.last_arrival = None;
        Ok(tracker)
    }

    pub fn rescan(&mut self) -> Result<Scan> {
        let mut scan = self.discovery.scan(&*self.run)?;
        let left: Vec<_> = scan.files.extract_if(.., |file| self.identity.is_before_restart(&file.entry)).collect();
        let numbered = self.numbering.number(&left).checkpoints;
        self.of_earlier_run.extend(numbered.into_iter().map(|(step, found)| (step, found.file.modified())));
        let names = left.into_iter().map(|file| file.entry.name).collect();
        self.log_passed_over(names, "left from an earlier run, before the trainer began again");
        let numbered = self.numbering.number(&scan.files);
        self.log_passed_over(
            [scan.unrecognised.clone(), numbered.unnumbered].concat(),
            "no step or epoch of this run is recognised in it (see --checkpoint_pattern, or --checkpoint for one file)",
        );
        self.log_passed_over(
            numbered.duplicates,
            "another file holds the same step (--checkpoint_pattern chooses between them)",
        );
        self.present = numbered.checkpoints.keys().copied().collect();
        for (step, mut found) in numbered.checkpoints {
            match self.seen.get(&step) {
                None => {
                    self.last_arrival = Some(WallTime::now());
                    self.arrivals.push(step);
                }
                // The version stays, so that the other file of a save is not scored again.
                Some(earlier) if earlier.is_same_save(&found) || earlier.is_same_file(&found) => {
                    found.file.entry.version = earlier.file.entry.version;
                }
                Some(_) => {}
            }
            self.seen.insert(step, found);
        }
        Ok(scan)
    }

    pub fn seen(&self) -> &BTreeMap<Step, NumberedFile> {
        &self.seen
    }

    pub fn identity(&self) -> &RunIdentity {
        &self.identity
    }

    pub fn of_earlier_run(&self) -> &BTreeMap<Step, WallTime> {
        &self.of_earlier_run
    }

    /// The checkpoints that the trainer has, or that are held.
    pub fn available(&self) -> BTreeMap<Step, &NumberedFile> {
        let steps = self.present.iter().copied().chain(self.hold.checkpoints().map(|(step, _)| step));
        steps.filter_map(|step| Some((step, self.seen.get(&step)?))).collect()
    }

    pub fn is_present(&self, step: Step) -> bool {
        self.present.contains(&step)
    }

    pub fn last_arrival(&self) -> Option<WallTime> {
        self.last_arrival
    }

    pub fn take_arrivals(&mut self) -> Vec<Step> {
        std::mem::take(&mut self.arrivals)
    }

    /// From now on, keeps each checkpoint other than those of `scored` as they are now.
    pub fn start_keeping(&mut self, scored: &BTreeSet<Step>) {
        let scored = self.seen.iter().filter(|(step, _)| scored.contains(step));
        self.released = scored.map(|(&step, found)| (step, found.file.entry.version)).collect();
        self.is_keeping = true;
    }

    fn secure(&mut self, step: Step) {
        let Some(found) = self.seen.get(&step).filter(|_| self.is_keeping && self.present.contains(&step)) else {
            return;
        };
        let file = &found.file.entry;
        let is_safe = self.released.get(&step) == Some(&file.version) || self.hold.get(step, file.version).is_some();
        let has_just_failed = self.failed_at.get(&step).is_some_and(|time| time.elapsed() < RETRY_KEEPING);
        if is_safe || has_just_failed || found.file.state != State::Whole {
            return;
        }
        let (Err(error), _outage) = without_waiting(|| self.hold.secure(&*self.run, step, found)) else { return };
        if self.failed_at.is_empty() {
            log::warn!(
                "cannot keep {} until it is scored: {error:#}. If the trainer deletes it first, it gets no row",
                file.name
            );
        }
        self.failed_at.insert(step, Instant::now());
    }

    /// Holds the checkpoint if it is not held yet. `prefers_original` is for a program that may look at the path, or at the files around it.
    pub fn source(&mut self, step: Step, prefers_original: bool) -> Option<Source> {
        self.secure(step);
        let file = &self.seen.get(&step)?.file;
        let takes_original = prefers_original && self.present.contains(&step) && !file.is_overwritten();
        Some(match self.hold.get(step, file.entry.version).filter(|_| !takes_original) {
            Some((storage, name)) => Source { storage, name, is_held: true },
            None => Source { storage: self.run.clone(), name: file.entry.name.clone(), is_held: false },
        })
    }

    /// The checkpoint is no longer needed, if it is still in one of these versions.
    pub fn release(&mut self, step: Step, versions: &[u64]) {
        let current = self.seen.get(&step).map(|found| found.file.entry.version);
        if let Some(version) = current.filter(|version| versions.contains(version)) {
            self.released.insert(step, version);
            self.hold.release(step);
        }
    }

    /// Each file is mentioned only once.
    pub fn log_passed_over(&mut self, mut names: Vec<String>, cause: &str) {
        const SHOWN: usize = 3;
        names.retain(|name| !self.logged.contains(name));
        if names.len() > SHOWN {
            log::info!("passing over {} and {} more: {cause}", names[..SHOWN].join(", "), names.len() - SHOWN);
        } else if !names.is_empty() {
            log::info!("passing over {}: {cause}", names.join(", "));
        }
        self.logged.extend(names);
    }
}

/// A tracker, and the thread that secures its checkpoints until this is dropped.
pub struct SharedTracker {
    tracker: Arc<Mutex<Tracker>>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl SharedTracker {
    pub fn new(tracker: Tracker, has_thread: bool) -> Self {
        let tracker = Arc::new(Mutex::new(tracker));
        let (shared, (stop, stopped)) = (tracker.clone(), channel());
        let subject = log_subject::get();
        let work = move || {
            log_subject::set(subject);
            keep_securing(&shared, &stopped);
        };
        Self { tracker, thread: has_thread.then(|| (stop, std::thread::spawn(work))) }
    }

    pub fn lock(&self) -> MutexGuard<'_, Tracker> {
        locked(&self.tracker)
    }
}

fn keep_securing(tracker: &Mutex<Tracker>, stopped: &Receiver<()>) {
    let pacing = locked(tracker).run.pacing();
    let mut looks = Looks::default();
    looks.cost_after(Duration::ZERO);
    loop {
        let mut tracker = locked(tracker);
        // The evaluator's own listing reports a failure.
        let (scan, _outage) = without_waiting(|| tracker.rescan());
        if scan.is_ok() {
            tracker.present.clone().into_iter().for_each(|step| tracker.secure(step));
        }
        drop(tracker);
        // If records counted, a longer pause would put a new one in every look, and the pause would stay long.
        let listing_time = scan.map_or(Duration::ZERO, |scan| scan.listing_time);
        let cost = looks.cost_after(listing_time).mul_f64(pacing.listing_work_share);
        let pause = (LOOKING_RATIO * cost).clamp(pacing.background_poll_interval, LONGEST_PAUSE);
        if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

impl Drop for SharedTracker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _nothing_to_report = thread.join();
        }
    }
}

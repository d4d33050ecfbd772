//! All that one command starts: its jobs, each of one or more ranks, and the runs that they train.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::names::TRAINING_DATA;
use dawnwatch_core::run::names::{PRIVATE, TRAINER_HAS_METRICS, TRAINERS_TRACKERS};
use dawnwatch_core::run::versioned;
use dawnwatch_metrics::Target;
use dawnwatch_storage::ensure_room;
use serde_json::{Map, Value, json};

use crate::intake::CHECKPOINT_PER_MODEL;
use crate::joining::{self, Pass, Rank, Received};
use crate::marks;
use crate::messages::{Beginning, Hello, Mark, Position, Progress};
use crate::notices::{Notices, USE_RUN};
use crate::places::Places;
use crate::run_folder::{self, RunFolder};
use crate::shelf::Shelf;
use crate::snapshots::Snapshots;
use crate::training::Training;

/// A script that never trains may validate any number of times.
const MOST_EARLY_PASSES: usize = 12;

pub struct Settings {
    pub command: Vec<OsString>,
    pub places: Places,
    /// For weights that are saved before there is a run.
    pub scratch: PathBuf,
    pub target: Option<Target>,
    pub stops_at_target: bool,
    pub stops_dead_runs: bool,
}

impl Settings {
    fn words(&self) -> Vec<String> {
        self.command.iter().map(|word| word.to_string_lossy().into_owned()).collect()
    }
}

/// An evaluation that has checkpoints, and so needs an evaluator.
#[derive(Clone, PartialEq)]
pub struct Table {
    pub model_dir: PathBuf,
    /// Empty for `results.tsv`.
    pub name: String,
    /// How many checkpoints this command has added.
    pub added: usize,
    pub is_scored: bool,
    /// The script's.
    pub python: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct Member {
    job: usize,
    rank: usize,
}

#[derive(Default)]
struct Job {
    key: String,
    ranks: Vec<Rank>,
    /// The folder of the one that it is training.
    run: Option<PathBuf>,
    /// Those of all that it has trained, by [`Beginning::serial`].
    runs: HashMap<u64, PathBuf>,
    /// The passes from before its first step.
    early: Vec<Pass>,
    /// Weights that no evaluation may have taken yet.
    staged: Vec<PathBuf>,
    /// The last word on the script's trackers that has been stored, and in which run.
    trackers: Option<(PathBuf, Map<String, Value>)>,
}

pub struct Session {
    settings: Settings,
    /// Read before the script starts, since its files may be edited for the next run while it trains.
    hyperparameters: Hyperparameters,
    jobs: Vec<Job>,
    trainings: Vec<Training>,
    pub(crate) notices: Notices,
    snapshots: Snapshots,
    broken_off: Option<String>,
    has_explained: bool,
    weights_saved: u64,
    python: Option<PathBuf>,
    /// If a flag has stopped the script: whether all its ranks were told.
    stop: Option<bool>,
}

fn incoming(run: &Path) -> PathBuf {
    run.join(PRIVATE).join("incoming")
}

fn training_of<'a>(trainings: &'a mut [Training], job: &Job) -> Option<&'a mut Training> {
    trainings.iter_mut().find(|training| Some(&training.folder.path) == job.run.as_ref())
}

impl Session {
    pub fn new(settings: Settings) -> Self {
        let (jobs, trainings, notices, snapshots) = Default::default();
        Self {
            hyperparameters: Hyperparameters::of_command(&settings.words()),
            settings,
            jobs,
            trainings,
            notices,
            snapshots,
            broken_off: None,
            has_explained: false,
            weights_saved: 0,
            python: None,
            stop: None,
        }
    }

    pub(crate) fn admit(&mut self, hello: &Hello) -> Member {
        // A launcher may start its ranks again.
        let has_room = |job: &Job| job.key == hello.job && job.ranks.get(hello.rank).is_some_and(|it| it.pid.is_none());
        let job = self.jobs.iter().rposition(has_room).unwrap_or_else(|| {
            let ranks = (0..hello.world).map(|_| Rank::default()).collect();
            self.jobs.push(Job { key: hello.job.clone(), ranks, ..Job::default() });
            self.jobs.len() - 1
        });
        self.jobs[job].ranks[hello.rank].pid = Some(hello.pid);
        Member { job, rank: hello.rank }
    }

    pub(crate) fn dismiss(&mut self, member: Member) {
        self.jobs[member.job].ranks[member.rank].has_gone = true;
        self.advance(member.job);
    }

    pub(crate) fn place_for_weights(&mut self, member: Member, model_bytes: u64) -> Result<PathBuf> {
        let job = &mut self.jobs[member.job];
        let folder = job.run.as_deref().map_or_else(|| self.settings.scratch.clone(), incoming);
        let room = fs::create_dir_all(&folder).map_err(anyhow::Error::from);
        if let Err(error) = room.and_then(|()| ensure_room(&folder, model_bytes, CHECKPOINT_PER_MODEL * model_bytes)) {
            self.notices.warn_once(format!("the rows go on, but their weights are not saved: {error:#}"));
            return Err(error);
        }
        self.weights_saved += 1;
        let path = folder.join(format!("{}.partial", self.weights_saved));
        job.staged.push(path.clone());
        Ok(std::path::absolute(path)?)
    }

    pub(crate) fn add_share(&mut self, member: Member, received: Received) {
        self.jobs[member.job].ranks[member.rank].shares.push_back(received);
        self.advance(member.job);
    }

    /// Places the job's passes that are whole.
    fn advance(&mut self, job: usize) {
        let Self { jobs, trainings, notices, snapshots, has_explained, .. } = self;
        let job = &mut jobs[job];
        while let Some(joined) = joining::next_pass(&mut job.ranks) {
            match (joined.map(|pass| snapshots.complete(pass, notices)), training_of(trainings, job)) {
                (Ok(pass), Some(training)) => training.add(pass, notices),
                (Ok(pass), None) => job.early.extend((job.early.len() < MOST_EARLY_PASSES).then_some(pass)),
                (Err(cause), _) => {
                    notices.no_row(&cause.to_string());
                    *has_explained = true;
                }
            }
        }
        if job.ranks[0].has_gone && job.ranks[0].shares.is_empty() {
            self.leave_run_of_ended_jobs();
        }
    }

    fn leave_run_of_ended_jobs(&mut self) {
        for job in self.jobs.iter_mut().filter(|job| job.ranks[0].has_gone && job.ranks[0].shares.is_empty()) {
            if let Some(training) = training_of(&mut self.trainings, job) {
                training.place_waiting(true, &mut self.notices);
                let _best_effort = fs::remove_dir_all(incoming(&training.folder.path));
            }
            job.run = None;
        }
    }

    pub(crate) fn note_unpaired(&mut self, cause: String, is_broken_off: bool) {
        if is_broken_off {
            self.broken_off = Some(cause);
        } else {
            self.notices.no_row(&cause);
            self.has_explained = true;
        }
    }

    /// Returns where a resumed training goes on from.
    pub(crate) fn add_progress(&mut self, member: Member, progress: Progress) -> Option<Position> {
        let Progress { clock, mut mark, beginning } = progress;
        self.jobs[member.job].ranks[member.rank].trained_at = Some(clock);
        self.advance(member.job);
        let job = &mut self.jobs[member.job];
        if job.ranks[0].is_past(clock)
            && job.ranks[0].shares.is_empty()
            && let Some(training) = training_of(&mut self.trainings, job)
        {
            training.place_waiting(beginning.is_some() && member.rank == 0, &mut self.notices);
            // The first rank may have gone ahead, and saved for its next pass.
            if member.rank == 0 && !training.is_waiting() {
                job.staged.drain(..).for_each(|path| drop(fs::remove_file(path)));
            }
        }
        let mut resumes = None;
        if let Some(beginning) = beginning.filter(|_| member.rank == 0) {
            let begun = self.begin(member.job, &beginning, &mark);
            resumes = self.notices.report(begun).flatten();
            mark.position = resumes.unwrap_or(mark.position);
        }
        self.add_mark(member, &mark);
        resumes
    }

    fn begin(&mut self, job: usize, beginning: &Beginning, mark: &Mark) -> Result<Option<Position>> {
        let Self { settings: Settings { places, .. }, jobs, trainings, notices, hyperparameters, .. } = self;
        let places = &places.of_script(&beginning.script);
        if let Some(earlier) = jobs[job].runs.get(&beginning.serial) {
            jobs[job].run = Some(earlier.clone());
            let mut shelves = training_of(trainings, &jobs[job]).into_iter().flat_map(|it| &it.shelves);
            return shelves.try_for_each(Shelf::mark_unfinished).map(|()| None);
        }
        let mut is_given_free = trainings.is_empty();
        let mut reused = None;
        let before = jobs[job].run.take();
        if let Some(index) = trainings.iter().position(|training| Some(&training.folder.path) == before.as_ref()) {
            // A search for a learning rate trains without validating, and then starts again.
            if trainings[index].shelves.is_empty() {
                trainings.remove(index).folder.remove();
                jobs[job].runs.retain(|_, path| Some(&*path) != before.as_ref());
                (is_given_free, reused) = (false, before.clone());
            } else {
                trainings[index].shelves.iter().try_for_each(|shelf| shelf.mark_done())?;
            }
        }

        let is_busy = |path: &PathBuf| jobs.iter().any(|job| job.run.as_ref() == Some(path));
        let mut candidates = places.earlier().into_iter().filter(|path| before.is_none() && !is_busy(path));
        let resumed = candidates.find_map(|path| {
            let position = run_folder::position_in(&path, beginning, &mark.weights)?;
            trainings.retain(|training| training.folder.path != path);
            // If another command is training it, this is a branch.
            Some((RunFolder::resume(&path, position).ok()?, position))
        });
        let (folder, position) = match resumed {
            Some((folder, position)) => (folder, Some(position)),
            None => {
                let given = places.given().filter(|_| is_given_free).map(Path::to_owned);
                let path = reused.or(given).map_or_else(|| places.make_next(), Ok)?;
                (RunFolder::begin(&path, places, beginning)?, None)
            }
        };
        let _left_by_a_kill = fs::remove_dir_all(incoming(&folder.path));
        let mut training = Training::new(folder, position, hyperparameters.clone())?;
        jobs[job].run = Some(training.folder.path.clone());
        jobs[job].runs.insert(beginning.serial, training.folder.path.clone());
        // A resumed run has validated those weights already.
        for pass in std::mem::take(&mut jobs[job].early).into_iter().filter(|_| position.is_none()) {
            training.add(pass, notices);
        }
        trainings.push(training);
        Ok(position)
    }

    /// The first rank's word counts.
    fn led_by(&mut self, member: Member) -> Option<&mut Training> {
        training_of(&mut self.trainings, &self.jobs[member.job]).filter(|_| member.rank == 0)
    }

    pub(crate) fn add_mark(&mut self, member: Member, mark: &Mark) {
        if let Some(written) = self.led_by(member).map(|training| marks::add(&*training.folder.storage, mark)) {
            self.notices.report(written);
        }
    }

    pub(crate) fn add_training_data(&mut self, member: Member, record: Value) {
        let command = self.settings.words();
        let Some(training) = self.led_by(member) else { return };
        let fields = json!({"command": command, "data": record});
        let content = serde_json::to_vec(&versioned(&fields)).map_err(anyhow::Error::from);
        let written = content.and_then(|content| training.folder.storage.publish(TRAINING_DATA, &content));
        self.notices.report(written);
    }

    pub(crate) fn note_trackers(&mut self, member: Member, runs: Map<String, Value>, python: PathBuf) {
        self.python = Some(python);
        let Some(folder) = self.led_by(member).map(|training| &training.folder) else { return };
        let (storage, path) = (folder.storage.clone(), folder.path.clone());
        let noted = &mut self.jobs[member.job].trackers;
        // A run that the script has ended is still the one that its rows belong to.
        let before = noted.take().filter(|(of, _)| *of == path).map(|(_, runs)| runs).unwrap_or_default();
        let all = Map::from_iter(before.clone().into_iter().chain(runs));
        let content = (all != before).then(|| json!(versioned(&all)).to_string());
        *noted = Some((path, all));
        if let Some(content) = content {
            self.notices.report(storage.publish(TRAINERS_TRACKERS, content.as_bytes()));
        }
    }

    pub(crate) fn leave_metrics_table(&mut self, member: Member) {
        let Some(storage) = self.led_by(member).map(|training| training.folder.storage.clone()) else { return };
        self.notices.report(storage.publish(TRAINER_HAS_METRICS, b""));
    }

    pub(crate) fn may_stop(&self) -> bool {
        self.settings.stops_at_target || self.settings.stops_dead_runs
    }

    /// Whether the passes that this process has had a part in have their rows.
    pub(crate) fn has_scored_up_to(&mut self, member: Member, clock: u64) -> bool {
        self.follow_scores();
        let job = &self.jobs[member.job];
        let is_joined = job.ranks.iter().flat_map(|rank| &rank.shares).all(|it| it.share.clock > clock);
        let Some(training) = training_of(&mut self.trainings, job) else { return true };
        let is_placed = !training.is_waiting() || job.ranks[0].is_past(clock);
        is_joined && is_placed && training.main_shelf().is_none_or(|shelf| shelf.is_scored())
    }

    /// The flag that stops the script now, if one does.
    pub(crate) fn stopping_flag(&mut self, member: Member) -> Option<&'static str> {
        let Settings { target, stops_at_target, stops_dead_runs, .. } = self.settings;
        let shelf = training_of(&mut self.trainings, &self.jobs[member.job]).and_then(|it| it.main_shelf());
        let is_at_target = shelf.zip(target).is_some_and(|(shelf, target)| stops_at_target && shelf.meets(target));
        let is_dead = stops_dead_runs && shelf.is_some_and(Shelf::is_dead);
        (is_at_target || is_dead || self.stop.is_some()).then_some(if is_dead {
            "--stop_dead_runs"
        } else {
            "--stop_at_target"
        })
    }

    pub(crate) fn are_all_at(&self, member: Member, clock: u64) -> bool {
        self.jobs[member.job].ranks.iter().all(|rank| rank.is_past(clock))
    }

    pub(crate) fn note_stop(&mut self, flag: &str, are_together: bool) {
        if self.stop.is_none() {
            log::info!("stopping the script before its next step ({flag})");
        }
        self.stop = Some(are_together && self.stop != Some(false));
    }

    /// Whether a flag has stopped the script.
    pub fn has_stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// Whether some rank has not been told of that, so that the command has to be ended by a signal.
    pub fn has_stragglers(&self) -> bool {
        self.stop == Some(false)
    }

    /// The Python processes that are connected.
    pub fn processes(&self) -> Vec<u32> {
        self.jobs.iter().flat_map(|job| &job.ranks).filter(|rank| !rank.has_gone).filter_map(|rank| rank.pid).collect()
    }

    /// Also deletes the checkpoints that are no longer needed.
    pub fn follow_scores(&mut self) {
        for Training { folder, shelves, .. } in &mut self.trainings {
            for shelf in shelves {
                self.notices.report(shelf.follow_scores(&*folder.storage, self.settings.target));
            }
        }
    }

    pub fn tables(&self) -> Vec<Table> {
        let shelves = self.trainings.iter().flat_map(|it| it.shelves.iter().map(|shelf| (&it.folder.path, shelf)));
        let table = |(path, shelf): (&PathBuf, &Shelf)| Table {
            model_dir: path.clone(),
            name: shelf.names.name().to_owned(),
            added: shelf.added,
            is_scored: shelf.is_scored(),
            python: self.python.clone(),
        };
        shelves.filter(|(_, shelf)| shelf.has_checkpoints()).map(table).collect()
    }

    /// For when the command has ended. Says why there are no rows, if there are none.
    pub fn end(&mut self, is_done: bool) {
        for job in 0..self.jobs.len() {
            self.jobs[job].ranks.iter_mut().for_each(|rank| rank.has_gone = true);
            self.advance(job);
        }
        let has_trained = !self.trainings.is_empty();
        let has_rows =
            self.trainings.iter().flat_map(|training| &training.shelves).any(|shelf| shelf.has_checkpoints());
        if !is_done {
            return;
        }
        for shelf in self.trainings.iter().flat_map(|training| &training.shelves) {
            self.notices.report(shelf.mark_done());
        }
        self.trainings.extract_if(.., |training| training.shelves.is_empty()).for_each(|it| it.folder.remove());
        if has_rows {
            if self.trainings.iter().all(|training| training.main_shelf().is_none()) {
                log::warn!("there is no results.tsv, because the script validated only on its training images");
            }
            return;
        }
        let cause = match &self.broken_off {
            _ if self.has_explained => "no validation pass could be followed".to_owned(),
            Some(cause) => cause.clone(),
            None if self.jobs.iter().any(|job| !job.early.is_empty()) => {
                "the script validated a model but did not train it, so no epoch is known".to_owned()
            }
            None if has_trained => "the script ended without a validation pass over a DataLoader".to_owned(),
            None if !self.jobs.is_empty() => "the first rank of the training is on another host".to_owned(),
            None => "no PyTorch training was seen. A Python that runs with -I, -E or -S, in a container or on another \
                     host cannot be watched"
                .to_owned(),
        };
        log::warn!("there are no rows: {cause}. {USE_RUN}");
    }
}

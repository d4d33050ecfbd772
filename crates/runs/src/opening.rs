//! Recognising another trainer's run, and holding its checkpoints while it is settled how they are scored.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_models::checkpoint::{Location, native};
use dawnwatch_storage::{Storage, StorageHandle, local_path};

use crate::directory::{Detected, RunDirectory};
use crate::evidence::clock::ClockEvidence;
use crate::evidence::network::is_damage;
use crate::evidence::records::Records;
use crate::evidence::stored::StoredScores;
use crate::evidence::{Directory, Evidence, Subject};
use crate::flags::Flags;
use crate::liveness::QUIET_TIME;
use crate::other_run::OtherRun;
use crate::resolve::schedule::Schedule;
use crate::resolve::spec::RunSpec;
use crate::search::{has_first_file, runs_below};
use crate::trainers::interface::EpochSize;
use crate::watch::discovery::{CONFIG_DELAY, CheckpointFile, Discovery, Scan, State};
use crate::watch::files::RunFiles;
use crate::watch::held_folder::HeldFolder;
use crate::watch::hold::Hold;
use crate::watch::identity::RunIdentity;
use crate::watch::markers::DoneFile;
use crate::watch::tracker::{SharedTracker, Tracker};
use crate::{unread, yielding};

const NAMES_SHOWN: usize = 5;
/// How long after one file of a save a trainer may begin the next.
const SAME_SAVE_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("the checkpoints were deleted while they were being read")]
pub struct Deleted;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub model_dir: &'a StorageHandle,
    pub output_dir: &'a StorageHandle,
    /// The run's folder below `--model_dir`, if the runs there take turns in one `--output_dir`.
    pub shared_by: Option<&'a str>,
    /// Whether the folders below may be searched for runs, if this one has none.
    pub may_search: bool,
    /// Whether the flags are for other runs too.
    pub is_in_sweep: bool,
    pub names: &'a EvalNames,
    pub flags: &'a Flags,
    /// `--settle_secs`.
    pub settle_time: Duration,
    /// `--once`.
    pub is_once: bool,
    /// Whether the evaluator has already looked once, and found no run.
    pub has_waited: bool,
}

/// A run whose checkpoints are being held.
pub struct WatchedRun<'a> {
    context: Context<'a>,
    run_id: String,
    first_scan: Vec<CheckpointFile>,
    pub files: RunFiles,
}

/// If there is a run, `open` is given it and the scores that it has already.
pub fn watch<Run>(
    context: Context,
    open: impl FnOnce(WatchedRun, &StoredScores) -> Result<Run>,
) -> Result<Detected<Run>> {
    let Context { flags, output_dir, .. } = context;
    let storage = &**context.model_dir;
    let place = storage.locate("");
    let mut discovery = Discovery::new(flags.pattern.as_ref(), flags.has_command(), context.settle_time);
    let mut hold = Hold::new(HeldFolder::new(output_dir, context.names, context.shared_by.map(String::from)));
    // Before the scan, or a last checkpoint and its `DONE` could both arrive in between.
    let was_done_at_start = !context.has_waited && DoneFile::read(storage)? == DoneFile::Present;
    let mut scan = discovery.scan(storage)?;
    if context.is_in_sweep && flags.pattern.is_some() && scan.files.is_empty() && has_signed_checkpoints(context)? {
        return watch(Context { flags: &Flags { pattern: None, ..flags.clone() }, ..context }, open);
    }
    let is_unfinished =
        |file: &CheckpointFile| file.state == State::Undescribed || (file.state == State::Damaged && file.is_fresh);
    if let Some(first) = scan.files.first().filter(|_| scan.files.iter().all(is_unfinished)) {
        return Ok(Detected::Settling(format!("{} is not whole yet; waiting for its writer", first.entry.name)));
    }
    let identity = RunIdentity::read(storage, output_dir, context.names, context.shared_by)?;
    scan.files.retain(|file| !identity.is_before_restart(&file.entry));
    let whole = scan.files.iter().filter(|file| file.state == State::Whole);
    let newest = whole.max_by_key(|file| file.modified()).cloned();
    if !scan.files.is_empty() {
        // One of those may be all that shows how the run counts its epochs.
        scan.files.extend(hold.take_over(&discovery, |file| identity.is_before_run(file))?);
    }
    let run_id = identity.run_id();
    let stored = StoredScores::read(&**output_dir, context.names, &run_id)?;
    let flags = &match newest.filter(|_| context.is_in_sweep).map(|file| flags_for(context, &file, &stored)) {
        Some(Err(error)) if error.is::<Deleted>() => return Ok(Detected::Starting(format!("in {place}, {Deleted}"))),
        Some(Ok(flags)) => flags,
        // Opening the run says what is wrong with its record.
        Some(Err(_)) | None => flags.clone(),
    };
    let numbering = Schedule::resolve(flags, &scan.files, &stored)?.numbering;
    let mut first = numbering.number(&scan.files).checkpoints.into_values().next();
    if let Some(bare) = first.as_ref().filter(|_| numbering.counting.by_time && stored.own.is_none()) {
        // A file that tells its epoch may follow in the same save.
        if !context.is_once && (bare.file.age() < SAME_SAVE_DELAY || scan.files.iter().any(is_unfinished)) {
            return Ok(Detected::Settling(format!("{} tells no epoch, and more may follow", bare.file.entry.name)));
        }
        // Beside the folders of runs, such a file is more likely what they began from.
        if follows_runs_below(context)? {
            first = None;
        }
    }
    let Some(first) = first else {
        refuse_unread(context)?;
        if was_done_at_start && runs_below(storage)?.runs.is_empty() {
            bail!("{place} has DONE but no checkpoints; check --model_dir, or name them with --checkpoint_pattern");
        }
        let contents = contents(storage, &scan)?;
        return Ok(Detected::Nothing(format!("{place} has no {} and no checkpoints{contents}", names::RUN)));
    };
    let is_only_held = || storage.stat(&first.file.entry.name).is_ok_and(|file| file.is_none());
    if flags.pattern.is_none() && !is_only_held() && native::may_be_ours(storage, &first.file.entry)? {
        let missing =
            format!("{place} has checkpoints like ours but no {} (--checkpoint scores one without it)", names::RUN);
        return Ok(Detected::Starting(missing));
    }

    let mut tracker = Tracker::new(context.model_dir.clone(), discovery, numbering, hold, identity)?;
    let is_recent = tracker.seen().values().any(|found| found.file.age() < QUIET_TIME);
    if (is_recent || context.has_waited) && tracker.identity().done_file(storage)? != DoneFile::Present {
        let kept_rows = stored.own.as_ref().filter(|rows| rows.basis.is_some() && !flags.rescore);
        tracker.start_keeping(kept_rows.map_or(&BTreeSet::new(), |rows| &rows.steps));
    }
    let files = RunFiles {
        storage: context.model_dir.clone(),
        tracker: SharedTracker::new(tracker, !context.is_once),
        events: Default::default(),
        logs: Default::default(),
        flags: flags.clone(),
        settle_time: context.settle_time,
    };
    match open(WatchedRun { context, run_id, first_scan: scan.files, files }, &stored) {
        Err(error) if error.is::<Deleted>() => Ok(Detected::Starting(format!("in {place}, {Deleted}"))),
        Err(error) if is_damage(&error) && !context.is_once => Ok(Detected::Starting(format!("{error:#}"))),
        opened => Ok(Detected::Run(Box::new(opened?))),
    }
}

fn has_signed_checkpoints(context: Context) -> Result<bool> {
    let scan = Discovery::new(None, context.flags.has_command(), context.settle_time).scan(&**context.model_dir)?;
    Ok(scan.files.iter().any(CheckpointFile::is_signed))
}

fn flags_for(context: Context, file: &CheckpointFile, stored: &StoredScores) -> Result<Flags> {
    let checkpoint = Location { storage: context.model_dir.clone(), name: file.entry.name.clone() };
    let records = Records::read(&**context.model_dir, &checkpoint, context.flags);
    ensure_not_deleted(&checkpoint)?;
    let folder = local_path(&**context.model_dir, "");
    Ok(yielding::for_other_run(context.flags, &records?, &file.facts, stored, folder.as_deref()))
}

/// Whether the evaluator turns to the runs below the directory, if that has no checkpoints itself.
pub fn follows_runs_below(context: Context) -> Result<bool> {
    let storage = &**context.model_dir;
    if !context.may_search || has_first_file(storage)? {
        return Ok(false);
    }
    let found = runs_below(storage)?;
    let has_run = found.runs.iter().any(|run| run.checkpoints > 0 || (run.has_trainers_files && !context.is_once));
    if !has_run && !context.has_waited {
        found.warn_if_cut_short(storage);
    }
    Ok(has_run)
}

/// For a directory without checkpoints. Waiting is of no use if its trainer writes what we do not read.
fn refuse_unread(context: Context) -> Result<()> {
    if context.flags.pattern.is_some() || context.flags.has_command() {
        return Ok(());
    }
    let Some(unread) = unread::find(&**context.model_dir)? else { return Ok(()) };
    let may_be_joined = !context.is_once && unread.shards_age.is_some_and(|age| age < CONFIG_DELAY);
    ensure!(may_be_joined || follows_runs_below(context)?, unread.refusal);
    Ok(())
}

/// What the directory has in place of checkpoints, as the end of a sentence.
fn contents(storage: &dyn Storage, scan: &Scan) -> Result<String> {
    let mut names: Vec<String> = scan.files.iter().map(|file| file.entry.name.clone()).collect();
    names.extend(scan.unrecognised.iter().cloned());
    let mut remark = ", in which no step or epoch is recognised (see --checkpoint_pattern, --checkpoint for one file, or \
                      `dawnwatch run` for a trainer that dawnwatch does not read)";
    if names.is_empty() {
        let entries = storage.list("")?.unwrap_or_default().into_iter().filter(|entry| !entry.name.starts_with('.'));
        names = entries.map(|entry| entry.name + if entry.is_folder { "/" } else { "" }).collect();
        remark = "";
    }
    names.sort_unstable();
    Ok(match names.len() {
        0 => "; it is empty".to_owned(),
        1..=NAMES_SHOWN => format!("; it holds {}{remark}", names.join(", ")),
        count => format!("; it holds {} and {} more{remark}", names[..NAMES_SHOWN].join(", "), count - NAMES_SHOWN),
    })
}

/// A file that is gone would seem to record nothing.
pub fn ensure_not_deleted(checkpoint: &Location) -> Result<()> {
    Ok(checkpoint.storage.stat(&checkpoint.name)?.map(drop).ok_or(Deleted)?)
}

impl WatchedRun<'_> {
    /// The checkpoint to learn of the run from, which is the first that is whole, and the last in case that is damaged.
    pub fn first_and_last(&self) -> Result<[Step; 2], Deleted> {
        let tracker = self.files.tracker.lock();
        let available = tracker.available();
        let first = available.iter().min_by_key(|(_, found)| found.file.state != State::Whole);
        first.zip(available.last_key_value()).map(|((&first, _), (&last, _))| [first, last]).ok_or(Deleted)
    }

    /// With the records of the checkpoint `step`. Also returns where that can be read.
    pub fn evidence(&mut self, step: Step) -> Result<(Evidence, Location)> {
        let [first, _] = self.first_and_last()?;
        let source = self.files.tracker.lock().source(step, false).ok_or(Deleted)?;
        let checkpoint = Location { storage: source.storage, name: source.name };
        let records = Records::read(&*self.files.storage, &checkpoint, &self.files.flags);
        ensure_not_deleted(&checkpoint)?;
        let records = records?;

        self.files.refresh_events();
        let RunFiles { storage, events, tracker, .. } = &self.files;
        let checkpoints = tracker.lock().seen().clone();
        let trace = records.trainer.conventions().start;
        let mut clock = ClockEvidence::read(&**storage, trace, events.first_time(), &checkpoints)?;
        if tracker.lock().identity().begun_again_at.is_some() {
            clock = clock.without_earlier_run(trace);
        }
        let first = (checkpoints[&first].clone(), storage.locate(&checkpoints[&first].file.entry.name));
        let directory =
            Directory { run_id: self.run_id.clone(), files: self.first_scan.clone(), checkpoints, first, clock };
        Ok((Evidence::new(Subject::OtherRun(Box::new(directory)), records), checkpoint))
    }

    /// `conditions` are those that the new scores get.
    pub fn follow(
        self,
        records: Records,
        spec: &RunSpec,
        stored: &StoredScores,
        conditions: &Conditions,
    ) -> Result<Box<dyn RunDirectory>> {
        let Self { context, files, .. } = self;
        let (table, timeline) = spec.table.as_ref().zip(spec.timeline.clone()).context("it is not a run")?;
        if let Some(EpochSize { images, batch }) = timeline.schedule.epoch_size {
            log::info!("an epoch is {images} images (--num_train_images) in batches of {batch} (--train_batch_size)");
        }
        let kept_rows = stored.own.as_ref().filter(|rows| rows.conditions == *conditions && table.misfit.is_none());
        Ok(Box::new(OtherRun {
            files,
            outputs: context.output_dir.clone(),
            records,
            timeline,
            image_size: spec.transform.size.value,
            is_once: context.is_once,
            appeared_at: context.has_waited.then(WallTime::now),
            accounted_epoch: kept_rows.map_or(0.0, |rows| rows.epoch),
            looks_finished: false,
            has_warned_of_copy: false,
            saves_export_formats: false,
        }))
    }
}

//! A directory that our trainer writes, which says all that is needed to score it.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_storage::{Entry, SharedStorage};

use super::Settings;
use super::classifier::Model;
use super::examiner::Examiner;
use super::reading::Read;
use super::source::{LoadError, Loaded, Look, Source, Subject, TrainerState};
use super::validation::{SmallCopies, Validation};
use crate::checkpoint::{self, foreign};
use crate::compute::Compute;
use crate::config::{DataSource, PhaseBoundary};
use crate::data::{ClassList, DataSet, Purpose, Request};
use crate::run::journal::{self, Event};
use crate::run::run_file::RunFile;
use crate::run::score::Conditions;
use crate::run::{clock, names};

struct OwnRun {
    storage: SharedStorage,
    run: RunFile,
    run_version: Option<u64>,
    journal: journal::Reader,
    /// Read from the journal, but not yet passed on with a listing.
    saved: Vec<u64>,
    settings: Settings,
}

pub fn open(storage: SharedStorage, run: RunFile, settings: &Settings, compute: &Compute) -> Result<Subject> {
    clock::read_start(&*storage)?;
    if !settings.told.flags.is_empty() {
        log::warn!("run.json describes this run, so these are unused: {}", settings.told.flags.join(", "));
    }
    let examiner = examiner(&run, settings)?;
    let own_sizes = || format!("the size trained at{}", settings.boundary.remark());
    let sizes = settings.image_size.map_or_else(own_sizes, |size| format!("{size} pixels"));
    let conditions = Conditions {
        run_id: run.run_id.clone(),
        data: examiner.fingerprint()?,
        preprocessing: format!("{sizes}, {}", examiner.method(compute)),
    };
    let steps_per_epoch = Some(run.config.steps_per_epoch.get());
    let (journal, settings) = (journal::Reader::default(), settings.clone());
    let source = Box::new(OwnRun { storage, run, run_version: None, journal, saved: Vec::new(), settings });
    Ok(Subject { source, examiner, conditions, steps_per_epoch })
}

pub fn examiner(run: &RunFile, settings: &Settings) -> Result<Examiner> {
    if let Some(command) = &settings.command {
        return Ok(Examiner::Command(command.on(settings.source.as_ref().or(Some(&run.config.data.source)))?));
    }
    let (data, phases) = (&run.config.data, &run.config.phases);
    let full = match &settings.source {
        Some(source) => validation_data(source, run, settings, true)?,
        None => validation_data(&data.source, run, settings, false)
            .context("cannot use the data that run.json names (if it has moved, give --data_dir)")?,
    };
    // The run's small copies are copies of the run's images, not of any others.
    let recorded =
        data.small_copies.as_ref().filter(|_| settings.source.as_ref().is_none_or(|given| *given == data.source));
    let are_of_use = settings.image_size.is_none() && phases.takes_small_copies(phases.size_after(0));
    let small = match settings.small_copies.as_ref().or(recorded).filter(|_| are_of_use) {
        Some(path) => {
            let data = DataSet::open(&request(
                &DataSource::Path(path.clone()),
                run,
                &classes_of(run),
                full.val_split,
                settings,
            ));
            SmallCopies::of(data.context("--data_dir_small")?, phases.size_after(0))
        }
        None => None,
    };
    Ok(Examiner::Images(Box::new(Validation::new(full, small, run.config.preprocessing, settings)?)))
}

fn classes_of(run: &RunFile) -> ClassList {
    ClassList { names: run.classes.clone(), origin: "the run".to_owned() }
}

fn request<'a>(
    source: &'a DataSource,
    run: &RunFile,
    classes: &'a ClassList,
    val_split: Option<f64>,
    settings: &Settings,
) -> Request<'a> {
    Request {
        source,
        purpose: Purpose::Scoring,
        classes: Some(classes),
        class_count: None,
        val_split,
        seed: run.config.seed,
        memory_bytes: settings.cache_bytes,
    }
}

/// A bare folder of classes is split as the trainer split it if it holds the same images, and is
/// otherwise a validation set of its own.
fn validation_data(source: &DataSource, run: &RunFile, settings: &Settings, given: bool) -> Result<DataSet> {
    let classes = settings.classes.clone().unwrap_or_else(|| classes_of(run));
    let open = |val_split| DataSet::open(&request(source, run, &classes, val_split, settings));
    let trained_on = &run.config.data;
    let is_same_place = match (source, &trained_on.source) {
        (DataSource::Path(a), DataSource::Path(b)) => {
            a == b || a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
        }
        _ => !given,
    };
    let mut data = match open(trained_on.val_split) {
        Err(_) if !is_same_place => open(None)?,
        data => data?,
    };
    if let (Some(_), Some(train)) = (data.val_split, &data.train)
        && train.fingerprint(false)? != trained_on.fingerprint
    {
        if is_same_place {
            bail!(
                "{} has changed since training, so the images that were held out cannot be told from the \
                 rest; restore it, or give --data_dir a folder of validation images",
                data.description
            );
        }
        log::warn!("{} is not the folder that the run was split from, so all of it is scored", data.description);
        data = open(None)?;
    }
    ensure!(
        data.classes.len() == run.classes.len(),
        "{} has {} classes and the model has {}; check --data_dir and --classes",
        data.description,
        data.classes.len(),
        run.classes.len()
    );
    check_order(&data.classes, &run.classes)?;
    Ok(data)
}

/// `--classes` may give a model's classes other names, but not each other's.
pub fn check_order(listed: &[String], trained: &[String]) -> Result<()> {
    let known: HashSet<_> = trained.iter().collect();
    match listed.iter().zip(trained).find(|(listed, trained)| listed != trained && known.contains(listed)) {
        Some((listed, trained)) => bail!(
            "--classes has `{listed}` where the model was trained with `{trained}`; leave it out, or keep that order"
        ),
        None => Ok(()),
    }
}

impl OwnRun {
    /// Takes in a changed `run.json`, as an extension writes; false if it is another run's.
    fn is_still_there(&mut self) -> Result<bool> {
        let version = self.storage.stat(names::RUN)?.map(|entry| entry.version);
        if version.is_none() || version != self.run_version {
            let Some(run) = RunFile::read(&*self.storage)?.filter(|run| run.run_id == self.run.run_id) else {
                return Ok(false);
            };
            (self.run, self.run_version) = (run, version);
        }
        Ok(true)
    }
}

impl Source for OwnRun {
    fn look(&mut self) -> Result<Option<Look>> {
        let is_running = self.storage.is_locked(names::TRAINER_LOCK)?;
        let done = clock::read_done(&*self.storage)?;
        self.journal.read_new(&*self.storage, |event| {
            if let Event::Saved { step } = event {
                self.saved.push(step);
            }
        })?;
        let checkpoints = names::checkpoints_among(self.storage.list("")?.unwrap_or_default());
        // Last, so that nothing read above can be a successor's.
        if !self.is_still_there()? {
            return Ok(None);
        }
        let trainer = match done.is_some() || checkpoints.contains_key(&self.run.config.total_steps) {
            _ if is_running => TrainerState::Running,
            true => TrainerState::Finished,
            false => TrainerState::Gone,
        };
        self.saved.extend(done.flatten());
        Ok(Some(Look { trainer, saved: std::mem::take(&mut self.saved), checkpoints }))
    }

    fn epoch(&self, step: u64) -> f64 {
        self.run.config.epoch(step)
    }

    fn image_size(&self, step: u64) -> usize {
        self.settings.image_size.unwrap_or_else(|| self.run.config.phases.size_at(step, self.settings.boundary))
    }

    fn load(&mut self, step: u64, file: &Entry) -> Result<Loaded, LoadError> {
        let opened = foreign::read_whole(&*self.storage, &file.name, checkpoint::MAX_BYTES)
            .and_then(|bytes| foreign::open_native(&bytes, self.settings.told.weight_set));
        let mut read = Read::from(opened.map_err(|error| match error.into() {
            LoadError::Unsuitable(cause) => {
                LoadError::Fatal(anyhow!("cannot use {}: {cause}", self.storage.locate(&file.name)))
            }
            other => other,
        })?);
        let saved = read.native.clone().ok_or(LoadError::Damaged("it is another trainer's".into()))?;
        if saved.run_id != self.run.run_id {
            return Err(LoadError::Damaged("it belongs to another run".into()));
        }
        if saved.step != step {
            return Err(LoadError::Damaged(format!("it holds step {}, not the step in its name", saved.step)));
        }
        if self.settings.command.is_some() {
            read.model = Model::Unread;
        }
        let start = clock::read_start(&*self.storage).map_err(LoadError::Fatal)?.unwrap_or(self.run.started_at);
        let wall_hours = Some((saved.saved_at - start) / 3600.0).filter(|hours| *hours >= 0.0);
        if wall_hours.is_none() {
            log::warn!("{} was saved before the time in START, so its hours are left empty", file.name);
        }
        let is_as_trained = self.settings.image_size.is_none() && self.settings.boundary == PhaseBoundary::Own;
        Ok(Loaded {
            read,
            epoch: self.epoch(step),
            image_size: if is_as_trained { saved.image_size } else { self.image_size(step) },
            started_at: start,
            wall_hours,
            train_hours: Some(saved.train_seconds / 3600.0),
        })
    }
}

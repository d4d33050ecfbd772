//! The checkpoints of one evaluation, on the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use dawnwatch_core::run::clock::{self, Clock};
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::versioned;
use dawnwatch_core::run::watched::{self, LOGITS_SUFFIX, PassRecord, RECORD_SUFFIX};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_metrics::Target;
use dawnwatch_models::checkpoint::logits::TrainerLogits;
use dawnwatch_report::{Health, Point};
use dawnwatch_storage::{Storage, StorageHandle};

use crate::retention;

pub struct Shelf {
    pub names: EvalNames,
    folder: PathBuf,
    storage: StorageHandle,
    /// The steps that wait for a score, and when each was saved.
    unscored: BTreeMap<Step, WallTime>,
    /// Of the checkpoints that are kept.
    points: BTreeMap<Step, Point>,
    health: Health,
    last_step: Option<Step>,
    /// How many have been added by this process.
    pub added: usize,
}

pub fn write_start(folder: &Path, start: WallTime) -> Result<()> {
    clock::write_start(&*dawnwatch_storage::open(folder)?, start)?;
    // The evaluator takes a START whose own time differs for a copy.
    let time = UNIX_EPOCH + Duration::from_secs_f64(start.unix_seconds());
    Ok(File::options().write(true).open(folder.join(names::START))?.set_modified(time)?)
}

/// The files of the checkpoints in a folder, with their steps. The weights come first, since they make a checkpoint.
pub fn files(storage: &dyn Storage) -> Result<Vec<(Step, String)>> {
    let entries = storage.list("")?.unwrap_or_default().into_iter();
    let found: BTreeSet<_> = entries.filter_map(|entry| Some((watched::step_of(&entry.name)?, entry.name))).collect();
    Ok(found.into_iter().collect())
}

impl Shelf {
    pub fn open(run: &Path, name: &str, start: WallTime) -> Result<Self> {
        let names = if name.is_empty() { EvalNames::default() } else { name.parse().map_err(anyhow::Error::msg)? };
        let folder = if name.is_empty() { run.to_owned() } else { run.join(names.checkpoints()) };
        if !folder.join(names::START).exists() {
            write_start(&folder, start)?;
        }
        let storage = dawnwatch_storage::open(&folder)?;
        storage.delete(names::DONE)?;
        let mut unscored = BTreeMap::new();
        for (step, name) in files(&*storage)? {
            match storage.stat(&watched::checkpoint(step))? {
                Some(weights) => drop(unscored.insert(step, weights.modified.into())),
                None => storage.delete(&name)?,
            }
        }
        let last_step = unscored.keys().next_back().copied();
        Ok(Self {
            names,
            folder,
            storage,
            unscored,
            points: BTreeMap::new(),
            health: Health::default(),
            last_step,
            added: 0,
        })
    }

    /// Without weights, their file is empty.
    pub fn add(
        &mut self,
        step: Step,
        record: &PassRecord,
        logits: &TrainerLogits,
        weights: Option<&Path>,
    ) -> Result<()> {
        let name = watched::checkpoint(step);
        self.storage.publish(&format!("{name}{LOGITS_SUFFIX}"), &logits.to_bytes()?)?;
        self.storage.publish(&format!("{name}{RECORD_SUFFIX}"), &serde_json::to_vec(&versioned(record))?)?;
        let (path, partial) = (self.folder.join(&name), self.folder.join(format!("_{name}.partial")));
        match weights {
            // Several evaluations may have the same weights.
            Some(weights) => fs::hard_link(weights, &path)
                .or_else(|_| fs::copy(weights, &partial).and_then(|_| fs::rename(&partial, &path)))
                .with_context(|| format!("cannot write {}", path.display()))?,
            None => self.storage.publish(&name, &[])?,
        }
        self.unscored.insert(step, record.saved_at);
        (self.last_step, self.added) = (Some(step), self.added + 1);
        Ok(())
    }

    /// For a script that goes back to this step. Returns where the later checkpoints are, if there were any.
    pub fn set_aside_after(&mut self, step: Step) -> Result<Option<String>> {
        let later: Vec<_> = files(&*self.storage)?.into_iter().filter(|(other, _)| *other > step).collect();
        self.unscored.split_off(&step.next());
        self.last_step = self.unscored.keys().next_back().copied();
        let kept = names::kept_name(&*self.storage, "checkpoints")?;
        for (_, name) in &later {
            fs::create_dir_all(self.folder.join(&kept))?;
            self.storage.rename(name, &format!("{kept}/{name}"))?;
        }
        Ok((!later.is_empty()).then(|| self.storage.locate(&kept)))
    }

    /// Takes in the new scores, and deletes the checkpoints that they make needless.
    pub fn follow_scores(&mut self, outputs: &dyn Storage, target: Option<Target>) -> Result<()> {
        while let Some((&step, &saved_at)) = self.unscored.first_key_value() {
            let score = Score::read(outputs, &self.names, step)?;
            let Some(score) = score.filter(|score| score.evaluated_at >= saved_at) else { return Ok(()) };
            self.unscored.remove(&step);
            self.health.insert(&score);
            self.points.extend(score.covers_all_images().then(|| (step, Point::of(&score, Clock::Wall))));
            for step in retention::needless(&self.points, target) {
                self.points.remove(&step);
                for suffix in ["", RECORD_SUFFIX, LOGITS_SUFFIX] {
                    self.storage.delete(&format!("{}{suffix}", watched::checkpoint(step)))?;
                }
            }
        }
        Ok(())
    }

    pub fn is_scored(&self) -> bool {
        self.unscored.is_empty()
    }

    pub fn has_checkpoints(&self) -> bool {
        self.last_step.is_some()
    }

    pub fn meets(&self, target: Target) -> bool {
        self.points.values().any(|point| point.meets(target))
    }

    pub fn is_dead(&self) -> bool {
        self.health.death().is_some_and(|death| death.is_lasting(!self.is_scored()))
    }

    pub fn mark_unfinished(&self) -> Result<()> {
        self.storage.delete(names::DONE).map(drop)
    }

    pub fn mark_done(&self) -> Result<()> {
        self.last_step.map_or(Ok(()), |step| clock::write_done(&*self.storage, step))
    }
}

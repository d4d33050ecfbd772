//! What is recorded in and beside one checkpoint.

use anyhow::{Context, Result};
use dawnwatch_core::config::{ImageSize, WeightSet};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_models::checkpoint::{Kind, Location, folder_of};
use dawnwatch_storage::Storage;

use crate::flags::Flags;
use crate::record::{Reading, Record};
use crate::trainers::classes;
use crate::trainers::dawnwatch::{self, Dawnwatch};
use crate::trainers::interface::{Places, ReportedAccuracy, RunRecord, Trainer, TrainerMetrics};
use crate::trainers::unsupported::Setting;
use crate::watch::files::read_sidecar;

#[derive(Clone)]
pub struct Records {
    /// The checkpoint's path, for messages.
    pub path: String,
    pub kind: Kind,
    pub trainer: &'static dyn Trainer,
    /// What the trainer says of the run.
    pub run: RunRecord,
    /// What the JSON files beside the checkpoint say.
    pub sidecar: Sidecar,
    /// The size that the checkpoint holds, if it can differ from the next one's.
    pub own_size: Option<ImageSize>,
    /// The weights that the trainer validates, if the checkpoint has several sets.
    pub validated_weights: Option<WeightSet>,
    /// The trainer's own validation of this checkpoint, if the checkpoint holds it.
    pub accuracy: Option<ReportedAccuracy>,
    pub metrics: TrainerMetrics,
}

impl Records {
    /// `checkpoint` may be a held copy. The trainer's other files are read from `run`.
    pub fn read(run: &dyn Storage, checkpoint: &Location, flags: &Flags) -> Result<Self> {
        let (files, name, path) = (&*checkpoint.storage, &*checkpoint.name, checkpoint.path());
        if let Some(own) = dawnwatch::describe_checkpoint(files, name)? {
            let sidecar = read_sidecar(run, files, name, &Default::default(), flags)?;
            let own_size = own.transform.size.as_ref().map(|size| size.value);
            return Ok(Self { path, sidecar, own_size, ..Self::of_own_trainer(own) });
        }
        let record @ Record { trainer, content } =
            &match files.stat(name)?.map(|file| Record::read(files, &file)).transpose()? {
                Some(Reading::Whole(record)) => record,
                _ => Record::EMPTY,
            };
        let sidecar = read_sidecar(run, files, name, &record.facts(name), flags)?;
        let described = trainer.describe(content, Places { run, files, folder: folder_of(name) });
        let mut run = described.with_context(|| format!("cannot use {path}"))?;
        if run.classes.is_none() {
            run.classes = run.unsupported.follow(Setting::Classes, &path, classes::listed_in(content));
        }
        Ok(Self {
            run,
            path,
            kind: Kind::of(name),
            trainer: *trainer,
            sidecar,
            own_size: record.facts(name).image_size,
            accuracy: record.facts(name).accuracy,
            metrics: record.facts(name).metrics,
            validated_weights: trainer.validated_weights(content),
        })
    }

    /// It needs no checkpoint.
    pub fn of_own_run(run: &RunFile) -> Self {
        Self::of_own_trainer(dawnwatch::describe_run(run))
    }

    fn of_own_trainer(run: RunRecord) -> Self {
        Self {
            path: String::new(),
            kind: Kind::Tensors,
            trainer: &Dawnwatch,
            run,
            sidecar: Sidecar::default(),
            own_size: None,
            validated_weights: None,
            accuracy: None,
            metrics: TrainerMetrics::new(),
        }
    }

    /// Whether its training is known never to look for `STOP`.
    pub fn ignores_stop(&self) -> bool {
        self.trainer.ignores_stop() || self.run.logits_are_for.is_some()
    }

    /// Whether our trainer wrote it.
    pub fn is_native(&self) -> bool {
        self.run.run_id.is_some()
    }

    /// If we trained or exported it.
    pub fn run_id(&self) -> Option<&str> {
        self.run.run_id.as_deref().or(self.sidecar.run_id.as_deref())
    }
}

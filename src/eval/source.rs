//! What the evaluator needs to know of a model directory, whoever writes it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::classifier::Model;
use super::validation::Validation;
use super::{Job, own_run};
use crate::run::names;
use crate::run::run_file::RunFile;
use crate::run::score::Conditions;
use crate::storage::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainerState {
    Running,
    Finished,
    /// Ended before the last step; it may resume.
    Gone,
}

/// The directory at one moment. The listing is taken last, so it shows all that the rest implies.
pub struct Look {
    pub trainer: TrainerState,
    /// Steps newly known to have been saved.
    pub saved: Vec<u64>,
    pub checkpoints: BTreeMap<u64, Entry>,
}

pub struct Loaded {
    pub model: Model,
    /// Tells these weights from any others.
    pub hash: String,
    pub image_size: usize,
    pub wall_hours: Option<f64>,
    pub train_hours: Option<f64>,
}

pub enum LoadError {
    /// Deleted since the listing.
    Gone,
    /// Damaged, or not whole yet.
    Damaged(String),
    /// The fault may lie outside the file, and pass.
    Unreadable(anyhow::Error),
    /// Only the user can put it right.
    Fatal(anyhow::Error),
}

pub trait Source {
    /// `None` if the directory no longer holds this run.
    fn look(&mut self) -> Result<Option<Look>>;

    fn epoch(&self, step: u64) -> f64;

    /// The size to score a step at.
    fn image_size(&self, step: u64) -> usize;

    fn load(&mut self, step: u64, file: &Entry) -> Result<Loaded, LoadError>;
}

/// A run, and what to score it on.
pub struct Subject {
    pub source: Box<dyn Source>,
    pub validation: Validation,
    pub conditions: Conditions,
}

pub enum Arrival {
    Ready(Box<Subject>),
    /// What is not there yet.
    Missing(String),
}

pub fn recognise(job: Job) -> Result<Arrival> {
    let (storage, place) = (job.model_dir, job.model_dir.locate(""));
    if let Some(run) = RunFile::read(&**storage)? {
        return Ok(Arrival::Ready(Box::new(own_run::open(storage.clone(), run, job.settings)?)));
    }
    Ok(Arrival::Missing(match storage.stat("")? {
        None => format!("{place} does not exist"),
        Some(_) => format!("{place} has no {}", names::RUN),
    }))
}

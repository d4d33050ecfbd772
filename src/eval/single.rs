//! `--checkpoint`: one file, scored without a record or read for export.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::classifier::{Classifier, Model};
use super::examiner::{Examined, Examiner, Turn};
use super::foreign::treatment::Treatment;
use super::latency::Timed;
use super::reading::Read;
use super::source::LoadError;
use super::validation::Validation;
use super::{Settings, own_run};
use crate::checkpoint::Location;
use crate::checkpoint::native::Metadata;
use crate::compute::Compute;
use crate::config::{FloatType, Lacks};
use crate::model::Weights;
use crate::progress::Report;
use crate::run::clock;
use crate::run::run_file::RunFile;
use crate::run::score::Tally;

pub struct Scored {
    pub image_size: usize,
    pub tally: Tally,
    pub predictions: Option<Vec<u8>>,
}

/// One file, read, with what is known of it.
struct Single {
    treatment: Treatment,
    read: Read,
    /// It knows the data, and which of it was held out.
    run: Option<RunFile>,
    image_size: usize,
}

fn explain(place: &str, error: LoadError) -> anyhow::Error {
    match error {
        LoadError::Damaged(cause) | LoadError::Unsuitable(cause) | LoadError::Failed(cause) => {
            anyhow!("cannot use {place}: {cause}")
        }
        LoadError::Unreadable(error) | LoadError::Fatal(error) => error,
        LoadError::Gone | LoadError::Early => anyhow!("{place} is no longer there"),
    }
}

impl Single {
    fn open(location: &Location, settings: &Settings) -> Result<Self> {
        let (storage, name) = (&*location.storage, &location.name);
        let treatment = Treatment::of(storage, name, settings)?;
        let read = Read::from_file(storage, name, &treatment.sidecar, settings)
            .map_err(|error| explain(&location.path(), error))?;
        let [beside, above] = location.homes();
        let is_its_run = |run: &RunFile| treatment.run_id() == Some(&run.run_id);
        let run = RunFile::read_if_ours(&*beside)?
            .filter(is_its_run)
            .or_else(|| RunFile::read(&*above).ok()?.filter(is_its_run));
        let saved_size = treatment.native.as_ref().map(|saved| saved.image_size);
        let image_size = settings.image_size.or(saved_size).unwrap_or_else(|| read.own_size(&treatment.sidecar));
        Ok(Self { treatment, read, run, image_size })
    }
}

/// A checkpoint's weights, all that an export has to say of them, and their run if it is at hand.
pub fn for_export(location: &Location, settings: &Settings) -> Result<(Weights, Metadata, Option<RunFile>)> {
    let Single { treatment, read, run, image_size } = Single::open(location, settings)?;
    let Read { model: Model::Network(weights), spec: Some(model), native, hash, .. } = read else {
        bail!("{} is an export already; give the checkpoint that it was made from", location.path());
    };
    ensure!(weights.are_finite(), "{} has weights that are not finite; choose an earlier one", location.path());
    let count = weights.architecture.classes;
    let classes = match (&settings.classes, treatment.classes) {
        (Some(list), own) => {
            let listed = list.names.len();
            ensure!(
                listed == count,
                "{} names {listed} classes, and the model has {count}; write one a line, with no title",
                list.origin
            );
            own_run::check_order(&list.names, &own.unwrap_or_default())?;
            list.names.clone()
        }
        (None, own) => own
            .filter(|names| names.len() == count)
            .unwrap_or_else(|| (0..count).map(|label| label.to_string()).collect()),
    };
    let preprocessing = treatment.preprocessing;
    let metadata = match native {
        Some(saved) => Metadata { image_size, classes, preprocessing, ..saved },
        None => Metadata {
            run_id: hash,
            step: 0,
            epoch: 0.0,
            image_size,
            saved_at: clock::now(),
            train_seconds: 0.0,
            model,
            classes,
            preprocessing,
        },
    };
    Ok((weights, metadata, run))
}

/// A checkpoint, what to score it with, and at which size.
fn for_scoring(location: &Location, settings: &Settings, compute: &Compute) -> Result<(Model, Examiner, usize)> {
    let (Single { treatment, read, run, image_size }, place) = (Single::open(location, settings)?, location.path());
    let examiner = match (&settings.command, run) {
        (command, Some(run)) if command.is_some() || !settings.told.ignore_saved_preprocessing => {
            own_run::examiner(&run, settings)?
        }
        (Some(command), _) => Examiner::Command(command.on(settings.source.as_ref())?),
        (None, _) => Examiner::Images(Box::new(treatment.validation(settings, None)?)),
    };
    if settings.image_size.is_none() && (settings.told.schedule.phases.is_some() || settings.told.recipe.is_some()) {
        log::warn!("phases are unused for one checkpoint; --image_size gives its size");
    }
    let weights = read.weight_set.map(|set| format!(" ({set} weights)")).unwrap_or_default();
    log::info!("scoring {place}{weights} with {}", examiner.describe(compute));
    log::info!("preprocessing: {image_size} pixels, {}", examiner.method(compute));
    Ok((read.model, examiner, image_size))
}

pub fn score(location: &Location, settings: &Settings, report: Report) -> Result<Scored> {
    let (compute, place) = (Compute::select(&settings.hardware)?, location.path());
    let (model, mut examiner, image_size) = for_scoring(location, settings, &compute)?;
    let turn = Turn { place: &place, step: None, image_size, settings, compute: &compute, report };
    let Examined { tally, table, .. } = examiner.examine(model, &turn).map_err(|error| explain(&place, error))?;
    Ok(Scored { image_size, tally, predictions: table })
}

fn with_images(location: &Location, settings: &Settings, compute: &Compute) -> Result<(Model, Validation, usize)> {
    match for_scoring(location, settings, compute)? {
        (model, Examiner::Images(validation), size) => Ok((model, *validation, size)),
        _ => bail!("--eval_command reads the images itself; leave it out"),
    }
}

/// Scores one image at a time. Also returns each one's seconds.
pub fn time(location: &Location, settings: &Settings, compute: &Compute) -> Result<(Tally, Vec<f64>)> {
    let (model, mut validation, size) = with_images(location, settings, compute)?;
    ensure!(
        matches!(model, Model::Network(_)) || (compute.is_cpu() && compute.dtype == FloatType::Fp32),
        Lacks(format!("{} can only be run on the CPU, as it is; give --device cpu and no --dtype", location.path()))
    );
    let timed = Timed::warmed_up(model.prepare(compute, size, 1)?, size, compute.is_cpu())?;
    validation.check_classes(timed.classes()).with_context(|| format!("cannot use {}", location.path()))?;
    Ok((validation.score(&timed, size, &drop)?.0, timed.seconds()))
}

/// Passes on each validation image as the checkpoint's network is given it, and its label.
pub fn for_each_input(
    location: &Location,
    settings: &Settings,
    visit: impl FnMut(&[f32], usize) -> Result<()>,
) -> Result<()> {
    let (model, mut validation, size) = with_images(location, settings, &Compute::cpu(settings.hardware.kernels))?;
    if let Model::Network(weights) = model {
        validation
            .check_classes(weights.architecture.classes)
            .with_context(|| format!("cannot use {}", location.path()))?;
    }
    validation.for_each_input(size, visit)
}

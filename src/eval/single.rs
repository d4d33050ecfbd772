//! `--checkpoint`: scoring one file, and keeping no record of it.

use anyhow::{Result, anyhow};

use super::examiner::{Examiner, Turn};
use super::foreign::treatment::Treatment;
use super::reading::Read;
use super::source::LoadError;
use super::{Settings, own_run};
use crate::checkpoint::Location;
use crate::compute::Compute;
use crate::progress::Report;
use crate::run::run_file::RunFile;
use crate::run::score::Tally;

pub struct Scored {
    pub image_size: usize,
    pub tally: Tally,
    pub predictions: Option<Vec<u8>>,
}

pub fn score(location: &Location, settings: &Settings, report: Report) -> Result<Scored> {
    let (storage, name, place) = (&*location.storage, &location.name, location.path());
    let explain = |error| match error {
        LoadError::Damaged(cause) | LoadError::Unsuitable(cause) | LoadError::Failed(cause) => {
            anyhow!("cannot use {place}: {cause}")
        }
        LoadError::Unreadable(error) | LoadError::Fatal(error) => error,
        LoadError::Gone | LoadError::Early => anyhow!("{place} is no longer there"),
    };
    let (compute, treatment) = (Compute::select(&settings.hardware)?, Treatment::of(storage, name, settings)?);
    let read = Read::from_file(storage, name, &treatment.sidecar, settings).map_err(explain)?;
    let saved = treatment.native.as_ref();
    // Its run knows the data, and which of it was held out.
    let run = RunFile::read_if_ours(storage)?.filter(|run| saved.is_some_and(|saved| saved.run_id == run.run_id));
    let mut examiner = match (&settings.command, run) {
        (command, Some(run)) if command.is_some() || !settings.told.ignore_saved_preprocessing => {
            own_run::examiner(&run, settings)?
        }
        (Some(command), _) => Examiner::Command(command.on(settings.source.as_ref())?),
        (None, _) => Examiner::Images(Box::new(treatment.validation(settings, None)?)),
    };
    let image_size = settings
        .image_size
        .or(saved.map(|saved| saved.image_size))
        .unwrap_or_else(|| read.own_size(&treatment.sidecar));
    if settings.image_size.is_none() && (settings.told.schedule.phases.is_some() || settings.told.recipe.is_some()) {
        log::warn!("phases are unused for one checkpoint; --image_size gives its size");
    }
    let weights = read.weight_set.map(|set| format!(" ({set} weights)")).unwrap_or_default();
    log::info!("scoring {place}{weights} with {}", examiner.describe(&compute));
    log::info!("preprocessing: {image_size} pixels, {}", examiner.method(&compute));
    let turn = Turn { place: &place, step: None, image_size, settings, compute: &compute, report };
    let (tally, predictions) = examiner.examine(read.model, &turn).map_err(explain)?;
    Ok(Scored { image_size, tally, predictions })
}

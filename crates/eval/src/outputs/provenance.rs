//! What a comparison of runs needs besides their scores: the hyperparameters, and where the images are.

use anyhow::Result;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::image_place::ImagePlace;

use super::interface::{Output, OutputContext};
use crate::attempt::NewScore;
use crate::run_directory::OpenedRun;

pub struct Provenance {
    hyperparameters: Hyperparameters,
    image_place: Option<ImagePlace>,
    is_written: bool,
}

impl Provenance {
    pub fn new(run: &OpenedRun) -> Self {
        Self { hyperparameters: run.hyperparameters.clone(), image_place: run.image_place.clone(), is_written: false }
    }

    fn store(&mut self, &mut OutputContext { storage, settings, .. }: &mut OutputContext) -> Result<()> {
        if self.is_written {
            return Ok(());
        }
        let names = &settings.names;
        if Hyperparameters::read(storage, names)?.unwrap_or_default() != self.hyperparameters {
            self.hyperparameters.write(storage, names)?;
        }
        if let Some(place) = &self.image_place
            && ImagePlace::read(storage, names)?.as_ref() != Some(place)
        {
            place.write(storage, names)?;
        }
        self.is_written = true;
        Ok(())
    }
}

impl Output for Provenance {
    /// So that a run has its name as soon as it has a row.
    fn before_score(&mut self, _new: &NewScore, context: &mut OutputContext) -> Result<()> {
        let _tried_again_by_write = self.store(context);
        Ok(())
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        if context.scores.points().is_empty() { Ok(()) } else { self.store(context) }
    }
}

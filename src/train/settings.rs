//! What the flags ask of the trainer.

use std::path::PathBuf;
use std::time::Duration;

use super::ranks::Ranks;
use super::retention::Retention;
use crate::checkpoint::Location;
use crate::config::{DataSource, Hardware, Overrides, RecipeName, RunConfig, WeightSet};
use crate::data::ClassList;

#[derive(Clone)]
pub struct Settings {
    pub source: DataSource,
    pub small_copies: Option<PathBuf>,
    pub classes: Option<ClassList>,
    pub class_count: Option<usize>,
    pub val_split: Option<f64>,
    /// `None` lets the data choose.
    pub recipe: Option<RecipeName>,
    pub overrides: Overrides,
    /// Weights to start from, and which of their sets.
    pub init: Option<(Location, Option<WeightSet>)>,
    /// `--num_train_images`, which is only checked.
    pub train_images: Option<usize>,
    pub hardware: Hardware,
    pub ranks: Ranks,
    pub cache_bytes: usize,
    pub log_steps: u64,
    pub save_every: SaveEvery,
    pub retention: Retention,
}

/// When to save, besides each phase's end and the last step.
#[derive(Clone, Copy, Debug)]
pub enum SaveEvery {
    Epoch,
    Steps(u64),
    Seconds(f64),
}

impl SaveEvery {
    pub(super) fn is_due(self, config: &RunConfig, step: u64, since_last_save: Duration) -> bool {
        let is_periodic = match self {
            Self::Epoch => step % config.steps_per_epoch == 0,
            Self::Steps(steps) => step.is_multiple_of(steps),
            Self::Seconds(seconds) => since_last_save.as_secs_f64() >= seconds,
        };
        is_periodic || step == config.total_steps || config.phases.one_ends_at(step)
    }
}

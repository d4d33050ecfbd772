//! What the flags ask of the trainer.

use std::path::PathBuf;
use std::time::Duration;

use dawnwatch_core::config::{DataSource, Hardware, Overrides, RecipeName, RunConfig, WeightSet};
use dawnwatch_core::units::Step;
use dawnwatch_data::ClassList;
use dawnwatch_models::checkpoint::Location;

use super::ranks::Ranks;
use super::retention::Retention;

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
    /// `--init_checkpoint`.
    pub init: Option<Location>,
    /// Which of its sets of weights to start from.
    pub init_weight_set: Option<WeightSet>,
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
    Interval(Duration),
}

impl SaveEvery {
    pub(super) fn is_due(self, config: &RunConfig, step: Step, since_last_save: Duration) -> bool {
        let is_periodic = match self {
            Self::Epoch => step.0 % config.steps_per_epoch == 0,
            Self::Steps(steps) => step.0.is_multiple_of(steps),
            Self::Interval(interval) => since_last_save >= interval,
        };
        is_periodic || step == config.total_steps || config.phases.one_ends_at(step)
    }
}

//! The flags that bear on how a run is read.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use dawnwatch_core::config::{
    Crop, DataSource, ImageSize, Interpolation, Normalization, PhaseBoundary, PhaseList, Preprocessing, RecipeName,
    Tta, WeightSet,
};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::ClassList;
use dawnwatch_models::checkpoint::NetworkRecipe;

use crate::pattern::Pattern;

#[derive(Clone, Default)]
pub struct Flags {
    pub purpose: Purpose,
    pub pattern: Option<Pattern>,
    pub weight_set: Option<WeightSet>,
    /// `None` scores each checkpoint at the size it was trained at.
    pub image_size: Option<ImageSize>,
    pub boundary: PhaseBoundary,
    pub start_time: Option<WallTime>,
    pub schedule: ScheduleFlags,
    pub preprocessing: PreprocessingFlags,
    pub data: DataSettings,
    pub network: Option<NetworkRecipe>,
    /// `--engine pytorch`.
    pub wants_pytorch: bool,
    pub tta: Option<Tta>,
    /// Whether `--dtype` asks for another type than f32.
    pub has_other_dtype: bool,
    /// `--eval_name`, or nothing.
    pub eval_name: String,
    pub stops_at_target: bool,
    /// Whether the image size is among the arguments of `--eval_command`.
    pub command_takes_size: bool,
    /// Whether rows that were scored in another way are set aside, and not refused.
    pub rescore: bool,
    pub clock: Clock,
    /// The names of the given flags that a `run.json` makes needless.
    pub superseded_by_run_json: Vec<String>,
}

/// What the checkpoints are read for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Scoring,
    /// `--eval_command`, which reads the checkpoints and the images itself.
    Command,
    /// The network as it is scored, without any images.
    Weights,
    /// The same, but a file that has a plain ResNet's tensors is taken for one unless something names another network.
    Export,
}

impl Purpose {
    pub fn needs_images(self) -> bool {
        matches!(self, Self::Scoring | Self::Command)
    }
}

impl Flags {
    pub fn is_named(&self) -> bool {
        !self.eval_name.is_empty()
    }

    pub fn has_command(&self) -> bool {
        self.purpose == Purpose::Command
    }
}

/// Another trainer's schedule, as far as flags give it.
#[derive(Clone, Default)]
pub struct ScheduleFlags {
    pub recipe: Option<RecipeName>,
    pub phases: Option<PhaseList<ImageSize>>,
    pub epochs: Option<f64>,
    pub last_step: Option<Step>,
    pub steps_per_epoch: Option<u64>,
    pub train_images: Option<u64>,
    pub batch_size: Option<u64>,
}

impl ScheduleFlags {
    pub fn gives_epoch_length(&self) -> bool {
        self.steps_per_epoch.or(self.train_images).is_some()
    }
}

/// Another trainer's preprocessing, as far as flags give it.
#[derive(Clone, Copy, Default)]
pub struct PreprocessingFlags {
    pub interpolation: Option<Interpolation>,
    pub crop_pct: Option<Crop>,
    pub mean: Option<[f32; 3]>,
    pub std: Option<[f32; 3]>,
    /// Whether to leave the recorded preprocessing unread, even for what no flag gives.
    pub ignore_saved: bool,
}

impl PreprocessingFlags {
    /// With the parts that are given in place of these.
    pub fn over(&self, earlier: Preprocessing) -> Preprocessing {
        let normalization = match (earlier.normalization, self.mean, self.std) {
            (Normalization::Fixed { mean, std }, ..) => {
                Normalization::Fixed { mean: self.mean.unwrap_or(mean), std: self.std.unwrap_or(std) }
            }
            (_, Some(mean), Some(std)) => Normalization::Fixed { mean, std },
            (per_image, ..) => per_image,
        };
        let framing = self.crop_pct.map_or(earlier.framing, |crop| earlier.framing.with_crop(crop));
        Preprocessing {
            framing,
            normalization,
            interpolation: self.interpolation.unwrap_or(earlier.interpolation),
            ..earlier
        }
    }
}

/// Which images are scored.
#[derive(Clone, Default)]
pub struct DataSettings {
    /// `None` takes the run's own.
    pub source: Option<DataSource>,
    /// `--data_dir`, where it names snapshots and not images.
    pub snapshots: Option<PathBuf>,
    /// `--data_dir_small`.
    pub small_copies: Option<PathBuf>,
    pub classes: Option<ClassList>,
    pub class_count: Option<usize>,
    /// `--val_split 1`.
    pub is_all_validation: bool,
    pub cache_bytes: usize,
}

/// `--classes` may rename a model's classes, but must not reorder them.
pub fn check_class_order(listed: &[String], trained: &[String]) -> Result<()> {
    let trained_names: HashSet<_> = trained.iter().collect();
    for (listed, trained) in listed.iter().zip(trained) {
        ensure!(
            listed == trained || !trained_names.contains(listed),
            "--classes has `{listed}` where the model was trained with `{trained}`; leave it out, or keep that order"
        );
    }
    Ok(())
}

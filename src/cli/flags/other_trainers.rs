//! What other trainers' checkpoints may not say of themselves.

use std::path::PathBuf;

use clap::Args;
use dawnwatch_core::config::{Crop, Interpolation};
use dawnwatch_eval::Engine;
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_runs::pattern::Pattern;

use super::heading;
use super::values::{MAX_STEPS, accuracy, channels, count, crop, time};

/// How to read another trainer's model directory.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::OTHER_TRAINERS)]
pub struct PatternFlag {
    /// Checkpoints' paths in the model directory, with a group named step, epoch, or epoch0 (counted from zero)
    #[arg(long, value_name = "REGEX")]
    pub checkpoint_pattern: Option<Pattern>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::OTHER_TRAINERS)]
pub struct OtherTrainerFlags {
    #[command(flatten)]
    pub pattern: PatternFlag,
    /// The steps in an epoch, where the run does not record its epochs
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub steps_per_epoch: Option<usize>,
    /// What hours count from, in place of START: Unix seconds, or 2026-01-31T09:30:00Z
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub start_time: Option<f64>,
    /// 1 says that all of --data_dir is for validation, where nothing calls it so
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub val_split: Option<f64>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::OTHER_TRAINERS)]
pub struct PreprocessingFlags {
    /// How images are resized [default: as the run records, or bilinear]
    #[arg(long, value_name = "FILTER", ignore_case = true)]
    pub interpolation: Option<Interpolation>,
    /// The share of the shorter side that is scored (over 1, the image is padded), or squash for the whole image
    /// [default: as the run records, or 0.875, or 1 for small images]
    #[arg(long, value_name = "SHARE", value_parser = crop)]
    pub crop_pct: Option<Crop>,
    /// Each channel's mean, from 0 to 1 [default: as the run records, or 0.485,0.456,0.406]
    #[arg(long, value_name = "R,G,B", value_parser = channels)]
    pub mean: Option<[f32; 3]>,
    /// Each channel's deviation [default: as the run records, or 0.229,0.224,0.225]
    #[arg(long, value_name = "R,G,B", value_parser = channels)]
    pub std: Option<[f32; 3]>,
    /// Leave the size and the preprocessing that the run records unread
    #[arg(long)]
    pub ignore_saved_preprocessing: bool,
}

/// For a network that is no plain ResNet.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::OTHER_TRAINERS)]
pub struct NetworkFlags {
    /// resnet, timm:NAME, torchvision:NAME, or FILE.py:FUNCTION that returns the model [default: as the run records]
    #[arg(long, value_name = "NAME")]
    pub network: Option<NetworkRecipe>,
    /// pytorch scores in your own PyTorch, on its GPU if it has one. auto does so only where ours cannot
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub engine: Engine,
    /// The Python that builds networks [default: the one that dawnwatch is in]
    #[arg(long, value_name = "PROGRAM")]
    pub python: Option<PathBuf>,
}

impl NetworkFlags {
    /// Without the flag, that of the environment that this program is installed in, or else the usual one.
    pub fn python(&self) -> PathBuf {
        let beside = || {
            let folder = std::env::current_exe().and_then(std::fs::canonicalize).ok()?.parent()?.to_owned();
            ["python3", "python.exe", "../python.exe"]
                .map(|name| folder.join(name))
                .into_iter()
                .find(|path| path.is_file())
        };
        self.python.clone().or_else(beside).unwrap_or_else(|| if cfg!(windows) { "python" } else { "python3" }.into())
    }
}

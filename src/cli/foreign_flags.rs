//! The flags for other trainers' checkpoints and command lines.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::flags::{EVALUATION, MAX_STEPS, OTHER_TRAINERS, TPU_SCRIPT};
use super::values::{above_zero, channels, count, crop_share, time};
use crate::config::Interpolation;
use crate::eval::{Pattern, ScorerCommand};

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = OTHER_TRAINERS)]
pub struct Foreign {
    /// One checkpoint in place of --model_dir: a file, a model's folder, or hf:OWNER/MODEL
    #[arg(long, value_name = "FILE", conflicts_with = "model_dir")]
    pub checkpoint: Option<PathBuf>,
    /// Checkpoints' paths in the model directory, with a group named step, epoch, or epoch0 (counted from zero)
    #[arg(long, value_name = "REGEX")]
    pub checkpoint_pattern: Option<Pattern>,
    /// The steps in an epoch
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub steps_per_epoch: Option<usize>,
    /// What hours count from, in place of START: Unix seconds, or 2026-01-31T09:30:00Z
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub start_time: Option<f64>,
    /// How images are resized [default: bilinear]
    #[arg(long, value_name = "FILTER", ignore_case = true)]
    pub interpolation: Option<Interpolation>,
    /// The share of the shorter side that is scored [default: 0.875]
    #[arg(long, value_name = "SHARE", value_parser = crop_share)]
    pub crop_pct: Option<f64>,
    /// Each channel's mean, from 0 to 1 [default: 0.485,0.456,0.406]
    #[arg(long, value_name = "R,G,B", value_parser = channels)]
    pub mean: Option<[f32; 3]>,
    /// Each channel's deviation [default: 0.229,0.224,0.225]
    #[arg(long, value_name = "R,G,B", value_parser = channels)]
    pub std: Option<[f32; 3]>,
    /// Use the four flags above even where config.json or preprocessor_config.json gives the preprocessing
    #[arg(long)]
    pub ignore_saved_preprocessing: bool,
    /// A program that scores a checkpoint: it gets the path and the size, and prints one JSON object
    #[arg(long, value_name = "COMMAND", help_heading = EVALUATION, conflicts_with_all = ["save_predictions", "eval_steps", "weights", "tta", "slices"])]
    pub eval_command: Option<ScorerCommand>,
    /// How long --eval_command may take for one checkpoint
    #[arg(long, value_name = "SECS", help_heading = EVALUATION, default_value = "3600", value_parser = above_zero)]
    pub eval_command_timeout: f64,
}

const SCRIPT_SWITCHES: [&str; 5] =
    ["use_tpu", "transpose_input", "skip_host_call", "use_cache", "use_async_checkpointing"];
const SCRIPT_VALUES: [&str; 11] = [
    "tpu",
    "tpu_name",
    "tpu_zone",
    "gcp_project",
    "master",
    "num_cores",
    "data_format",
    "num_parallel_calls",
    "steps_per_eval",
    "profile_every_n_steps",
    "export_dir",
];

/// Flags that are read and dropped, so that the script's command line works unchanged.
pub struct TpuScript {
    pub is_used: bool,
}

impl Args for TpuScript {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name).help_heading(TPU_SCRIPT);
        command.args(SCRIPT_SWITCHES.map(|name| flag(name).action(ArgAction::SetTrue))).args(SCRIPT_VALUES.map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TpuScript {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |name: &&str| matches.value_source(name) == Some(ValueSource::CommandLine);
        Ok(Self { is_used: SCRIPT_SWITCHES.iter().chain(&SCRIPT_VALUES).any(is_given) })
    }

    fn update_from_arg_matches(&mut self, _: &ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}

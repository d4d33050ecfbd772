//! The groups that most modes share.

use std::path::PathBuf;

use clap::Args;
use dawnwatch_core::config::WeightSet;

use super::{
    ClassesFlag, DataFlags, HardwareFlags, ImageSizeFlag, LoadingFlags, ScheduleFlags, SmallCopiesFlag, ThreadsFlag,
};
use crate::benchmark::ChildTask;
use crate::cli::Mode;

/// What every mode takes.
#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = None)]
pub struct CommandFlags {
    /// What to do; `--mode X --help` shows that mode's flags
    #[arg(long, ignore_case = true)]
    pub mode: Option<Mode>,
    /// A TOML file of `flag = value` lines; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = None)]
pub struct ModelDirFlag {
    /// The run's directory [default when training: a new one under runs/]
    #[arg(id = "model_dir", long = "model_dir", value_name = "DIR")]
    pub path: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = None)]
pub struct WeightsFlag {
    /// Which weights to take from a checkpoint that has a moving average too [default: raw]
    #[arg(id = "weights", long = "weights", value_name = "WEIGHTS", ignore_case = true)]
    pub set: Option<WeightSet>,
}

/// What one of our commands tells another that it starts.
#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = None)]
pub struct ChildFlags {
    /// Set by `train_and_eval` for the evaluator that it starts
    #[arg(long, hide = true)]
    pub supervised: bool,
    /// Set by the harness for the commands that it starts
    #[arg(long, hide = true)]
    pub for_benchmark: Option<ChildTask>,
}

impl ChildFlags {
    pub fn is_in_a_benchmark(&self) -> bool {
        self.for_benchmark.is_some()
    }
}

/// What every mode that opens a model takes, which is all but `report`.
#[derive(Args, Clone)]
pub struct ModelFlags {
    #[command(flatten)]
    pub weights: WeightsFlag,
    #[command(flatten)]
    pub data: DataFlags,
    #[command(flatten)]
    pub classes: ClassesFlag,
    #[command(flatten)]
    pub image_size: ImageSizeFlag,
    #[command(flatten)]
    pub threads: ThreadsFlag,
}

/// What the trainer and the evaluator both take, beyond [`ModelFlags`].
#[derive(Args, Clone)]
pub struct RunFlags {
    #[command(flatten)]
    pub small_copies: SmallCopiesFlag,
    #[command(flatten)]
    pub loading: LoadingFlags,
    #[command(flatten)]
    pub schedule: ScheduleFlags,
    #[command(flatten)]
    pub hardware: HardwareFlags,
}

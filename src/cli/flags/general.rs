//! The groups that most modes share.

use std::path::{Path, PathBuf};

use clap::Args;
use dawnwatch_core::config::MAX_CLASSES;

use super::hardware::HardwareFlags;
use super::heading;
use super::training::ScheduleFlags;
use super::values::count;
use crate::benchmark::ChildTask;

/// The id of the path that stands for `--model_dir`.
pub const MODEL_DIR: &str = "MODEL_DIR";

#[derive(Args)]
pub struct ConfigFlag {
    /// A TOML file of `flag = value` lines; flags override it
    #[arg(id = "config", long = "config", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct ModelDirFlag {
    /// The run's directory [default when training: a new one under runs/]
    #[arg(id = MODEL_DIR, value_name = MODEL_DIR)]
    positional: Option<PathBuf>,
    /// The same as MODEL_DIR
    #[arg(long, value_name = "DIR", conflicts_with = MODEL_DIR)]
    model_dir: Option<PathBuf>,
}

impl ModelDirFlag {
    pub fn path(&self) -> Option<&Path> {
        self.positional.as_deref().or(self.model_dir.as_deref())
    }
}

/// A whole run, or one checkpoint.
#[derive(Args)]
pub struct SourceFlags {
    #[command(flatten)]
    pub model_dir: ModelDirFlag,
    /// One checkpoint in place of a model directory: a file, a model's folder, or hf:OWNER/MODEL
    #[arg(long, value_name = "FILE", conflicts_with_all = [MODEL_DIR, "model_dir"])]
    pub checkpoint: Option<PathBuf>,
}

/// What one of our commands tells another that it starts.
#[derive(Args, Clone, Copy, Default)]
#[command(rename_all = "snake_case")]
pub struct ChildFlags {
    /// Set by a trainer for the evaluator that it starts
    #[arg(long, hide = true)]
    pub supervised: bool,
    /// Set by the harness for the commands that it starts
    #[arg(long, hide = true)]
    pub for_benchmark: Option<ChildTask>,
}

impl ChildFlags {
    pub fn is_in_a_benchmark(self) -> bool {
        self.for_benchmark.is_some()
    }
}

/// What the trainer and the evaluator both take, and an export does not.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct RunFlags {
    /// Small copies of the same images, for the first phase
    #[arg(long, value_name = "DIR")]
    pub data_dir_small: Option<PathBuf>,
    /// The number of classes, checked against the data
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_CLASSES))]
    pub num_label_classes: Option<usize>,
    /// Memory for decoded images; a trainer decodes the rest again, and an evaluator keeps them on disk
    #[arg(long, value_name = "MB", default_value = "1024", value_parser = count(0..=1 << 30))]
    pub cache_mb: usize,
    #[command(flatten)]
    pub schedule: ScheduleFlags,
    #[command(flatten)]
    pub hardware: HardwareFlags,
}

impl RunFlags {
    pub fn cache_bytes(&self) -> usize {
        self.cache_mb << 20
    }
}

//! Which images, and how they are read.

use std::path::PathBuf;

use clap::Args;
use dawnwatch_core::config::{ImageSize, WeightSet};
use dawnwatch_data::download::PublicData;

use super::heading;
use super::values::count;

/// Where the images are.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct DataFlags {
    /// Image folders, CIFAR binary files, IDX files or TFRecords
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A public data set, downloaded once
    #[arg(long, value_name = "NAME", ignore_case = true, conflicts_with = "data_dir")]
    pub dataset: Option<PublicData>,
    /// Another address that serves the files of --dataset
    #[arg(long, value_name = "URL", requires = "dataset")]
    pub dataset_mirror: Option<String>,
}

/// What every mode that opens a model takes.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct ModelFlags {
    #[command(flatten)]
    pub data: DataFlags,
    /// Class names, one a line, in label order
    #[arg(long, value_name = "FILE")]
    pub classes: Option<PathBuf>,
    /// One size to score at, such as 224 or 32x64 (height first), and to train at unless --phases is given
    #[arg(long, value_name = "PIXELS")]
    pub image_size: Option<ImageSize>,
    /// Which weights to take from a checkpoint that has a moving average too [default: raw]
    #[arg(long, value_name = "WEIGHTS", ignore_case = true, help_heading = heading::OTHER_TRAINERS)]
    pub weights: Option<WeightSet>,
    /// CPU threads [default: every core]
    #[arg(long, value_name = "N", value_parser = count(1..=1024), help_heading = heading::HARDWARE)]
    pub threads: Option<usize>,
}

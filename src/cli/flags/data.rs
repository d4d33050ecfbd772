//! Which images, and how they are read.

use std::path::PathBuf;

use clap::Args;
use dawnwatch_core::config::{MAX_CLASSES, parse_image_size};
use dawnwatch_data::download::PublicData;

use super::heading;
use super::values::count;

/// Where the images are.
#[derive(Args, Clone)]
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

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct SmallCopiesFlag {
    /// Small copies of the same images, for the first phase
    #[arg(id = "data_dir_small", long = "data_dir_small", value_name = "DIR")]
    pub path: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct ClassesFlag {
    /// Class names, one a line, in label order
    #[arg(id = "classes", long = "classes", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct ImageSizeFlag {
    /// One size to score at, and to train at unless --phases is given
    #[arg(id = "image_size", long = "image_size", value_name = "PIXELS", value_parser = parse_image_size)]
    pub pixels: Option<usize>,
}

#[derive(Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = heading::DATA)]
pub struct LoadingFlags {
    /// The number of classes, checked against the data
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_CLASSES))]
    pub num_label_classes: Option<usize>,
    /// Memory for decoded images; those beyond it are read again each time
    #[arg(long, value_name = "MB", default_value = "1024", value_parser = count(0..=1 << 30))]
    pub cache_mb: usize,
}

impl LoadingFlags {
    pub fn cache_bytes(&self) -> usize {
        self.cache_mb << 20
    }
}

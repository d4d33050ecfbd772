//! The flags of reports and exports.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

use super::flags::{EXPORT, GOAL, MAX_STEPS, OUTPUT, REPORT, SUBMISSION};
use super::values::count;
use crate::config::{Metric, Target, parse_non_negative};
use crate::report::dawnbench::Task;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "txt")]
    Text,
    Json,
    Html,
    Xlsx,
    Dawnbench,
    Safetensors,
    Onnx,
    Tflite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Quantize {
    Int8,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = GOAL)]
pub struct Goal {
    /// The accuracy to reach, in percent: top1=94 or top5=93. Missing it is exit status 5
    #[arg(long, value_name = "METRIC=PERCENT")]
    pub target: Option<Target>,
    /// What makes a checkpoint the best
    #[arg(long, value_name = "METRIC", default_value = "top1", ignore_case = true)]
    pub best_metric: Metric,
    /// The machine's price, which gives each time its cost
    #[arg(long, value_name = "PRICE", value_parser = parse_non_negative)]
    pub cost_per_hour: Option<f64>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = OUTPUT)]
pub struct Output {
    /// Model directories, finished or not, and DAWNBench-style results files
    #[arg(value_name = "PATH", help_heading = REPORT)]
    pub paths: Vec<PathBuf>,
    /// The validation images behind a results file, which give it intervals
    #[arg(long, value_name = "N", help_heading = REPORT, value_parser = count(1..=MAX_STEPS))]
    pub num_eval_images: Option<usize>,
    /// What to write [default: by the extension of --output; else text for a report, safetensors for an export]
    #[arg(long, ignore_case = true)]
    pub format: Option<Format>,
    /// The file to write; or a folder, for a DAWNBench submission or an export with its config.json
    #[arg(long, value_name = "PATH")]
    pub output: Option<PathBuf>,
    /// Which checkpoint of --model_dir [default: the best if there are scores, else the last]
    #[arg(long, value_name = "N", help_heading = EXPORT, conflicts_with = "checkpoint")]
    pub step: Option<u64>,
    /// Make a TFLite model of integers, calibrated on training images
    #[arg(long, value_name = "TYPE", help_heading = EXPORT, ignore_case = true)]
    pub quantize: Option<Quantize>,
    /// How many images --quantize calibrates on
    #[arg(long, value_name = "N", help_heading = EXPORT, default_value = "256", value_parser = count(1..=10_000))]
    pub calibration_images: usize,
}

impl Output {
    pub fn format(&self) -> Option<Format> {
        self.format.or_else(|| Format::of(self.output.as_deref()?))
    }
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        Self::from_str(path.extension()?.to_str()?, true).ok()
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = SUBMISSION)]
pub struct Submission {
    /// Which of DAWNBench's tables [default: by --target, or by the number of classes]
    #[arg(long, ignore_case = true)]
    pub task: Option<Task>,
    /// Who submits it
    #[arg(long, value_name = "NAME")]
    pub author: Option<String>,
    /// Their address
    #[arg(long, value_name = "ADDRESS")]
    pub author_email: Option<String>,
    /// The machine that trained, as in "1 V100"
    #[arg(long, value_name = "TEXT")]
    pub hardware: Option<String>,
    /// The network [default: the run's]
    #[arg(long, value_name = "TEXT")]
    pub model_name: Option<String>,
    /// What trained it [default: dawnwatch, for its own runs]
    #[arg(long, value_name = "TEXT")]
    pub framework: Option<String>,
    /// Where the code is
    #[arg(long, value_name = "URL")]
    pub code_url: Option<String>,
}

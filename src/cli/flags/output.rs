//! What reports and exports read and write.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use dawnwatch_report::dawnbench::Task;

use super::values::count;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Html,
    Xlsx,
    Dawnbench,
    Safetensors,
    Onnx,
    Tflite,
}

impl Format {
    /// By the file's extension.
    pub fn of(path: &Path) -> Option<Self> {
        Self::from_str(path.extension()?.to_str()?, true).ok()
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Output")]
pub struct OutputFlags {
    /// What to write [default: by the extension of --output; else text for a report, safetensors for an export]
    #[arg(long, ignore_case = true)]
    pub format: Option<Format>,
    /// The file to write; or a folder, for a DAWNBench submission or an export with its config.json
    #[arg(id = "output", long = "output", value_name = "PATH")]
    pub path: Option<PathBuf>,
}

impl OutputFlags {
    pub fn format(&self) -> Option<Format> {
        self.format.or_else(|| Format::of(self.path.as_deref()?))
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "With --format dawnbench")]
pub struct SubmissionFlags {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Quantize {
    Int8,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Export")]
pub struct QuantizationFlags {
    /// Make a TFLite model of integers, calibrated on training images
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    pub quantize: Option<Quantize>,
    /// How many images --quantize calibrates on
    #[arg(long, value_name = "N", default_value = "256", value_parser = count(1..=10_000))]
    pub calibration_images: usize,
}

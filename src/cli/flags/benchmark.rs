//! Which benchmarks to run, and what each measures.

use std::path::PathBuf;

use clap::Args;

use super::data::ModelFlags;
use super::evaluation::ScoringFlags;
use super::general::RunFlags;
use super::heading;
use super::other_trainers::PreprocessingFlags;
use super::output::QuantizationFlags;
use super::training::TrainingFlags;
use super::values::{accuracy, count, share};
use crate::benchmark::ExecutionMode;
use crate::benchmark::catalogue::check_name;

/// What concerns the whole command. A catalogue's entry cannot set these.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::BENCHMARKS)]
pub struct HarnessFlags {
    /// Show the catalogue, and run nothing
    #[arg(long)]
    pub list: bool,
    /// A benchmark of the catalogue, or filter:REGEX; it may repeat. Without it, the other flags describe one
    #[arg(long, value_name = "NAME")]
    pub benchmark_methods: Vec<String>,
    /// A TOML file of your own benchmarks; it may repeat
    #[arg(long, value_name = "FILE")]
    pub catalogue: Vec<PathBuf>,
    /// The folder that holds the catalogue's data sets [default: download the public ones]
    #[arg(long, value_name = "DIR")]
    pub root_data_dir: Option<PathBuf>,
    /// The name of a benchmark that flags describe [default: from its recipe and mode]
    #[arg(long, value_name = "NAME", conflicts_with = "benchmark_methods", value_parser = check_name)]
    pub benchmark_name: Option<String>,
    /// How often to run each benchmark; each trial takes the next seed
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(1..=1000))]
    pub trials: usize,
    /// An earlier --output_dir to compare with
    #[arg(long, value_name = "DIR")]
    pub baseline: Option<PathBuf>,
    /// How much worse than the baseline a metric may be
    #[arg(long, value_name = "SHARE", default_value = "5%", requires = "baseline", value_parser = share)]
    pub max_regression: f64,
    /// Where each trial gets its folder
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
}

/// What describes one benchmark, in a catalogue's entry or on the command line.
#[derive(Args)]
pub struct CaseFlags {
    #[command(flatten)]
    pub measurement: MeasurementFlags,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub training: TrainingFlags,
    #[command(flatten)]
    pub scoring: ScoringFlags,
    #[command(flatten)]
    pub preprocessing: PreprocessingFlags,
    #[command(flatten)]
    pub quantization: QuantizationFlags,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::BENCHMARKS)]
pub struct MeasurementFlags {
    /// What to measure
    #[arg(long, value_name = "MODE", default_value = "performance", ignore_case = true)]
    pub execution_mode: ExecutionMode,
    /// Run no evaluator, which is the default for performance; --noskip_eval runs one
    #[arg(long, overrides_with = "noskip_eval")]
    pub skip_eval: bool,
    #[arg(long, hide = true)]
    pub noskip_eval: bool,
    #[command(flatten)]
    pub bounds: BoundFlags,
    /// A model to take in place of training one: a file, a model's folder, or hf:OWNER/MODEL
    #[arg(long, value_name = "FILE")]
    pub checkpoint: Option<PathBuf>,
    /// The Python that has LiteRT
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: PathBuf,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::BENCHMARKS)]
pub struct BoundFlags {
    /// The least final top-1 accuracy, as 0.929 or 92.9%. Missing a bound is exit status 5
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub min_top_1: Option<f64>,
    /// The most final top-1 accuracy
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub max_top_1: Option<f64>,
    /// The least final top-5 accuracy
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub min_top_5: Option<f64>,
}

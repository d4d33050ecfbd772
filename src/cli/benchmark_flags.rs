//! The flags of `--mode benchmark`.

use std::path::PathBuf;

use clap::Args;

use super::flags::BENCHMARK;
use super::values::{accuracy, count, share};
use crate::benchmark::catalogue::check_name;
use crate::benchmark::{ExecutionMode, Part};

/// Those that concern the whole command, and so not a catalogue's entry.
pub const OF_THE_HARNESS: [&str; 13] = [
    "mode",
    "config",
    "model_dir",
    "output_dir",
    "list",
    "benchmark_methods",
    "benchmark_name",
    "catalogue",
    "root_data_dir",
    "trials",
    "baseline",
    "max_regression",
    "for_benchmark",
];

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = BENCHMARK)]
pub struct Benchmark {
    /// Show the catalogue, and run nothing
    #[arg(long)]
    pub list: bool,
    /// A benchmark of the catalogue, or filter:REGEX; it may repeat. Without it, the other flags describe one
    #[arg(long, value_name = "NAME")]
    pub benchmark_methods: Vec<String>,
    /// A TOML file of your own benchmarks; it may repeat
    #[arg(long, value_name = "FILE", alias = "catalog")]
    pub catalogue: Vec<PathBuf>,
    /// The folder that holds the catalogue's data sets [default: download the public ones]
    #[arg(long, value_name = "DIR")]
    pub root_data_dir: Option<PathBuf>,
    /// What to measure
    #[arg(long, value_name = "MODE", default_value = "performance", ignore_case = true)]
    pub execution_mode: ExecutionMode,
    /// The name of a benchmark that flags describe [default: from its recipe and mode]
    #[arg(long, value_name = "NAME", conflicts_with = "benchmark_methods", value_parser = check_name)]
    pub benchmark_name: Option<String>,
    /// Run no evaluator, which is the default for performance; --noskip_eval runs one
    #[arg(long, overrides_with = "noskip_eval")]
    pub skip_eval: bool,
    #[arg(long, hide = true)]
    pub noskip_eval: bool,
    /// The least final top-1 accuracy, as 0.929 or 92.9%. Missing a bound is exit status 5
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub min_top_1: Option<f64>,
    /// The most final top-1 accuracy
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub max_top_1: Option<f64>,
    /// The least final top-5 accuracy
    #[arg(long, value_name = "SHARE", value_parser = accuracy)]
    pub min_top_5: Option<f64>,
    /// How often to run each benchmark; each trial takes the next seed
    #[arg(long, value_name = "N", alias = "num_trials", default_value = "1", value_parser = count(1..=1000))]
    pub trials: usize,
    /// An earlier --output_dir to compare with
    #[arg(long, value_name = "DIR")]
    pub baseline: Option<PathBuf>,
    /// How much worse than the baseline a metric may be
    #[arg(long, value_name = "SHARE", default_value = "5%", requires = "baseline", value_parser = share)]
    pub max_regression: f64,
    /// The Python that has LiteRT, for tflite_accuracy
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: PathBuf,
    /// Set by the harness for the commands that it starts
    #[arg(long, hide = true)]
    pub for_benchmark: Option<Part>,
}

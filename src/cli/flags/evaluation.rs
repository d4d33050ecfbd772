//! How checkpoints are found, scored and judged.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use dawnwatch_core::config::{PhaseBoundary, Tta, parse_non_negative};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_eval::{EvalCommand, Tracker};
use dawnwatch_metrics::{Metric, Target};
use dawnwatch_report::Criteria;

use super::heading;
use super::values::{MAX_BATCH, MAX_STEPS, above_zero, count, lease_term};

/// What an evaluator takes, whether it runs alone or beside its trainer.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::EVALUATION)]
pub struct EvaluationFlags {
    #[command(flatten)]
    pub name: EvalNameFlag,
    /// Write scores and results here, and nothing to the model directory
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
    /// If the stored rows were scored in another way, set them aside and score everything again. Rows without logits get them
    #[arg(long)]
    pub rescore: bool,
    /// Also score the mean of the last three checkpoints after each one, into results_average.tsv
    #[arg(long, conflicts_with_all = ["eval_command", "eval_steps"])]
    pub average: bool,
    /// Write each image's top five classes to eval/predictions-N.tsv
    #[arg(long)]
    pub save_predictions: bool,
    /// A table of `image` and attribute columns, for metrics by group
    #[arg(long, value_name = "FILE")]
    pub slices: Option<PathBuf>,
    /// Have the trainer save and end once --target is reached
    #[arg(long, requires = "target")]
    pub stop_at_target: bool,
    /// Have the trainer end once its logits are not finite, its loss has exploded, or it is stuck on one class
    #[arg(long)]
    pub stop_dead_runs: bool,
    #[command(flatten)]
    pub clock: ClockFlag,
    /// Score a checkpoint from a phase's end at its own phase's size, or the next one's as tensorflow/tpu does
    #[arg(long, default_value = "own", ignore_case = true)]
    pub phase_boundary: PhaseBoundary,
    /// Score only this many batches; such rows go to results.partial.tsv
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub eval_steps: Option<usize>,
    #[command(flatten)]
    pub scoring: ScoringFlags,
    /// A program that scores a checkpoint: it gets the path and the size, and prints one JSON object
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["save_predictions", "eval_steps", "weights", "tta", "slices"])]
    pub eval_command: Option<EvalCommand>,
    /// How long --eval_command may take for one checkpoint, or Python for one request
    #[arg(long, value_name = "SECS", default_value = "3600", value_parser = above_zero)]
    pub eval_command_timeout: f64,
    #[command(flatten)]
    pub watching: WatchingFlags,
    #[command(flatten)]
    pub goal: GoalFlags,
    #[command(flatten)]
    pub tracker: TrackerFlag,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::EVALUATION)]
pub struct TrackerFlag {
    /// Also send each row to this tracker, through its Python client. Give both as mlflow,wandb
    #[arg(id = "tracker", long = "tracker", value_name = "NAME", value_delimiter = ',', ignore_case = true)]
    pub kinds: Vec<Tracker>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::EVALUATION)]
pub struct EvalNameFlag {
    /// Name a second evaluation: results_NAME.tsv and eval_NAME/
    #[arg(id = "eval_name", long = "eval_name", value_name = "NAME")]
    pub name: Option<EvalNames>,
}

impl EvalNameFlag {
    pub fn evaluation(&self) -> EvalNames {
        self.name.clone().unwrap_or_default()
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::EVALUATION)]
pub struct ClockFlag {
    /// Count hours from START (wall), or only while a trainer ran (train)
    #[arg(id = "clock", long = "clock", value_name = "CLOCK", default_value = "wall", ignore_case = true)]
    pub kind: Clock,
}

/// The evaluator's flags that a benchmark takes too.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::EVALUATION)]
pub struct ScoringFlags {
    /// Keep no export/best and export/final
    #[arg(long)]
    pub skip_export: bool,
    /// flip averages each image's logits with its mirror image's, at twice the cost; selective averages six views of each doubtful image [default: the recipe's, or none]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub tta: Option<Tta>,
    /// The evaluator's niceness, from 0 to 19: how far it yields to a trainer on the same cores [default: 10]
    #[arg(long, value_name = "N", value_parser = count(0..=19))]
    pub nice: Option<usize>,
    /// The most images scored at a time
    #[arg(long, value_name = "N", default_value = "128", value_parser = count(1..=MAX_BATCH))]
    pub eval_batch_size: usize,
    /// Leave out validation images that cannot be decoded, and record how many
    #[arg(long)]
    pub skip_bad_images: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Watch {
    Notify,
    Poll,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Watching")]
pub struct WatchingFlags {
    /// Score what is there, and exit
    #[arg(long)]
    pub once: bool,
    /// Divide the checkpoints with other evaluators that have this flag, on this host or others
    #[arg(long)]
    pub shared: bool,
    /// How long a dead or paused evaluator keeps its checkpoint from the others
    #[arg(long, value_name = "SECS", default_value = "30", requires = "shared", value_parser = lease_term)]
    pub claim_secs: f64,
    /// Exit with status 4 after this long with nothing to do
    #[arg(long, value_name = "SECS", value_parser = parse_non_negative)]
    pub eval_timeout: Option<f64>,
    /// Whether change notifications wake the evaluator between listings
    #[arg(long, default_value = "notify", ignore_case = true)]
    pub watch: Watch,
    /// Seconds between listings [default: 2, more for a very large directory]
    #[arg(long, value_name = "SECS", value_parser = above_zero)]
    pub poll_interval: Option<f64>,
    /// How long an unreadable checkpoint must stay unchanged to be recorded as corrupt
    #[arg(long, value_name = "SECS", default_value = "10", value_parser = parse_non_negative)]
    pub settle_secs: f64,
    /// Of the waiting checkpoints score the newest, and record the others as skipped
    #[arg(long)]
    pub latest_only: bool,
    /// As --latest_only, with at least this long between evaluations
    #[arg(long, value_name = "SECS", default_value = "0", value_parser = parse_non_negative)]
    pub throttle_secs: f64,
    /// Wait this long before starting
    #[arg(long, value_name = "SECS", default_value = "0", value_parser = parse_non_negative)]
    pub start_delay_secs: f64,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::GOAL)]
pub struct GoalFlags {
    /// What to reach, as in top1=94, f1_macro=80 or loss=0.3. An evaluator that misses it exits with status 5
    #[arg(long, value_name = "METRIC=VALUE")]
    pub target: Option<Target>,
    #[command(flatten)]
    pub best: BestMetricFlag,
    /// The machine's price, which gives each time its cost
    #[arg(long, value_name = "PRICE", value_parser = parse_non_negative)]
    pub cost_per_hour: Option<f64>,
}

impl GoalFlags {
    pub fn criteria(&self) -> Criteria {
        Criteria { target: self.target, best_metric: self.best.metric, cost_per_hour: self.cost_per_hour }
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::GOAL)]
pub struct BestMetricFlag {
    /// What makes a checkpoint the best [default: that of --target; else top1, or map in a multi-label run]
    #[arg(id = "best_metric", long = "best_metric", value_name = "METRIC", ignore_case = true)]
    pub metric: Option<Metric>,
}

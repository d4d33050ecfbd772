//! Every flag. A group's heading decides which modes show and use it.

use std::path::PathBuf;

use clap::{Args, Parser, ValueEnum};

use super::benchmark_flags::Benchmark;
use super::foreign_flags::{Foreign, TpuScript};
use super::mode::Mode;
use super::output_flags::{Goal, Output, Submission};
use super::values::{above_zero, count, fraction, lease_term, share};
use crate::config::{
    Augmentation, DeviceChoice, FloatType, Kernels, MAX_CLASSES, ModelName, Optimizer, PhaseBoundary, PhaseList,
    RateSchedule, RecipeName, Strategy, Tta, WeightSet, parse_image_size, parse_non_negative,
};
use crate::data::download::PublicData;
use crate::run::clock::Clock;
use crate::run::names::Evaluation;

pub const SCHEDULE: &str = "Schedule";
pub const OTHER_TRAINERS: &str = "Other trainers' checkpoints";
pub const TPU_SCRIPT: &str = "Accepted from tensorflow/tpu's script";
pub const TRAINING: &str = "Training";
pub const CHECKPOINTS: &str = "Checkpoints";
pub const EVALUATION: &str = "Evaluation";
pub const WATCHING: &str = "Watching";
pub const GOAL: &str = "Target";
pub const REPORT: &str = "Runs";
pub const OUTPUT: &str = "Output";
pub const EXPORT: &str = "Export";
pub const BENCHMARK: &str = "Benchmarks";
pub const SUBMISSION: &str = "With --format dawnbench";

const MAX_BATCH: usize = 1 << 20;
pub const MAX_STEPS: usize = 1 << 40;

/// Flags that say one thing in two ways. On the command line, one displaces the others from `--config`.
pub const RIVALS: [&[&str]; 8] = [
    &["model_dir", "checkpoint"],
    &["data_dir", "dataset"],
    &["recipe", "use_fast_lr"],
    &["train_epochs", "train_steps"],
    &["save_checkpoints_steps", "save_checkpoints_secs"],
    &["nesterov", "nonesterov"],
    &["skip_eval", "noskip_eval"],
    &["benchmark_methods", "benchmark_name"],
];

#[derive(Parser)]
#[command(version, long_about = None, max_term_width = 110)]
pub struct Flags {
    #[command(flatten)]
    pub run: Run,
    #[command(flatten)]
    pub benchmark: Benchmark,
    #[command(flatten)]
    pub data: Data,
    #[command(flatten)]
    pub schedule: Schedule,
    #[command(flatten)]
    pub training: Training,
    #[command(flatten)]
    pub checkpoints: Checkpoints,
    #[command(flatten)]
    pub evaluation: Scoring,
    #[command(flatten)]
    pub watching: Watching,
    #[command(flatten)]
    pub goal: Goal,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub submission: Submission,
    #[command(flatten)]
    pub foreign: Foreign,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub tpu_script: TpuScript,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Run {
    /// What to do; `--mode X --help` shows that mode's flags
    #[arg(long, ignore_case = true)]
    pub mode: Option<Mode>,
    /// The run's directory [default when training: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    pub model_dir: Option<PathBuf>,
    /// A TOML file of `flag = value` lines; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Which weights to take from a checkpoint that has a moving average too [default: raw]
    #[arg(long, ignore_case = true)]
    pub weights: Option<WeightSet>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Data")]
pub struct Data {
    /// Image folders, CIFAR binary files, IDX files or TFRecords
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Small copies of the same images, for the first phase
    #[arg(long, value_name = "DIR")]
    pub data_dir_small: Option<PathBuf>,
    /// A public data set, downloaded once
    #[arg(long, value_name = "NAME", ignore_case = true, conflicts_with = "data_dir")]
    pub dataset: Option<PublicData>,
    /// Another address that serves the files of --dataset
    #[arg(long, value_name = "URL", requires = "dataset")]
    pub dataset_mirror: Option<String>,
    /// Class names, one a line, in label order
    #[arg(long, value_name = "FILE")]
    pub classes: Option<PathBuf>,
    /// The number of classes, checked against the data
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_CLASSES))]
    pub num_label_classes: Option<usize>,
    /// One size to score at, and to train at unless --phases is given
    #[arg(long, value_name = "PIXELS", value_parser = parse_image_size)]
    pub image_size: Option<usize>,
    /// Memory for decoded images; those beyond it are read again each time
    #[arg(long, value_name = "MB", default_value = "1024", value_parser = count(0..=1 << 30))]
    pub cache_mb: usize,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = SCHEDULE)]
pub struct Schedule {
    /// A full set of defaults [default: chosen from the data]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    pub recipe: Option<RecipeName>,
    /// The same as --recipe imagenet-resnet50-fast
    #[arg(long, conflicts_with = "recipe")]
    pub use_fast_lr: bool,
    /// resnet9/20/32/44/56/110 for small images, resnet18/34/50/101/152/200 for large ones
    #[arg(long, value_name = "NAME", visible_alias = "resnet_depth")]
    pub model: Option<ModelName>,
    /// Progressive resizing, as `first epoch:size` pairs: 0:16,2:24,4:32
    #[arg(long, value_name = "LIST")]
    pub phases: Option<PhaseList>,
    /// The run's length; raise it to extend a finished run
    #[arg(long, value_name = "EPOCHS", value_parser = above_zero)]
    pub train_epochs: Option<f64>,
    /// The run's length in steps; with --train_epochs, the shorter holds
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub train_steps: Option<usize>,
    /// Images in a training step
    #[arg(long, value_name = "N", visible_alias = "batch_size", value_parser = count(2..=MAX_BATCH))]
    pub train_batch_size: Option<usize>,
    /// For another trainer's run: an epoch is this many images div --train_batch_size steps
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub num_train_images: Option<usize>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = TRAINING)]
pub struct Training {
    /// Fine-tune from these weights: a file, a model's folder, or hf:OWNER/MODEL
    #[arg(long, value_name = "FILE")]
    pub init_checkpoint: Option<PathBuf>,
    /// The peak rate at the recipe's reference batch (128; 256 for ImageNet, 500 for cifar10-fast); it scales with the batch
    #[arg(long, value_name = "RATE", value_parser = parse_non_negative)]
    pub base_learning_rate: Option<f64>,
    /// `multiplier:first epoch` pairs, the first ending the warm-up (1:5,0.1:30); or cosine[:WARMUP], linear[:WARMUP], onecycle
    #[arg(long, value_name = "LIST")]
    pub lr_schedule: Option<RateSchedule>,
    /// muon makes each kernel's update orthogonal, which speeds up short runs
    #[arg(long, value_name = "NAME", ignore_case = true)]
    pub optimizer: Option<Optimizer>,
    /// The optimiser's momentum
    #[arg(long, value_name = "X", value_parser = fraction)]
    pub momentum: Option<f64>,
    /// Nesterov momentum; --nonesterov turns it off
    #[arg(long, overrides_with = "nonesterov")]
    pub nesterov: bool,
    #[arg(long, hide = true)]
    pub nonesterov: bool,
    /// PyTorch's weight decay, on all but batch norm's parameters
    #[arg(long, value_name = "X", value_parser = parse_non_negative)]
    pub weight_decay: Option<f64>,
    /// The share of each target spread over all classes
    #[arg(long, value_name = "X", value_parser = fraction)]
    pub label_smoothing: Option<f64>,
    /// The share of batch norm's running statistics that a step keeps
    #[arg(long, value_name = "X", value_parser = fraction)]
    pub batch_norm_decay: Option<f64>,
    /// The random changes made to training images
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub augmentation: Option<Augmentation>,
    /// The share of each class held out where the data has no validation set [default: 0.1]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub val_split: Option<f64>,
    /// Decides the first weights, the data's order, the augmentation and --val_split
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,
    /// Repeat one batch of noise in place of any data, to measure speed without the input pipeline
    #[arg(long)]
    pub use_synthetic_data: bool,
    /// Steps between lines of train/journal.jsonl
    #[arg(long, value_name = "N", alias = "log_step_count_steps", default_value = "100", value_parser = count(1..=MAX_STEPS))]
    pub log_steps: usize,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = CHECKPOINTS)]
pub struct Checkpoints {
    /// Steps between checkpoints [default: an epoch]; each phase's end and the last step are saved too
    #[arg(long, value_name = "N", visible_alias = "iterations_per_loop", value_parser = count(1..=MAX_STEPS))]
    pub save_checkpoints_steps: Option<usize>,
    /// Seconds between checkpoints
    #[arg(long, value_name = "SECS", conflicts_with = "save_checkpoints_steps", value_parser = above_zero)]
    pub save_checkpoints_secs: Option<f64>,
    /// Keep the newest K, the best, two to resume from, and any not yet scored; 0 keeps all
    #[arg(long, value_name = "K", value_parser = count(0..=MAX_STEPS))]
    pub keep_checkpoint_max: Option<usize>,
    /// Let --keep_checkpoint_max delete checkpoints that are not scored yet
    #[arg(long, requires = "keep_checkpoint_max")]
    pub prune_unscored: bool,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = EVALUATION)]
pub struct Scoring {
    /// Name a second evaluation: results_NAME.tsv and eval_NAME/
    #[arg(long, value_name = "NAME")]
    pub eval_name: Option<Evaluation>,
    /// Write scores and results here, and nothing to the model directory; for benchmarks, their folders
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
    /// Write each image's top five classes to eval/predictions-N.tsv
    #[arg(long)]
    pub save_predictions: bool,
    /// A table of `image` and attribute columns, for accuracy by group
    #[arg(long, value_name = "FILE")]
    pub slices: Option<PathBuf>,
    /// Have the trainer save and end once --target is reached
    #[arg(long, requires = "target")]
    pub stop_at_target: bool,
    /// Keep no export/best and export/final
    #[arg(long)]
    pub skip_export: bool,
    /// Count hours from START (wall), or only while a trainer ran (train)
    #[arg(long, default_value = "wall", ignore_case = true)]
    pub clock: Clock,
    /// Score a checkpoint from a phase's end at its own phase's size, or the next one's as tensorflow/tpu does
    #[arg(long, default_value = "own", ignore_case = true)]
    pub phase_boundary: PhaseBoundary,
    /// flip averages each image's logits with its mirror image's, at twice the cost [default: none]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    pub tta: Option<Tta>,
    /// The evaluator's niceness, from 0 to 19: how far it yields to a trainer on the same cores [default: 10]
    #[arg(long, value_name = "N", value_parser = count(0..=19))]
    pub nice: Option<usize>,
    /// The most images scored at a time
    #[arg(long, value_name = "N", default_value = "128", value_parser = count(1..=MAX_BATCH))]
    pub eval_batch_size: usize,
    /// Score only this many batches; such rows go to results.partial.tsv
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub eval_steps: Option<usize>,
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
#[command(rename_all = "snake_case", next_help_heading = WATCHING)]
pub struct Watching {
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
    /// Set by `train_and_eval` for the evaluator that it starts
    #[arg(long, hide = true)]
    pub supervised: bool,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = "Hardware")]
pub struct Machine {
    /// auto takes a real GPU if the build supports one, else the CPU
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub device: DeviceChoice,
    /// How many GPUs divide each training batch; 0 is the CPU. The evaluator takes one [default: all real GPUs]
    #[arg(long, value_name = "N", value_parser = count(0..=1024))]
    pub num_gpus: Option<usize>,
    /// Divide each batch and the threads among this many replicas on the CPU
    #[arg(long, value_name = "N", help_heading = TRAINING, value_parser = count(1..=1024))]
    pub cpu_replicas: Option<usize>,
    /// off trains on one device, and alone even under mpirun or srun
    #[arg(long, value_name = "NAME", help_heading = TRAINING, default_value = "mirrored", ignore_case = true)]
    pub distribution_strategy: Strategy,
    /// CPU threads [default: every core]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub threads: Option<usize>,
    /// stock uses only Burn's own operations on the CPU
    #[arg(long, default_value = "tuned", ignore_case = true)]
    pub kernels: Kernels,
    /// What convolutions are computed in on a GPU; weights and batch norm stay in fp32
    #[arg(long, default_value = "fp32", visible_alias = "precision", ignore_case = true)]
    pub dtype: FloatType,
}

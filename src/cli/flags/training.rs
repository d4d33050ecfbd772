//! What is trained, how, and when it is saved.

use std::path::PathBuf;

use clap::Args;
use dawnwatch_core::config::{
    Augmentation, ImageSize, ModelName, Optimizer, PhaseList, RateSchedule, RecipeName, parse_non_negative,
};

use super::hardware::ReplicaFlags;
use super::heading;
use super::values::{MAX_BATCH, MAX_STEPS, above_zero, count, fraction, share};

/// The outline of a run. The evaluator takes it too, for a run that does not describe itself.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::SCHEDULE)]
pub struct ScheduleFlags {
    /// A full set of defaults [default: chosen from the data]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    pub recipe: Option<RecipeName>,
    /// The same as --recipe imagenet-resnet50-fast
    #[arg(long, conflicts_with = "recipe")]
    pub use_fast_lr: bool,
    /// convnet8 or resnet9/20/32/44/56/110 for small images, resnet18/34/50/101/152/200 for large ones
    #[arg(long, value_name = "NAME")]
    pub model: Option<ModelName>,
    /// Progressive resizing, as `first epoch:size` pairs: 0:16,2:24,4:32
    #[arg(long, value_name = "LIST")]
    pub phases: Option<PhaseList<ImageSize>>,
    #[command(flatten)]
    pub length: LengthFlags,
    /// Images in a training step
    #[arg(long, value_name = "N", value_parser = count(2..=MAX_BATCH))]
    pub train_batch_size: Option<usize>,
    /// For another trainer's run: an epoch is this many images div --train_batch_size steps
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub num_train_images: Option<usize>,
}

impl ScheduleFlags {
    pub fn recipe(&self) -> Option<RecipeName> {
        if self.use_fast_lr { Some(RecipeName::ImagenetResnet50Fast) } else { self.recipe }
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::SCHEDULE)]
pub struct LengthFlags {
    /// The run's length; raise it to extend a finished run
    #[arg(long, value_name = "EPOCHS", value_parser = above_zero)]
    pub train_epochs: Option<f64>,
    /// The run's length in steps; with --train_epochs, the shorter holds
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub train_steps: Option<usize>,
}

/// What only a trainer takes.
#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::TRAINING)]
pub struct TrainingFlags {
    /// Fine-tune from these weights: a file, a model's folder, or hf:OWNER/MODEL
    #[arg(long, value_name = "FILE")]
    pub init_checkpoint: Option<PathBuf>,
    /// The peak rate at the recipe's reference batch (128; 256 for ImageNet, 500 for cifar10-fast and cifar10-94); it scales with the batch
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
    #[arg(long, value_name = "N", default_value = "100", value_parser = count(1..=MAX_STEPS))]
    pub log_steps: usize,
    #[command(flatten)]
    pub replicas: ReplicaFlags,
    #[command(flatten)]
    pub saving: SaveIntervalFlags,
    /// Keep the newest K, the best, two to resume from, and any not yet scored; 0 keeps all
    #[arg(long, value_name = "K", value_parser = count(0..=MAX_STEPS), help_heading = heading::CHECKPOINTS)]
    pub keep_checkpoint_max: Option<usize>,
    /// Let --keep_checkpoint_max delete checkpoints that are not scored yet
    #[arg(long, requires = "keep_checkpoint_max", help_heading = heading::CHECKPOINTS)]
    pub prune_unscored: bool,
}

impl TrainingFlags {
    /// `None` leaves it to the recipe.
    pub fn nesterov(&self) -> Option<bool> {
        let is_given = self.nesterov || self.nonesterov;
        is_given.then_some(self.nesterov)
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::CHECKPOINTS)]
pub struct SaveIntervalFlags {
    /// Steps between checkpoints [default: an epoch]; each phase's end and the last step are saved too
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub save_checkpoints_steps: Option<usize>,
    /// Seconds between checkpoints
    #[arg(long, value_name = "SECS", conflicts_with = "save_checkpoints_steps", value_parser = above_zero)]
    pub save_checkpoints_secs: Option<f64>,
}

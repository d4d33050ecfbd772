//! What the flags ask of the evaluator, in groups. Each stage takes only the group that concerns it.

use std::path::PathBuf;
use std::time::Duration;

use dawnwatch_core::config::{
    Crop, DataSource, Hardware, Interpolation, PhaseBoundary, PhaseList, RecipeName, Tta, WeightSet,
};
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::ClassList;
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_report::Criteria;
use dawnwatch_storage::Sharing;

use super::eval_command::EvalCommand;
use super::pattern::Pattern;
use crate::backlog::Policy;

pub struct Settings {
    pub run: RunSettings,
    pub scoring: ScoringSettings,
    pub hardware: Hardware,
    pub outputs: OutputSettings,
    pub watch: WatchSettings,
    pub backlog: Policy,
    /// With `--shared`, how long a claim lasts unless it is renewed.
    pub claim_duration: Option<Duration>,
}

impl Settings {
    pub(crate) fn sharing(&self) -> Sharing {
        if self.claim_duration.is_some() { Sharing::Shared } else { Sharing::Alone }
    }
}

/// How to find a run's checkpoints, and what to assume where the run does not describe itself.
#[derive(Clone)]
pub struct RunSettings {
    pub weight_set: Option<WeightSet>,
    /// `None` scores each checkpoint at the size it was trained at.
    pub image_size: Option<usize>,
    pub boundary: PhaseBoundary,
    pub pattern: Option<Pattern>,
    pub start_time: Option<WallTime>,
    pub schedule: ScheduleFlags,
    pub preprocessing: PreprocessingFlags,
    /// The names of the given flags that a `run.json` makes needless.
    pub flags_superseded_by_run_json: Vec<String>,
}

/// Another trainer's schedule, as far as flags give it.
#[derive(Clone)]
pub struct ScheduleFlags {
    pub recipe: Option<RecipeName>,
    pub phases: Option<PhaseList>,
    pub epochs: Option<f64>,
    pub last_step: Option<Step>,
    pub steps_per_epoch: Option<u64>,
    pub train_images: Option<u64>,
    pub batch_size: Option<u64>,
}

impl ScheduleFlags {
    pub fn gives_epoch_length(&self) -> bool {
        self.steps_per_epoch.or(self.train_images).is_some()
    }
}

/// Another trainer's preprocessing, as far as flags give it.
#[derive(Clone, Copy)]
pub struct PreprocessingFlags {
    pub interpolation: Option<Interpolation>,
    pub crop_pct: Option<Crop>,
    pub mean: Option<[f32; 3]>,
    pub std: Option<[f32; 3]>,
    /// Whether to leave the recorded preprocessing unread, even for what no flag gives.
    pub ignore_saved: bool,
}

/// How one checkpoint is scored.
pub struct ScoringSettings {
    pub data: DataSettings,
    /// `--eval_command`, which then reads the checkpoints and the images itself.
    pub command: Option<EvalCommand>,
    pub command_timeout: Duration,
    /// `None` where only our ResNets are of use, as for an export.
    pub network: Option<NetworkSettings>,
    /// `None` leaves it to the run's recipe.
    pub tta: Option<Tta>,
    pub batch_size: usize,
    /// `--eval_steps`.
    pub max_batches: Option<usize>,
    pub skip_bad_images: bool,
    pub slices: Option<PathBuf>,
    pub save_predictions: bool,
}

/// How to score a network that is no ResNet of ours.
#[derive(Clone)]
pub struct NetworkSettings {
    /// `--network`.
    pub named: Option<NetworkRecipe>,
    pub engine: Engine,
    pub python: PathBuf,
    /// The names and contents of the files that it is to run.
    pub worker_sources: &'static [(&'static str, &'static str)],
    /// For PyTorch: `auto`, `cpu`, `cuda` or `cuda:N`.
    pub device: String,
    /// The longest that Python may take over one request.
    pub timeout: Duration,
    /// Whether a stored description is made again, in case the library or an imported file has changed.
    pub describes_afresh: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Auto,
    Pytorch,
}

/// Which images are scored.
pub struct DataSettings {
    /// `None` takes the run's own.
    pub source: Option<DataSource>,
    /// `--data_dir_small`.
    pub small_copies: Option<PathBuf>,
    pub classes: Option<ClassList>,
    pub class_count: Option<usize>,
    pub cache_bytes: usize,
}

/// What is made of the scores.
pub struct OutputSettings {
    pub names: EvalNames,
    pub clock: Clock,
    pub criteria: Criteria,
    pub stop_at_target: bool,
    pub write_exports: bool,
    /// Whether rows that were scored in another way are set aside, and not refused.
    pub rescore: bool,
}

/// When to look at the directory, and when to exit.
pub struct WatchSettings {
    pub once: bool,
    /// Whether the trainer started this evaluator. If that trainer ends early, no other will resume the run.
    pub started_by_trainer: bool,
    pub start_delay: Duration,
    pub idle_timeout: Option<Duration>,
    pub poll_interval: Option<Duration>,
    /// The folder whose change notifications cut a wait short.
    pub notify_path: Option<PathBuf>,
}

//! What the flags ask of the evaluator, in groups. Each stage takes only the group that concerns it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dawnwatch_core::config::Hardware;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::pickles;
use dawnwatch_report::Criteria;
use dawnwatch_runs::flags::Flags;
use dawnwatch_storage::Sharing;

use super::eval_command::EvalCommand;
use crate::backlog::Policy;

pub struct Settings {
    pub run: Flags,
    pub scoring: ScoringSettings,
    pub hardware: Hardware,
    /// Whether scoring is on the CPU only because no GPU is named.
    pub leaves_gpus_alone: bool,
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

/// How one checkpoint is scored.
#[derive(Clone)]
pub struct ScoringSettings {
    /// `--eval_command`, which then reads the checkpoints and the images itself.
    pub command: Option<EvalCommand>,
    pub command_timeout: Duration,
    /// `None` where no Python may be used.
    pub network: Option<NetworkSettings>,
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
    pub engine: Engine,
    pub python: PathBuf,
    /// Whether `--python` gave it. Otherwise a pickle is loaded by the one that made it.
    pub is_python_named: bool,
    /// The names and contents of the files that it is to run.
    pub worker_sources: &'static [(&'static str, &'static str)],
    /// For PyTorch: `auto`, `cpu`, `cuda` or `cuda:N`.
    pub device: String,
    /// The longest that Python may take over one request.
    pub timeout: Duration,
    /// Whether a stored description is made again, in case the library or an imported file has changed.
    pub describes_afresh: bool,
}

impl NetworkSettings {
    /// With the Python that made a pickle. A run may be from elsewhere, so only the user's own cache names a program.
    pub(crate) fn for_pickle(&self, file: &Path) -> Self {
        let made_by = std::fs::read_to_string(file.with_file_name(pickles::PYTHON)).map(PathBuf::from);
        let python = made_by.ok().filter(|python| python.is_file() && !self.is_python_named);
        Self { python: python.unwrap_or_else(|| self.python.clone()), ..self.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Auto,
    Pytorch,
}

/// What is made of the scores.
pub struct OutputSettings {
    pub names: EvalNames,
    pub clock: Clock,
    pub criteria: Criteria,
    pub stop_at_target: bool,
    pub stop_dead_runs: bool,
    pub write_exports: bool,
    /// `--average`.
    pub averages: bool,
    pub trackers: TrackerSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Tracker {
    Mlflow,
    Wandb,
}

#[derive(Clone, Default)]
pub struct TrackerSettings {
    pub kinds: BTreeSet<Tracker>,
    /// One that has their clients.
    pub python: PathBuf,
    /// The names and contents of the files that it is to run.
    pub sources: &'static [(&'static str, &'static str)],
}

/// When to look at the directory, and when to exit.
pub struct WatchSettings {
    pub once: bool,
    /// Whether the trainer started this evaluator. If that trainer ends early, no other will resume the run.
    pub started_by_trainer: bool,
    pub start_delay: Duration,
    pub idle_timeout: Option<Duration>,
    pub poll_interval: Option<Duration>,
    /// Whether change notifications cut a wait short.
    pub takes_notifications: bool,
}

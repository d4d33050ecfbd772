//! Watching a model directory, and scoring each checkpoint in it once.
//!
//! Start with `tick` in `evaluator`, which is the loop over one run. A `job` finds that run in its folder, and sleeps
//! between ticks. The `sweep` gives each of several runs a job, and those take `turns`. `stages` takes a checkpoint through these, each of which owns its state:
//!
//! | Stage | Module |
//! |---|---|
//! | list | `listing`, which asks the `run_directory` |
//! | decide | `backlog`, and `failures` for a checkpoint that cannot be read |
//! | open and score | `attempt`, which calls `open`, `engines` and `scoring` |
//! | confirm | `confirmation`, which says whether a score gets a row |
//! | record | `kept_logits`, and `score_store`, which asks `dawnwatch_core::run::lineage` about rollbacks |
//! | derive | `outputs` |
//!
//! `averages` adds the curve of `--average`. `scored_run` opens a run again, for an export, a `soup` or an `audit`.
//!
//! With `--shared`, `sharing` wraps the stages in claims.

mod attempt;
pub mod audit;
mod averages;
pub mod backlog;
mod claims;
mod classifier;
mod confirmation;
mod ending;
mod engines;
mod eval_command;
mod evaluator;
mod failures;
mod goals;
mod job;
mod kept;
mod kept_logits;
mod lag;
mod listing;
mod look_ahead;
mod notifications;
mod open;
mod outcome;
mod outputs;
mod releasing;
mod run_directory;
mod score_store;
pub mod scored_run;
mod scored_weights;
mod scoring;
mod script_data;
mod script_images;
mod settings;
mod sharing;
pub mod single;
pub mod soup;
mod stages;
mod sweep;
mod terms;
mod tick;
mod turns;
mod waiting;
mod workers;

pub use ending::wind_up;
pub use eval_command::EvalCommand;
pub use outcome::Outcome;
pub use settings::{
    Engine, NetworkSettings, OutputSettings, ScoringSettings, Settings, Tracker, TrackerSettings, WatchSettings,
};
pub use stages::EvalIo;
pub use sweep::{Audience, follow, run};

//! Watching a model directory, and scoring each checkpoint in it once.
//!
//! Start with `evaluator/main_loop.rs`, which holds the loop. A checkpoint passes through these stages, and each
//! owns its state:
//!
//! | Stage | Module |
//! |---|---|
//! | list | `listing`, which asks the `run_directory` |
//! | decide | `crate::backlog`, and `failures` for a checkpoint that cannot be read |
//! | open and score | `attempt`, which calls `open`, `engines` and `scoring` |
//! | record | `score_store`, and `rollback` for rows that the trainer has gone back on |
//! | derive | `tables`, `cross_check`, `target`, `exporting`, `reporting` |
//!
//! With `--shared`, `sharing` wraps the work on a checkpoint in a claim.

mod attempt;
pub mod backlog;
mod claims;
mod classifier;
mod cross_check;
mod daemon;
mod engines;
mod error;
mod eval_command;
mod evaluator;
mod exporting;
mod failures;
mod listing;
mod open;
mod outcome;
mod pattern;
mod reporting;
mod rollback;
mod run_directory;
mod score_store;
mod scoring;
mod settings;
mod sharing;
pub mod single;
mod tables;
mod target;
mod thumbnails;
mod waiting;

pub use daemon::run;
pub use eval_command::EvalCommand;
pub use evaluator::EvalIo;
pub use outcome::Outcome;
pub use pattern::Pattern;
pub use settings::{
    DataSettings, Engine, NetworkSettings, OutputSettings, PreprocessingFlags, RunSettings, ScheduleFlags,
    ScoringSettings, Settings, WatchSettings,
};

//! The kinds of model directory: our trainer's, and any other's.
//!
//! To support another kind, implement [`RunDirectory`] in a module here, and have [`detect`] choose it.

mod foreign;
mod interface;
mod labels;
mod own_data;
mod own_run;

use anyhow::Result;

pub use foreign::ModelConfig;
pub use interface::{Detected, FoundIn, Listing, OpenedRun, RunContext, RunDirectory, TrainerState};
pub use labels::check_class_order;
pub use own_data::scorer_for_own_run;

use dawnwatch_core::run::run_file::RunFile;

pub fn detect(context: &RunContext) -> Result<Detected> {
    let storage = context.model_dir;
    let detected = detect_kind(context);
    // It may also have been renamed while it was read.
    if !matches!(detected, Ok(Detected::Run(_))) && matches!(storage.stat(""), Ok(None)) {
        return Ok(Detected::Nothing(format!("{} does not exist", storage.locate(""))));
    }
    detected
}

fn detect_kind(context: &RunContext) -> Result<Detected> {
    let storage = context.model_dir;
    let run_file = RunFile::read_if_ours(&**storage)?;
    // A `--checkpoint_pattern` asks for other files than the ones that our trainer names.
    if let Some(run) = run_file
        && context.settings.pattern.is_none()
    {
        return Ok(Detected::Run(Box::new(own_run::open_run(run, context)?)));
    }
    foreign::detect(context)
}

//! `dawnwatch audit`.

use anyhow::{Context, Result};
use dawnwatch_eval::audit;
use dawnwatch_eval::scored_run::ScoredRun;
use dawnwatch_storage as storage;
use dawnwatch_train::scoring_device;

use super::given_flags::GivenFlags;
use super::modes::AuditArgs;
use super::status::{SUCCESS, Usage};
use super::{settings, terminal};

pub fn run(args: &AuditArgs, given: &GivenFlags) -> Result<u8> {
    let model_dir =
        args.model_dir.path().with_context(|| Usage("there is nothing to audit; name a run's directory".into()))?;
    // Its checkpoints are opened as an evaluator with these flags would open them.
    let settings = settings::for_evaluation(&given.parse()?, Vec::new())?;
    let device = scoring_device(&settings.hardware)?;
    let outputs = storage::open(args.output_dir.as_deref().unwrap_or(model_dir))?;
    let run = ScoredRun::open(storage::open(model_dir)?, outputs, &settings)?;
    terminal::print(&audit::run(&run, &device, &terminal::show_progress)?);
    Ok(SUCCESS)
}

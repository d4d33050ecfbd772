//! Waiting for a run to appear, and starting over whenever the directory holds a new one.

use anyhow::{Result, bail};

use super::evaluator::{Ended, EvalIo, Evaluator};
use super::outcome::Outcome;
use super::run_directory::{self, Detected, OpenedRun, RunContext};
use super::settings::Settings;
use super::waiting::Waiter;
use crate::compute::Compute;

pub fn run(io: EvalIo, settings: &Settings) -> Result<Outcome> {
    let compute = Compute::select(&settings.hardware)?;
    let delay = settings.watch.start_delay;
    if !delay.is_zero() {
        log::info!("waiting {} s before starting (--start_delay_secs)", delay.as_secs_f64());
        std::thread::sleep(delay);
    }
    let mut waiter = Waiter::new(&settings.watch);
    while let Some(run) = wait_for_run(io, settings, &compute, &mut waiter)? {
        match Evaluator::new(io, settings, run, &mut waiter)?.run()? {
            Ended::Exit(outcome) => return Ok(outcome),
            Ended::RunReplaced => {}
        }
    }
    Ok(Outcome::TimedOut)
}

/// `None` if `--eval_timeout` runs out first.
fn wait_for_run(io: EvalIo, settings: &Settings, compute: &Compute, waiter: &mut Waiter) -> Result<Option<OpenedRun>> {
    let mut context = RunContext {
        model_dir: io.model_dir,
        output_dir: io.output_dir,
        settings: &settings.run,
        scoring: &settings.scoring,
        outputs: &settings.outputs,
        settle_time: settings.backlog.settle_time,
        compute,
        has_waited: false,
    };
    while !waiter.has_timed_out() {
        waiter.watch();
        let missing = match run_directory::detect(&context)? {
            Detected::Run(run) => return Ok(Some(*run)),
            Detected::Nothing(missing) => missing,
        };
        if settings.watch.once || settings.watch.started_by_trainer {
            bail!("there is nothing to score: {missing}. Check --model_dir, or leave out --once to wait");
        }
        waiter.announce(&format!("waiting for a trainer: {missing}"));
        waiter.wait_for_run(io.model_dir.pacing().poll_interval);
        context.has_waited = true;
    }
    Ok(None)
}

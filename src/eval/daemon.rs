//! Waiting for a run to appear, and starting over whenever the directory holds a new one.

use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_storage::{StorageHandle, open_folder};

use super::evaluator::{Ended, EvalIo, Evaluator};
use super::outcome::Outcome;
use super::run_directory::{self, Detected, FoundIn, OpenedRun, RunContext};
use super::settings::Settings;
use super::waiting::Waiter;
use crate::compute::Compute;
use crate::run::search;

/// A run, and the folder that it is in: `--model_dir`, or one below it.
struct LocatedRun {
    run: OpenedRun,
    folder: StorageHandle,
}

pub fn run(io: EvalIo, settings: &Settings) -> Result<Outcome> {
    let compute = Compute::select(&settings.hardware)?;
    let delay = settings.watch.start_delay;
    if !delay.is_zero() {
        log::info!("waiting {} s before starting (--start_delay_secs)", delay.as_secs_f64());
        std::thread::sleep(delay);
    }
    let mut waiter = Waiter::new(&settings.watch);
    while let Some(LocatedRun { run, folder }) = wait_for_run(io, settings, &compute, &mut waiter)? {
        let output_dir = if has_own_output_dir(io) { io.output_dir } else { &folder };
        match Evaluator::new(EvalIo { model_dir: &folder, output_dir, ..io }, settings, run, &mut waiter)?.run()? {
            Ended::Exit(outcome) => return Ok(outcome),
            Ended::RunReplaced => {}
        }
    }
    Ok(Outcome::TimedOut)
}

fn has_own_output_dir(io: EvalIo) -> bool {
    io.output_dir.locate("") != io.model_dir.locate("")
}

/// `None` if `--eval_timeout` runs out first.
fn wait_for_run(io: EvalIo, settings: &Settings, compute: &Compute, waiter: &mut Waiter) -> Result<Option<LocatedRun>> {
    let mut context = RunContext {
        model_dir: io.model_dir,
        output_dir: io.output_dir,
        has_own_output_dir: has_own_output_dir(io),
        found_in: None,
        settings: &settings.run,
        scoring: &settings.scoring,
        outputs: &settings.outputs,
        settle_time: settings.backlog.settle_time,
        compute,
        is_once: settings.watch.once,
        has_waited: false,
    };
    let may_search = settings.run.pattern.is_none() && !settings.watch.started_by_trainer;
    while !waiter.has_timed_out() {
        waiter.watch();
        let began = Instant::now();
        let mut folder = io.model_dir.clone();
        let mut detected = run_directory::detect(&context)?;
        if may_search
            && matches!(detected, Detected::Nothing(_))
            && let Some(found_in) = newest_run_below(&context, waiter)?
        {
            folder = open_folder(&**io.model_dir, &found_in.folder)?;
            let output_dir = if context.has_own_output_dir { io.output_dir } else { &folder };
            detected = run_directory::detect(&RunContext {
                model_dir: &folder,
                output_dir,
                found_in: Some(&found_in),
                ..context
            })?;
        }
        let missing = match detected {
            Detected::Run(run) => return Ok(Some(LocatedRun { run: *run, folder })),
            Detected::Nothing(missing) | Detected::Starting(missing) => missing,
        };
        if settings.watch.once || settings.watch.started_by_trainer {
            bail!("there is nothing to score: {missing}. Check --model_dir, or leave out --once to wait");
        }
        waiter.announce(&format!("waiting for a trainer: {missing}"));
        let pacing = io.model_dir.pacing();
        waiter.wait_for_run(pacing.poll_interval, began.elapsed().mul_f64(pacing.listing_work_share));
        context.has_waited = true;
    }
    Ok(None)
}

/// `None` also if a trainer has begun to write in the directory itself.
fn newest_run_below(context: &RunContext, waiter: &mut Waiter) -> Result<Option<FoundIn>> {
    let parent = context.model_dir;
    if search::has_first_file(&**parent)? {
        return Ok(None);
    }
    let mut runs = search::runs_below(&**parent)?;
    runs.retain(|run| run.has_checkpoints || !context.is_once);
    let Some(newest) = runs.first() else { return Ok(None) };
    let which = match runs.len() {
        1 => "the only run".to_owned(),
        count => format!("the newest of {count} runs"),
    };
    waiter.announce_choice(&format!(
        "following {}, {which} below {}",
        parent.locate(&newest.folder),
        parent.locate("")
    ));
    Ok(Some(FoundIn { parent: parent.clone(), folder: newest.folder.clone() }))
}

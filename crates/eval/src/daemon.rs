//! Waiting for a run to appear, and starting over whenever the directory holds a new one.

use std::time::Instant;

use anyhow::{Result, bail};
use dawnwatch_models::device::Device;
use dawnwatch_runs::search;
use dawnwatch_storage::{Moved, StorageHandle, open_folder, without_waiting};

use super::evaluator::{Ended, EvalIo, Evaluator};
use super::outcome::Outcome;
use super::run_directory::{self, Detected, FoundIn, OpenedRun, RunContext};
use super::settings::Settings;
use super::waiting::Waiter;

/// A run, and the folder that it is in: `--model_dir`, or one below it.
struct LocatedRun {
    run: OpenedRun,
    folder: StorageHandle,
}

pub fn run(io: EvalIo, settings: &Settings, device: &Device) -> Result<Outcome> {
    let delay = settings.watch.start_delay;
    if !delay.is_zero() {
        log::info!("waiting {} s before starting (--start_delay_secs)", delay.as_secs_f64());
        std::thread::sleep(delay);
    }
    io.model_dir.never_make_again();
    if !has_own_output_dir(io) {
        io.output_dir.never_make_again();
    }
    let mut waiter = Waiter::new(&settings.watch);
    while let Some(LocatedRun { run, folder }) = wait_for_run(io, settings, device, &mut waiter)? {
        let output_dir = if has_own_output_dir(io) { io.output_dir } else { &folder };
        let evaluator = Evaluator::new(EvalIo { model_dir: &folder, output_dir, ..io }, settings, run, &mut waiter);
        match evaluator.and_then(Evaluator::run) {
            Ok(Ended::Exit(outcome)) => return Ok(outcome),
            Ok(Ended::RunReplaced) => {}
            Err(error) if error.is::<Moved>() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Outcome::TimedOut)
}

fn has_own_output_dir(io: EvalIo) -> bool {
    io.output_dir.locate("") != io.model_dir.locate("")
}

/// `None` if `--eval_timeout` runs out first.
fn wait_for_run(io: EvalIo, settings: &Settings, device: &Device, waiter: &mut Waiter) -> Result<Option<LocatedRun>> {
    let mut context = RunContext {
        model_dir: io.model_dir,
        output_dir: io.output_dir,
        has_own_output_dir: has_own_output_dir(io),
        found_in: None,
        settings: &settings.run,
        scoring: &settings.scoring,
        outputs: &settings.outputs,
        settle_time: settings.backlog.settle_time,
        device,
        is_once: settings.watch.once,
        has_waited: false,
    };
    let may_search = settings.run.pattern.is_none() && !settings.watch.started_by_trainer;
    while !waiter.has_timed_out() {
        waiter.watch();
        let began = Instant::now();
        let (found, outage) = without_waiting(|| look_for_run(&context, may_search, waiter));
        if outage.is_none() {
            let missing = match found? {
                (Detected::Run(run), folder) => return Ok(Some(LocatedRun { run: *run, folder })),
                (Detected::Settling(_), _) if settings.watch.once => {
                    std::thread::sleep(std::time::Duration::from_millis(100));
                    continue;
                }
                (Detected::Nothing(missing) | Detected::Starting(missing) | Detected::Settling(missing), _) => missing,
            };
            if settings.watch.once || settings.watch.started_by_trainer {
                bail!("there is nothing to score: {missing}. Check --model_dir, or leave out --once to wait");
            }
            waiter.announce(&format!("waiting for a trainer: {missing}"));
            context.has_waited = true;
        }
        let pacing = io.model_dir.pacing();
        waiter.wait_for_run(pacing.poll_interval, began.elapsed().mul_f64(pacing.listing_work_share));
    }
    Ok(None)
}

/// Also returns the folder that it looked in last.
fn look_for_run(context: &RunContext, may_search: bool, waiter: &mut Waiter) -> Result<(Detected, StorageHandle)> {
    let detected = run_directory::detect(context)?;
    if may_search
        && matches!(detected, Detected::Nothing(_))
        && let Some(found_in) = newest_run_below(context, waiter)?
    {
        let folder = open_folder(&**context.model_dir, &found_in.folder)?;
        folder.never_make_again();
        let output_dir = if context.has_own_output_dir { context.output_dir } else { &folder };
        let context = RunContext { model_dir: &folder, output_dir, found_in: Some(&found_in), ..*context };
        return Ok((run_directory::detect(&context)?, folder));
    }
    Ok((detected, context.model_dir.clone()))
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

//! `--mode train` and `--mode train_and_eval`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dawnwatch_storage as storage;

use super::arguments::Invocation;
use super::companion::Companion;
use super::flags::Flags;
use super::signals::Stop;
use super::{FAILURE, Mode, SUCCESS, benchmark, settings, terminal};
use crate::benchmark::Answer;
use crate::config::{RecipeName, Strategy};
use crate::train::ranks::Membership;
use crate::train::{self, Outcome, Plan, Trainer};

pub fn run(invocation @ Invocation { flags, .. }: &Invocation) -> Result<u8> {
    let is_alone = flags.machine.distribution_strategy == Strategy::Off;
    let job = if is_alone { Membership::ALONE } else { Membership::join()? };
    if !job.ranks.is_leader() {
        terminal::speak_as_follower(job.ranks.job.index);
    }
    let plan = Plan::new(settings::for_training(flags, job.ranks)?)?;
    let (answer, stop) = (Answer::on(plan.computes()), Stop::on_signals()?);
    if flags.benchmark.for_benchmark.is_some() {
        stop.also_on_request()?;
    }
    let status = if !job.ranks.is_leader() {
        let outcome = train::follow(plan, stop.requested())?;
        job.leave();
        if outcome == Outcome::Finished { SUCCESS } else { stop.exit_status() }
    } else if invocation.mode == Mode::TrainAndEval {
        train_and_evaluate(invocation, plan, job, &stop)?
    } else {
        let model_dir = model_dir_for_training(flags, plan.recipe())?;
        let outcome =
            Trainer::begin(plan, storage::open(&model_dir)?)?.run(stop.requested(), &terminal::show_progress)?;
        job.leave();
        if outcome == Outcome::Finished { SUCCESS } else { interrupted(flags, &model_dir, &stop) }
    };
    benchmark::answer(flags, answer, None);
    Ok(status)
}

fn train_and_evaluate(
    invocation @ Invocation { flags, .. }: &Invocation,
    plan: Plan,
    job: Membership,
    stop: &Stop,
) -> Result<u8> {
    ensure!(plan.has_validation(), "there are no validation images to score; add some, or use --mode train");
    let (model_dir, retention) = (model_dir_for_training(flags, plan.recipe())?, plan.retention());
    let storage = storage::open(&model_dir)?;
    let trainer = Trainer::begin(plan, storage.clone())?;
    let run_id = trainer.run_id().to_owned();

    let evaluator = Companion::start(invocation.for_companion(&model_dir))?;
    let status = match trainer.run(stop.requested(), &terminal::show_progress).inspect(|_| job.leave()) {
        Ok(Outcome::Finished) => evaluator.finish(stop)?,
        Ok(Outcome::Interrupted) => None,
        Err(error) => {
            // What was saved before the failure still gets its rows.
            let _reported_by_itself = evaluator.finish(stop);
            return Err(error);
        }
    };
    let Some(status) = status else { return Ok(interrupted(flags, &model_dir, stop)) };
    retention.apply(&*storage, &run_id)?;
    if status != FAILURE {
        print_table(flags, &model_dir)?;
    }
    Ok(status)
}

fn print_table(flags: &Flags, model_dir: &Path) -> Result<()> {
    let outputs = storage::open(flags.evaluation.output_dir.as_deref().unwrap_or(model_dir))?;
    let evaluation = flags.evaluation.eval_name.clone().unwrap_or_default();
    let partial = flags.evaluation.eval_steps.map(|_| evaluation.partial_results());
    for name in partial.into_iter().chain([evaluation.results()]) {
        if let Some(table) = outputs.read(&name, u64::MAX)? {
            terminal::print(&String::from_utf8_lossy(&table));
            break;
        }
    }
    Ok(())
}

fn interrupted(flags: &Flags, model_dir: &Path, stop: &Stop) -> u8 {
    match flags.run.model_dir {
        Some(_) => log::info!("the same command continues the run"),
        None => log::info!("to continue the run, add --model_dir {}", model_dir.display()),
    }
    stop.exit_status()
}

/// `--model_dir`, or else a folder under `runs` that no one else has.
fn model_dir_for_training(flags: &Flags, recipe: RecipeName) -> Result<PathBuf> {
    if let Some(given) = &flags.run.model_dir {
        return Ok(given.clone());
    }
    let stem = format!("{recipe}-{}", chrono::Local::now().format("%Y%m%d-%H%M%S"));
    let mut path = Path::new("runs").join(&stem);
    for attempt in 2.. {
        match std::fs::create_dir_all("runs").map(|()| std::fs::create_dir(&path)) {
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                path.set_file_name(format!("{stem}-{attempt}"));
            }
            created => {
                created.flatten().with_context(|| format!("cannot create {}; give --model_dir", path.display()))?;
                break;
            }
        }
    }
    Ok(path)
}

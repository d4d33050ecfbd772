//! `dawnwatch train` and `dawnwatch train_and_eval`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{RecipeName, Strategy};
use dawnwatch_core::run::names::{RUN, RUN_LOCK, TRAIN_FOLDER};
use dawnwatch_data::classes_around;
use dawnwatch_metrics::{Metric, Problem};
use dawnwatch_storage::{self as storage, Sharing};
use dawnwatch_train::ranks::MpiJob;
use dawnwatch_train::{self as train, Outcome, Plan, Trainer};

use super::child_evaluator::{self, ChildEvaluator};
use super::flags::EvaluationFlags;
use super::given_flags::GivenFlags;
use super::modes::{TrainAndEvalArgs, TrainArgs};
use super::signals::Stop;
use super::status::{FAILURE, SUCCESS};
use super::{harness_child, logging, settings, terminal};
use crate::benchmark::ChildReport;

pub fn run(args: &TrainArgs) -> Result<u8> {
    run_rank(args, None, |plan, job, stop| lead(args, plan, job, stop))
}

pub fn run_with_evaluator(args: &TrainAndEvalArgs, given: &GivenFlags) -> Result<u8> {
    let best_metric = args.evaluation.goal.criteria().best_metric(Problem::SingleLabel);
    run_rank(&args.train, Some(best_metric), |plan, job, stop| lead_with_evaluator(args, given, plan, job, stop))
}

/// Joins the job, and then leads it if this process is rank 0 or alone, or else follows.
fn run_rank(
    args: &TrainArgs,
    best_metric: Option<Metric>,
    lead: impl FnOnce(Plan, MpiJob, &Stop) -> Result<u8>,
) -> Result<u8> {
    let is_alone = args.training.replicas.distribution_strategy == Strategy::Off;
    let job = if is_alone { MpiJob::ALONE } else { MpiJob::join()? };
    if !job.ranks.is_leader() {
        logging::become_follower(job.ranks.job.index);
    }
    let plan = Plan::new(settings::for_training(args, best_metric, job.ranks)?)?;
    let child_report = ChildReport::on(&plan.devices());
    let stop = Stop::on_signals()?;
    if args.child.is_in_a_benchmark() {
        stop.also_on_request()?;
    }
    let status = if job.ranks.is_leader() { lead(plan, job, &stop)? } else { follow(plan, job, &stop)? };
    harness_child::print_report(args.child, child_report, None);
    Ok(status)
}

fn follow(plan: Plan, job: MpiJob, stop: &Stop) -> Result<u8> {
    let outcome = train::follow(plan, &stop.requested)?;
    job.leave();
    Ok(if outcome == Outcome::Finished { SUCCESS } else { stop.exit_status() })
}

fn lead(args: &TrainArgs, plan: Plan, job: MpiJob, stop: &Stop) -> Result<u8> {
    let model_dir = choose_model_dir(args, plan.recipe.name)?;
    let trainer = Trainer::start(plan, storage::open(&model_dir)?)?;
    let outcome = trainer.run(&stop.requested, &terminal::show_progress)?;
    job.leave();
    if outcome == Outcome::Interrupted {
        say_how_to_continue(args, &model_dir);
        return Ok(stop.exit_status());
    }
    Ok(SUCCESS)
}

fn lead_with_evaluator(
    args: &TrainAndEvalArgs,
    given: &GivenFlags,
    plan: Plan,
    job: MpiJob,
    stop: &Stop,
) -> Result<u8> {
    ensure!(plan.has_validation, "there are no validation images to score; add some, or use `dawnwatch train`");
    let model_dir = choose_model_dir(&args.train, plan.recipe.name)?;
    let retention = plan.settings.retention;
    let storage = storage::open(&model_dir)?;
    let trainer = Trainer::start(plan, storage.clone())?;
    let run_id = trainer.run_id().to_owned();
    // It keeps the evaluator of a sweep from coming before this one.
    let _lock = storage::local_path(&*storage, "").map(|_| storage.lock(RUN_LOCK, Sharing::Alone)).transpose()?;

    let evaluator = ChildEvaluator::start(child_evaluator::arguments(&args.train, given, &model_dir), None)?;
    let outcome = match trainer.run(&stop.requested, &terminal::show_progress) {
        Ok(outcome) => outcome,
        Err(error) => {
            // What was saved before the failure still gets its rows.
            let _reported_by_itself = evaluator.finish(stop);
            return Err(error);
        }
    };
    job.leave();
    let status = match outcome {
        Outcome::Finished => evaluator.finish(stop)?,
        Outcome::Interrupted => None,
    };
    let Some(status) = status else {
        say_how_to_continue(&args.train, &model_dir);
        return Ok(stop.exit_status());
    };
    retention.apply(&*storage, &run_id)?;
    if status != FAILURE {
        print_table(&args.evaluation, &model_dir)?;
    }
    Ok(status)
}

fn print_table(flags: &EvaluationFlags, model_dir: &Path) -> Result<()> {
    let outputs = storage::open(flags.output_dir.as_deref().unwrap_or(model_dir))?;
    let evaluation = flags.name.evaluation();
    let mut table = None;
    if flags.eval_steps.is_some() {
        table = outputs.read(&evaluation.partial_results(), u64::MAX)?;
    }
    if table.is_none() {
        table = outputs.read(&evaluation.results(), u64::MAX)?;
    }
    if let Some(table) = table {
        terminal::print(&String::from_utf8_lossy(&table));
    }
    Ok(())
}

fn say_how_to_continue(args: &TrainArgs, model_dir: &Path) {
    if args.model_dir.path().is_some() {
        log::info!("the same command continues the run");
    } else {
        log::info!("to continue the run, add --model_dir {}", model_dir.display());
    }
}

/// Our `train/` would be the data's own, or a class. A run that has begun there may go on.
fn ensure_apart_from_images(args: &TrainArgs, model_dir: &Path) -> Result<()> {
    let data = args.model.data.data_dir.as_ref().filter(|_| !model_dir.join(RUN).exists());
    if let Some(classes) = data.and_then(|data| classes_around(&model_dir.join(TRAIN_FOLDER), data)) {
        bail!("the run would be written among the images in {}; give it a --model_dir of its own", classes.display());
    }
    Ok(())
}

/// `--model_dir`, or else a new folder under `runs`.
fn choose_model_dir(args: &TrainArgs, recipe: RecipeName) -> Result<PathBuf> {
    if let Some(given) = args.model_dir.path() {
        ensure_apart_from_images(args, given)?;
        return Ok(given.to_owned());
    }
    let cannot_create = |path: &Path| format!("cannot create {}; give --model_dir", path.display());
    let stem = format!("{recipe}-{}", chrono::Local::now().format("%Y%m%d-%H%M%S"));
    let mut path = Path::new("runs").join(&stem);
    std::fs::create_dir_all("runs").with_context(|| cannot_create(&path))?;
    let mut attempt = 1;
    while let Err(error) = std::fs::create_dir(&path) {
        if error.kind() != ErrorKind::AlreadyExists {
            return Err(error).context(cannot_create(&path));
        }
        attempt += 1;
        path.set_file_name(format!("{stem}-{attempt}"));
    }
    Ok(path)
}

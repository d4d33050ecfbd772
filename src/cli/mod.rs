//! From flags to typed settings, one function per mode, and an exit status.

mod arguments;
mod companion;
mod config_file;
mod export;
#[cfg(test)]
mod failing_storage_tests;
mod flags;
mod foreign_flags;
mod output_flags;
mod priority;
mod report;
mod settings;
mod signals;
mod terminal;
mod values;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

pub use flags::Mode;

use crate::config::RecipeName;
use crate::report::Point;
use crate::run::results::{HEADER, Row};
use crate::run::score::Slice;
use crate::storage::{LocalDisk, SharedStorage};
use crate::train::{Plan, Trainer};
use crate::{eval, train};
use arguments::Invocation;
use companion::Companion;
use flags::Flags;
use signals::Stop;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;
const INCOMPLETE: u8 = 3;
const TIMED_OUT: u8 = 4;
const MISSED: u8 = 5;

/// Flags that cannot work together, whatever the files hold.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

pub fn main(program: &'static str, default_mode: Mode) -> ExitCode {
    terminal::install(program);
    let outcome = arguments::parse(program, default_mode, std::env::args_os().skip(1)).and_then(|invocation| {
        signals::survive_file_size_limit()?;
        match invocation.mode {
            Mode::Train => train(&invocation.flags),
            Mode::Eval => match &invocation.flags.foreign.checkpoint {
                Some(checkpoint) => score_one(&invocation, checkpoint),
                None => evaluate(&invocation),
            },
            Mode::TrainAndEval => train_and_evaluate(&invocation),
            Mode::Report => report::run(&invocation.flags),
            Mode::Export => export::run(&invocation.flags),
        }
    });
    terminal::clear_progress();
    ExitCode::from(outcome.unwrap_or_else(|error| match error.downcast::<clap::Error>() {
        Ok(help_or_error) => {
            let _closed_pipe = help_or_error.print();
            if help_or_error.use_stderr() { BAD_USAGE } else { SUCCESS }
        }
        Err(error) => {
            log::error!("{error:#}");
            if error.is::<Usage>() { BAD_USAGE } else { FAILURE }
        }
    }))
}

fn storage(path: &Path) -> SharedStorage {
    Arc::new(LocalDisk::new(path))
}

/// Replaces `--output` whole.
fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let name = path.file_name().and_then(|name| name.to_str()).filter(|_| !path.is_dir());
    let name = name.with_context(|| format!("--output {} is not the name of a file", path.display()))?;
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        // A link or a device such as /dev/stdout must not be replaced.
        return std::fs::write(path, bytes).with_context(|| format!("cannot write {}; check --output", path.display()));
    }
    storage(path.parent().unwrap_or(Path::new(""))).publish(name, bytes)
}

fn train(flags: &Flags) -> Result<u8> {
    let plan = Plan::new(settings::for_training(flags)?)?;
    let (model_dir, stop) = (model_dir_for_training(flags, plan.recipe())?, Stop::on_signals()?);
    Ok(match Trainer::begin(plan, storage(&model_dir))?.run(stop.requested(), &terminal::show_progress)? {
        train::Outcome::Finished => SUCCESS,
        train::Outcome::Interrupted => interrupted(flags, &model_dir, &stop),
    })
}

fn score_one(Invocation { flags, .. }: &Invocation, checkpoint: &Path) -> Result<u8> {
    priority::set(flags.evaluation.nice, 0);
    let (settings, location) = (settings::for_evaluation(flags, Vec::new())?, settings::locate(checkpoint)?);
    let eval::single::Scored { image_size, tally, predictions } =
        eval::single::score(&location, &settings, &terminal::show_progress)?;
    let ([top1, top5], loss) = (tally.accuracies(), tally.loss.map(|loss| format!("{loss:.4}")).unwrap_or_default());
    terminal::print(&format!(
        "image_size\timages\ttop1Accuracy\ttop5Accuracy\tloss\n{image_size}\t{}\t{top1:.2}\t{top5:.2}\t{loss}\n",
        tally.images
    ));
    if let Some(table) = predictions {
        let outputs = storage(flags.evaluation.output_dir.as_deref().unwrap_or(Path::new(".")));
        outputs.publish("predictions.tsv", &table)?;
        log::info!("the predictions are in {}", outputs.locate("predictions.tsv"));
    }
    for Slice { attribute, value, images, top1_correct, top5_correct } in
        tally.slices.iter().filter(|slice| slice.images > 0)
    {
        let [top1, top5] = [top1_correct, top5_correct].map(|&correct| 100.0 * correct as f64 / *images as f64);
        log::info!("{attribute} = {value}: top-1 {top1:.2}%, top-5 {top5:.2}%, of {images}");
    }
    let point = Point { top1, top5: Some(top5), step: Some(0), ..Point::default() };
    Ok(if flags.goal.target.is_some_and(|target| !point.meets(target)) { MISSED } else { SUCCESS })
}

fn evaluate(invocation @ Invocation { flags, .. }: &Invocation) -> Result<u8> {
    let missing =
        || Usage("--model_dir is missing; give the directory that the trainer writes to, or one --checkpoint".into());
    let model_dir = flags.run.model_dir.as_deref().ok_or_else(missing)?;
    priority::set(flags.evaluation.nice, priority::BESIDE_A_TRAINER);
    let settings = settings::for_evaluation(flags, invocation.descriptive_flags())?;
    if settings.supervised {
        companion::end_with_parent();
    }
    let header = Cell::new(HEADER);
    let outcome = eval::run(eval::Job {
        settings: &settings,
        model_dir: &storage(model_dir),
        output_dir: &storage(flags.evaluation.output_dir.as_deref().unwrap_or(model_dir)),
        on_row: &|row: Row| terminal::print(&format!("{}{row}", header.take())),
        report: if settings.supervised { &drop } else { &terminal::show_progress },
    })?;
    Ok(match outcome {
        eval::Outcome::Finished => SUCCESS,
        eval::Outcome::Incomplete => INCOMPLETE,
        eval::Outcome::TimedOut => TIMED_OUT,
        eval::Outcome::Missed => MISSED,
    })
}

fn train_and_evaluate(invocation @ Invocation { flags, .. }: &Invocation) -> Result<u8> {
    let settings = settings::for_training(flags)?;
    let (retention, plan) = (settings.retention, Plan::new(settings)?);
    ensure!(plan.has_validation(), "there are no validation images to score; add some, or use --mode train");
    let (model_dir, stop) = (model_dir_for_training(flags, plan.recipe())?, Stop::on_signals()?);
    let trainer = Trainer::begin(plan, storage(&model_dir))?;
    let run_id = trainer.run_id().to_owned();

    let evaluator = Companion::start(invocation.for_companion(&model_dir))?;
    let status = match trainer.run(stop.requested(), &terminal::show_progress) {
        Ok(train::Outcome::Finished) => evaluator.finish(&stop)?,
        Ok(train::Outcome::Interrupted) => None,
        Err(error) => {
            // What was saved before the failure still gets its rows.
            let _reported_by_itself = evaluator.finish(&stop);
            return Err(error);
        }
    };
    let Some(status) = status else { return Ok(interrupted(flags, &model_dir, &stop)) };
    retention.apply(&*storage(&model_dir), &run_id)?;
    if status != FAILURE {
        print_table(flags, &model_dir)?;
    }
    Ok(status)
}

fn print_table(flags: &Flags, model_dir: &Path) -> Result<()> {
    let outputs = storage(flags.evaluation.output_dir.as_deref().unwrap_or(model_dir));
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

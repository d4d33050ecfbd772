//! From flags to typed settings, one function per mode, and an exit status.

mod arguments;
mod benchmark;
mod benchmark_flags;
mod cases;
mod companion;
mod config_file;
mod export;
#[cfg(test)]
mod failing_storage_tests;
mod flags;
mod foreign_flags;
mod mode;
mod output_flags;
mod priority;
mod report;
mod settings;
mod signals;
mod terminal;
mod training;
mod values;

use std::cell::Cell;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};

pub use mode::Mode;

use dawnwatch_storage as storage;

use crate::benchmark::{Answer, LACKING, Part};
use crate::config::Lacks;
use crate::eval;
use crate::report::Point;
use crate::run::results::{HEADER, Row};
use crate::run::score::Slice;
use crate::train::ranks;
use arguments::Invocation;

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
    let mut part = None;
    let outcome = arguments::parse(program, default_mode, std::env::args_os().skip(1)).and_then(|invocation| {
        part = invocation.flags.benchmark.for_benchmark;
        dispatch(&invocation)
    });
    terminal::clear_progress();
    ExitCode::from(outcome.unwrap_or_else(|error| match error.downcast::<clap::Error>() {
        Ok(help_or_error) => {
            let _closed_pipe = help_or_error.print();
            if help_or_error.use_stderr() { BAD_USAGE } else { SUCCESS }
        }
        Err(error) => {
            log::error!("{error:#}");
            let status = match error {
                _ if error.is::<Usage>() => BAD_USAGE,
                _ if error.is::<Lacks>() && part.is_some() => LACKING,
                _ => FAILURE,
            };
            ranks::abort(status);
            status
        }
    }))
}

fn dispatch(invocation @ Invocation { mode, flags, .. }: &Invocation) -> Result<u8> {
    signals::survive_file_size_limit()?;
    let part = flags.benchmark.for_benchmark;
    if matches!(part, Some(Part::Usual | Part::Latency)) {
        companion::end_with_parent();
    }
    match (mode, flags.foreign.checkpoint.as_deref(), part) {
        (Mode::Train | Mode::TrainAndEval, ..) => training::run(invocation),
        (Mode::Eval, None, _) => evaluate(invocation),
        (Mode::Eval, Some(checkpoint), Some(Part::Latency)) => benchmark::time_inference(flags, checkpoint),
        (Mode::Eval, Some(checkpoint), Some(Part::Inputs)) => benchmark::print_inputs(flags, checkpoint),
        (Mode::Eval, Some(checkpoint), _) => score_one(invocation, checkpoint),
        (Mode::Report, ..) => report::run(flags),
        (Mode::Export, ..) => export::run(flags).inspect(|_| benchmark::answer(flags, Answer::default(), None)),
        (Mode::Benchmark, ..) => benchmark::run(invocation),
    }
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    (storage::is_url(a) && a == b) || a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// Replaces `--output` whole.
fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let name = path.file_name().and_then(|name| name.to_str()).filter(|_| !path.is_dir());
    let name = name.with_context(|| format!("--output {} is not the name of a file", path.display()))?;
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        // A link or a device such as /dev/stdout must not be replaced.
        return std::fs::write(path, bytes).with_context(|| format!("cannot write {}; check --output", path.display()));
    }
    storage::open(path.parent().unwrap_or(Path::new("")))?.publish(name, bytes)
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
        let outputs = storage::open(flags.evaluation.output_dir.as_deref().unwrap_or(Path::new(".")))?;
        outputs.publish("predictions.tsv", &table)?;
        log::info!("the predictions are in {}", outputs.locate("predictions.tsv"));
    }
    for Slice { attribute, value, images, top1_correct, top5_correct } in
        tally.slices.iter().filter(|slice| slice.images > 0)
    {
        let [top1, top5] = [top1_correct, top5_correct].map(|&correct| 100.0 * correct as f64 / *images as f64);
        log::info!("{attribute} = {value}: top-1 {top1:.2}%, top-5 {top5:.2}%, of {images}");
    }
    benchmark::answer(flags, Answer::default(), Some(&tally));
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
        model_dir: &storage::open(model_dir)?,
        output_dir: &storage::open(flags.evaluation.output_dir.as_deref().unwrap_or(model_dir))?,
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

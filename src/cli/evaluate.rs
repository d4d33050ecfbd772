//! `dawnwatch eval`.

use std::path::Path;

use anyhow::{Result, bail};
use clap::Args;
use dawnwatch_core::config::ImageSize;
use dawnwatch_core::run::results::{cell, header};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::units::Step;
use dawnwatch_eval as eval;
use dawnwatch_eval::single::SingleCheckpoint;
use dawnwatch_metrics::Metric;
use dawnwatch_report::{Point, text};
use dawnwatch_storage as storage;
use dawnwatch_storage::bucket::check_address;
use dawnwatch_train::scoring_device;

use super::flags::{NetworkFlags, OtherTrainerFlags, PreprocessingFlags, ScheduleFlags};
use super::given_flags::GivenFlags;
use super::modes::EvalArgs;
use super::row_printer::RowPrinter;
use super::status::{INCOMPLETE, MISSED, SUCCESS, TIMED_OUT, Usage};
use super::{child_evaluator, harness_child, priority, settings, terminal};
use crate::benchmark::{ChildReport, ChildTask};

/// The flags that a `run.json` makes needless.
#[derive(Args)]
struct RunDescription {
    #[command(flatten)]
    schedule: ScheduleFlags,
    #[command(flatten)]
    other_trainer: OtherTrainerFlags,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
    #[command(flatten)]
    network: NetworkFlags,
}

/// Comes before any thread is started.
pub fn set_priority(args: &EvalArgs) {
    let is_beside_a_trainer = args.source.checkpoint.is_none();
    if matches!(args.child.for_benchmark, Some(ChildTask::Usual) | None) {
        priority::set(args.evaluation.scoring.nice, is_beside_a_trainer.then_some(priority::BESIDE_A_TRAINER));
    }
}

pub fn run(args: &EvalArgs, given: &GivenFlags) -> Result<u8> {
    let Some(checkpoint) = &args.source.checkpoint else { return watch_model_dir(args, given) };
    match args.child.for_benchmark {
        Some(ChildTask::Latency) => harness_child::time_inference(args, checkpoint),
        Some(ChildTask::Inputs) => harness_child::print_inputs(args, checkpoint),
        Some(ChildTask::Usual) | None => score_checkpoint(args, checkpoint),
    }
}

fn watch_model_dir(args: &EvalArgs, given: &GivenFlags) -> Result<u8> {
    let Some(model_dir) = args.source.model_dir.path() else {
        bail!(Usage("there is nothing to score; give the run's directory (--model_dir), or one --checkpoint".into()));
    };
    args.more.iter().try_for_each(|path| check_address(path).map_err(|error| Usage(error.to_string())))?;
    let settings = settings::for_evaluation(args, flags_superseded_by_run_json(args, given))?;
    if args.child.supervised {
        child_evaluator::end_with_parent();
        // Several may share one terminal.
        if let Some(names) = &args.evaluation.name.name {
            terminal::set_log_name(format!("evaluator {}", names.name()).leak());
        }
    }
    let paths = Vec::from_iter([model_dir.to_owned()].into_iter().chain(args.more.iter().cloned()));
    let (audience, device) = (RowPrinter::new(!args.child.supervised), scoring_device(&settings.hardware)?);
    Ok(match eval::follow(&paths, args.evaluation.output_dir.as_deref(), &audience, &settings, &device)? {
        eval::Outcome::Finished => SUCCESS,
        eval::Outcome::Incomplete => INCOMPLETE,
        eval::Outcome::TimedOut => TIMED_OUT,
        eval::Outcome::Missed => MISSED,
    })
}

/// The flags to warn of if the run describes itself. A shared file's and a trainer's are there for the trainer.
fn flags_superseded_by_run_json(args: &EvalArgs, given: &GivenFlags) -> Vec<String> {
    if args.config.path.is_some() || args.child.supervised {
        return Vec::new();
    }
    given.only::<RunDescription>().names()
}

fn score_checkpoint(args: &EvalArgs, checkpoint: &Path) -> Result<u8> {
    let settings = settings::for_evaluation(args, Vec::new())?;
    let location = settings::locate(checkpoint)?;
    let device = scoring_device(&settings.hardware)?;
    let checkpoint = SingleCheckpoint::open(&location, &settings)?;
    if args.child.is_in_a_benchmark() {
        checkpoint.check_runs_on(&device)?;
    }
    let scored = checkpoint.score(&device, &terminal::show_progress)?;
    if scored.doubt.is_none() {
        print_score(scored.image_size, &scored.tally);
    }
    if let Some(table) = &scored.predictions_file {
        let outputs = storage::open(args.evaluation.output_dir.as_deref().unwrap_or(Path::new(".")))?;
        outputs.publish("predictions.tsv", table)?;
        log::info!("the predictions are in {}", outputs.locate("predictions.tsv"));
    }
    let (tally, criteria) = (&scored.tally, args.evaluation.goal.criteria());
    if let Some(doubt) = &scored.doubt {
        let values = text::values(&tally.metrics, Metric::headline(tally.problem())).replace(", ", " and ");
        log::warn!("the score, {values}, is unconfirmed. {doubt}");
        return Ok(INCOMPLETE);
    }
    log_metrics(tally, &criteria.leading_metrics(tally.problem()));
    harness_child::print_report(args.child, ChildReport::default(), Some(tally));

    let Some(target) = criteria.target else { return Ok(SUCCESS) };
    if tally.metrics.get(target.metric).is_none() {
        log::warn!("the score has no {}, so it misses the target", target.metric);
    }
    let point = Point { metrics: tally.metrics.clone(), step: Some(Step(0)), ..Point::default() };
    Ok(if point.meets(target) { SUCCESS } else { MISSED })
}

fn print_score(image_size: ImageSize, tally: &Tally) {
    let titles = Vec::from_iter(header(tally.problem()).split_whitespace().skip(2)).join("\t");
    let (images, values, loss) = (tally.images, tally.headline().map(|it| cell(it, 2)).join("\t"), cell(tally.loss, 4));
    terminal::print(&format!("image_size\timages\t{titles}\tloss\n{image_size}\t{images}\t{values}\t{loss}\n"));
}

/// Slices have only the `leading` ones.
fn log_metrics(tally: &Tally, leading: &[Metric]) {
    if tally.from_logits {
        log::info!("{}", text::values(&tally.metrics, Metric::ALL));
    }
    for slice in tally.slices.iter().filter(|slice| slice.images > 0) {
        let values = text::values(&slice.metrics, leading.iter().copied());
        log::info!("{} = {}: {values}, of {}", slice.attribute, slice.value, slice.images);
    }
}

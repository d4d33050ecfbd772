//! Running a trial's commands, and turning what they report into metrics.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::Unsupported;
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::{self as storage, Storage};

use super::case::{Bounds, Case, ExecutionMode};
use super::child_report::{ChildReport, counts};
use super::process::{self, Supervision};
use super::summary::{
    EXP_PER_SECOND, LATENCY_MEAN, LATENCY_P50, LATENCY_P99, Metric, PEAK_MEMORY, ProcessInfo, Summary,
    TIME_TO_ACCURACY, TOP_1, TOP_5,
};
use super::tflite::LiteRt;
use super::throughput::Throughput;
use super::trial_folder::TrialFolder;

const MODEL_DIR: &str = "model";

/// Accuracies as fractions, and the number of images behind them.
#[derive(Clone, Copy)]
struct Accuracy {
    images: u64,
    top1: f64,
    top5: f64,
}

impl Accuracy {
    fn of([images, top1_correct, top5_correct]: [u64; 3]) -> Self {
        Self { images, top1: top1_correct as f64 / images as f64, top5: top5_correct as f64 / images as f64 }
    }

    fn meets_lower_bounds(self, bounds: Bounds) -> bool {
        bounds.min_top_1.is_none_or(|min| self.top1 >= min) && bounds.min_top_5.is_none_or(|min| self.top5 >= min)
    }
}

struct Model {
    checkpoint: PathBuf,
    /// Known if an evaluator ran beside its trainer.
    accuracy: Option<Accuracy>,
}

pub struct Measurement<'a> {
    pub summary: Summary,
    /// The GPUs that the measured command used.
    pub gpus: Vec<String>,
    case: &'a Case,
    folder: &'a TrialFolder<'a>,
    supervision: Supervision<'a>,
}

impl<'a> Measurement<'a> {
    pub fn new(case: &'a Case, folder: &'a TrialFolder<'a>, supervision: Supervision<'a>, summary: Summary) -> Self {
        Self { summary, gpus: Vec::new(), case, folder, supervision }
    }

    pub fn run(&mut self, seed: u64) -> Result<()> {
        let case = self.case;
        if let Some(reason) = &case.skip_reason {
            bail!(Unsupported(reason.clone()));
        }
        let accuracy = match case.mode {
            ExecutionMode::Performance | ExecutionMode::Accuracy => self.model(seed)?.accuracy,
            ExecutionMode::TfliteAccuracy => {
                // First, so that no training is wasted if it is missing.
                let litert = LiteRt::find(&case.python)?;
                let model = self.model(seed)?;
                self.score_tflite(&litert, &model)?
            }
            ExecutionMode::Inference => {
                let model = self.model(seed)?;
                self.time_inference(&model.checkpoint)?
            }
        };
        ensure!(accuracy.is_some() || case.mode == ExecutionMode::Performance, "its model got no score");
        if let Some(Accuracy { images, top1, top5 }) = accuracy {
            let Bounds { min_top_1, max_top_1, min_top_5 } = case.bounds;
            self.record(Metric { min_value: min_top_1, max_value: max_top_1, ..Metric::new(TOP_1, top1) });
            self.record(Metric { min_value: min_top_5, ..Metric::new(TOP_5, top5) });
            self.summary.add_extra("validation_images", images);
        }
        let peak_mebibytes = self.summary.process_info.max_rss as f64 / f64::from(1 << 20);
        self.record(Metric::new(PEAK_MEMORY, peak_mebibytes));
        Ok(())
    }

    /// The one given, or else a newly trained one.
    fn model(&mut self, seed: u64) -> Result<Model> {
        match &self.case.checkpoint {
            Some(checkpoint) => Ok(Model { checkpoint: checkpoint.clone(), accuracy: None }),
            None => self.train(seed),
        }
    }

    fn train(&mut self, seed: u64) -> Result<Model> {
        let case = self.case;
        let path = self.folder.path.join(MODEL_DIR);
        let model_dir = storage::open(&path)?;
        let is_resumed = RunFile::read(&*model_dir)?.is_some();
        let launched_at = WallTime::now();
        let mode = if case.evaluates { "train_and_eval" } else { "train" };
        let flags = [flag("model_dir", &path), flag("seed", seed.to_string())];
        let child_report = self.run_command(mode, &case.training, &flags)?;
        self.record_device(&child_report);

        let RunFile { config, started_at, .. } = RunFile::read(&*model_dir)?.context("its trainer left no run")?;
        let throughput = Throughput::read(&*model_dir, config.batch_size)?;
        for metric in throughput.metrics(case.log_steps, config.steps_per_epoch.get()) {
            self.record(metric);
        }
        if !is_resumed && let Some(seconds) = throughput.first_step_seconds() {
            let first_step_at = started_at.unix_seconds() + seconds;
            self.record(Metric::new("startup_time", first_step_at - launched_at.unix_seconds()));
        }
        self.summary.add_extra("model", &config.model);
        self.summary.add_extra("batch_size", config.batch_size);
        self.summary.add_extra("train_steps", config.total_steps);
        self.summary.add_extra("phases", config.phases.describe(config.total_steps, config.steps_per_epoch.get()));
        self.summary.add_extra("seed", seed);
        self.summary.add_extra("resumed", is_resumed);

        let mut accuracy = None;
        if case.evaluates {
            self.record_time_to_accuracy(&*model_dir)?;
            let last = whole_score(&*model_dir, config.total_steps)?.context("its last checkpoint got no score")?;
            accuracy = Some(Accuracy::of(counts(&last.tally)));
        }
        if case.mode == ExecutionMode::Performance {
            remove_weights(&*model_dir)?;
            let has_speed = self.summary.metric(EXP_PER_SECOND).is_some();
            ensure!(has_speed, "its run is shorter than twice --log_steps; lower that");
        }
        Ok(Model { checkpoint: path.join(names::checkpoint(config.total_steps)), accuracy })
    }

    /// Records when the lower bounds were first met, if there are any.
    fn record_time_to_accuracy(&mut self, model_dir: &dyn Storage) -> Result<()> {
        let bounds = self.case.bounds;
        if bounds.min_top_1.is_none() && bounds.min_top_5.is_none() {
            return Ok(());
        }
        for step in Score::steps(model_dir, &EvalNames::default())? {
            let Some(score) = whole_score(model_dir, step)? else { continue };
            // Not the wall's hours, which would count the time between an interruption and the resume.
            let Some(hours) = score.train_hours else { continue };
            if Accuracy::of(counts(&score.tally)).meets_lower_bounds(bounds) {
                self.record(Metric::new(TIME_TO_ACCURACY, 3600.0 * hours));
                self.record(Metric::new("epochs_to_accuracy", score.epoch));
                break;
            }
        }
        Ok(())
    }

    fn score_tflite(&mut self, litert: &LiteRt, model: &Model) -> Result<Option<Accuracy>> {
        if let Some(accuracy) = model.accuracy {
            self.record(Metric::new("accuracy_top_1_before_export", accuracy.top1));
        }
        let case = self.case;
        let checkpoint = flag("checkpoint", &model.checkpoint);
        let file = self.folder.path.join("model.tflite");
        self.run_command("export", &case.exporting, &[checkpoint.clone(), flag("output", &file)])?;

        let input_arguments =
            [&["eval".into(), checkpoint, flag("for_benchmark", "inputs")], &case.scoring[..]].concat();
        let scorer = [flag("eval_command", litert.command(&input_arguments)?), flag("eval_command_timeout", "1e9")];
        let child_report = self.run_command("eval", &scorer, &[flag("checkpoint", &file)])?;
        Ok(child_report.counts.map(Accuracy::of))
    }

    fn time_inference(&mut self, checkpoint: &Path) -> Result<Option<Accuracy>> {
        // The training's figures are not what this benchmark is about.
        self.summary.benchmark_result.metrics.clear();
        self.summary.process_info = ProcessInfo::default();
        let flags = [flag("checkpoint", checkpoint), flag("for_benchmark", "latency")];
        let child_report = self.run_command("eval", &self.case.scoring, &flags)?;
        self.record_device(&child_report);
        let latency = child_report.latency.context("no image was timed")?;
        self.record(Metric::new(LATENCY_MEAN, 1e3 * latency.mean));
        self.record(Metric::new(LATENCY_P50, 1e3 * latency.p50));
        self.record(Metric::new(LATENCY_P99, 1e3 * latency.p99));
        Ok(child_report.counts.map(Accuracy::of))
    }

    fn run_command(&mut self, mode: &str, arguments: &[OsString], overrides: &[OsString]) -> Result<ChildReport> {
        // Of a flag given twice, the later one counts.
        let arguments = [&[mode.into(), flag("for_benchmark", "usual")], arguments, overrides].concat();
        let on_line = |line: &str| {
            (self.supervision.on_line)(line);
            // If the folder cannot be written to, writing the summary reports that.
            let _ = self.folder.log(line);
        };
        let supervision = Supervision { stop: self.supervision.stop, on_line: &on_line };
        process::run(&arguments, supervision, &mut self.summary.process_info)
    }

    fn record(&mut self, metric: Metric) {
        self.summary.benchmark_result.metrics.push(metric);
    }

    fn record_device(&mut self, child_report: &ChildReport) {
        self.summary.remove_extra("device");
        if let Some(device) = &child_report.device {
            self.summary.add_extra("device", device);
        }
        self.gpus.clone_from(&child_report.gpus);
    }
}

fn flag(name: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value);
    flag
}

/// The default evaluation's score, if it covers every image.
fn whole_score(model_dir: &dyn Storage, step: Step) -> Result<Option<Score>> {
    Ok(Score::read(model_dir, &EvalNames::default(), step)?.filter(Score::covers_all_images))
}

/// The weights of a few steps are of no use, and would fill the disk over many runs.
fn remove_weights(model_dir: &dyn Storage) -> Result<()> {
    let checkpoints = names::checkpoints_among(model_dir.list("")?.unwrap_or_default());
    for step in checkpoints.into_keys() {
        model_dir.delete(&names::checkpoint(step))?;
    }
    for step in names::optimizer_steps(model_dir)? {
        model_dir.delete(&names::optimizer_state(step))?;
    }
    Ok(())
}

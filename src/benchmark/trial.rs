//! One trial of one benchmark: its folder, its commands and its summary.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage::{self as storage, SharedStorage, Storage};

use super::bookmark::Bookmark;
use super::machine::SystemInfo;
use super::process::{self, Interrupted};
use super::summary::{self, EXP_PER_SECOND, LATENCIES, Metric, PEAK_MEMORY, Summary, TIME_TO_ACCURACY, TOP_1, TOP_5};
use super::tflite::LiteRt;
use super::throughput::Throughput;
use super::{Answer, Bounds, Case, ExecutionMode, Finished, Harness, Verdict};
use crate::config::Lacks;
use crate::run::clock;
use crate::run::names::{self, Evaluation};
use crate::run::run_file::RunFile;
use crate::run::score::Score;

const LOG: &str = "perfzero.log";
const MODEL_DIR: &str = "model";
const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Trial<'a> {
    harness: &'a Harness<'a>,
    output: &'a SharedStorage,
    case: &'a Case,
    summary: Summary,
    gpus: Vec<String>,
}

fn flag(name: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value);
    flag
}

fn fractions([images, top1, top5]: [u64; 3]) -> [f64; 2] {
    [top1, top5].map(|correct| correct as f64 / images as f64)
}

fn judged(summary: &Summary) -> Verdict {
    let misses: Vec<_> = summary.benchmark_result.metrics.iter().filter_map(Metric::miss).collect();
    if misses.is_empty() { Verdict::Passed } else { Verdict::Missed(misses.join("; ")) }
}

/// `None` if it is interrupted. An error is the harness's own: the benchmark's go into its summary.
pub fn run(harness: &Harness, output: &SharedStorage, case: &Case, number: usize) -> Result<Option<Finished>> {
    let (bookmark, began) = (Bookmark::name(case, number), Instant::now());
    let earlier = bookmark.as_ref().map(|name| Bookmark::read(&**output, name)).transpose()?.flatten();
    if let Some(Bookmark { execution_id, is_finished: true }) = &earlier
        && let Some(mut summary) = Summary::read(&**output, &format!("{execution_id}/{}", summary::FILE))?
    {
        log::info!(
            "{}, trial {number}, was finished before the interruption, in {}",
            case.name,
            output.locate(execution_id)
        );
        let verdict = judged(&summary);
        summary
            .benchmark_result
            .extras
            .retain(|extra| extra.name != "baseline" && (extra.name != "missed" || verdict != Verdict::Passed));
        summary.benchmark_result.succeeded = verdict == Verdict::Passed;
        return summary.write(&**output).map(|()| Some(Finished { summary, verdict }));
    }
    let new_id = || chrono::Local::now().format("%Y-%m-%d-%H-%M-%S-%6f").to_string();
    let (is_resumed, execution_id) = (earlier.is_some(), earlier.map_or_else(new_id, |earlier| earlier.execution_id));
    let mark = |is_finished| {
        bookmark
            .iter()
            .try_for_each(|name| Bookmark { execution_id: execution_id.clone(), is_finished }.write(&**output, name))
    };
    mark(false)?;
    let mut trial =
        Trial { harness, output, case, summary: blank(case, execution_id.clone(), number), gpus: Vec::new() };
    log::info!("{}, trial {number} of {}, in {}", case.name, harness.trials, trial.folder().display());
    trial.keep_line(&format!("{}, trial {number}", case.name))?;

    let verdict = match trial.measure(case.seed.wrapping_add(number as u64 - 1)) {
        Err(error) if error.is::<Interrupted>() => return output.flush().map(|()| None),
        Err(error) if error.is::<Lacks>() => Verdict::Skipped(error.to_string()),
        Err(error) if is_resumed => {
            Verdict::Crashed(format!("{error:#}. To start afresh, delete {}", trial.folder().display()))
        }
        Err(error) => Verdict::Crashed(format!("{error:#}")),
        Ok(()) => judged(&trial.summary),
    };
    let finished = trial.conclude(verdict, began.elapsed().as_secs_f64())?;
    match finished.verdict {
        Verdict::Passed | Verdict::Missed(_) => mark(true)?,
        Verdict::Skipped(_) if !is_resumed => bookmark.iter().try_for_each(|name| output.delete(name))?,
        // A full disk or a missing driver can be put right, and days of training are then worth continuing.
        _ => {}
    }
    Ok(Some(finished))
}

fn blank(case: &Case, execution_id: String, number: usize) -> Summary {
    let mut summary = Summary { execution_id, execution_timestamp: clock::now(), ..Summary::default() };
    (summary.benchmark_result.name, summary.benchmark_result.trial_id) = (case.name.clone(), number);
    summary.benchmark_info.harness_name = "dawnwatch".into();
    summary.benchmark_info.flags =
        case.flags.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    summary.ml_framework_info = [("name".into(), "dawnwatch".into()), ("version".into(), VERSION.into())].into();
    let features = [("wgpu", cfg!(feature = "wgpu")), ("cuda", cfg!(feature = "cuda")), ("mpi", cfg!(feature = "mpi"))];
    let features: Vec<_> = features.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect();
    summary.setup_info = [("cargo_features".into(), features.into())].into();
    summary.note("execution_mode", case.mode);
    summary
}

impl Trial<'_> {
    fn folder(&self) -> PathBuf {
        self.harness.output_dir.join(&self.summary.execution_id)
    }

    fn keep_line(&self, line: &str) -> Result<()> {
        self.output.append(&format!("{}/{LOG}", self.summary.execution_id), format!("{line}\n").as_bytes())
    }

    fn record(&mut self, metric: Metric) {
        self.summary.benchmark_result.metrics.push(metric);
    }

    fn command(&mut self, given: &[OsString], own: &[OsString]) -> Result<Answer> {
        // Of a flag given twice, the later holds.
        let arguments = [&[flag("for_benchmark", "usual")], given, own].concat();
        let mut peaks = self.summary.process_info;
        let on_line = |line: &str| {
            (self.harness.relay)(line);
            let _shows_again_with_the_summary = self.keep_line(line);
        };
        let answer = process::run(&arguments, self.harness.stop, &on_line, &mut peaks);
        self.summary.process_info = peaks;
        answer
    }

    fn note_device(&mut self, answer: &Answer) {
        self.summary.benchmark_result.extras.retain(|extra| extra.name != "device");
        answer.device.iter().for_each(|device| self.summary.note("device", device));
        self.gpus.clone_from(&answer.gpus);
    }

    fn measure(&mut self, seed: u64) -> Result<()> {
        let case = self.case;
        if let Some(reason) = &case.lacks {
            bail!(Lacks(reason.clone()));
        }
        let litert = (case.mode == ExecutionMode::TfliteAccuracy).then(|| LiteRt::find(&case.python)).transpose()?;
        let (checkpoint, trained) = match &case.checkpoint {
            Some(checkpoint) => (checkpoint.clone(), None),
            None => self.train(seed)?,
        };
        let counts = match litert {
            Some(litert) => {
                if let Some([top1, _]) = trained.map(fractions) {
                    self.record(Metric::new("accuracy_top_1_before_export", top1));
                }
                self.score_tflite(&litert, &checkpoint)?
            }
            None if case.mode == ExecutionMode::Inference => self.time_inference(&checkpoint)?,
            None => trained,
        };
        ensure!(counts.is_some() || case.mode == ExecutionMode::Performance, "its model got no score");
        if let Some(counts) = counts {
            let (Bounds { min_top_1, max_top_1, min_top_5 }, [top1, top5]) = (case.bounds, fractions(counts));
            self.record(Metric { min_value: min_top_1, max_value: max_top_1, ..Metric::new(TOP_1, top1) });
            self.record(Metric { min_value: min_top_5, ..Metric::new(TOP_5, top5) });
            self.summary.note("validation_images", counts[0]);
        }
        self.record(Metric::new(PEAK_MEMORY, self.summary.process_info.max_rss as f64 / f64::from(1 << 20)));
        Ok(())
    }

    /// Returns the last checkpoint, and its counts if an evaluator ran.
    fn train(&mut self, seed: u64) -> Result<(PathBuf, Option<[u64; 3]>)> {
        let (case, path) = (self.case, self.folder().join(MODEL_DIR));
        let model_dir = storage::open(&path)?;
        let (is_resumed, launched_at) = (RunFile::read(&*model_dir)?.is_some(), clock::now());
        let mode = if case.evaluates { "train_and_eval" } else { "train" };
        let answer = self
            .command(&case.training, &[flag("mode", mode), flag("model_dir", &path), flag("seed", seed.to_string())])?;
        self.note_device(&answer);
        let RunFile { config, started_at, .. } = RunFile::read(&*model_dir)?.context("its trainer left no run")?;
        let throughput = Throughput::read(&*model_dir, config.batch_size)?;
        self.summary.benchmark_result.metrics.extend(throughput.metrics(case.log_steps, config.steps_per_epoch.get()));
        if let Some(seconds) = throughput.first_step_seconds().filter(|_| !is_resumed) {
            self.record(Metric::new("startup_time", started_at + seconds - launched_at));
        }
        self.summary.note("model", &config.model);
        self.summary.note("batch_size", config.batch_size);
        self.summary.note("train_steps", config.total_steps);
        self.summary.note("phases", config.phases.describe(config.total_steps, config.steps_per_epoch.get()));
        self.summary.note("seed", seed);
        self.summary.note("resumed", is_resumed);
        let counts = case.evaluates.then(|| self.read_scores(&*model_dir, config.total_steps)).transpose()?;
        if case.mode == ExecutionMode::Performance {
            remove_weights(&*model_dir)?;
            ensure!(
                self.summary.metric(EXP_PER_SECOND).is_some(),
                "its run is shorter than twice --log_steps; lower that"
            );
        }
        Ok((path.join(names::checkpoint(config.total_steps)), counts))
    }

    /// Records when the lower bounds were first met, and returns the last step's counts.
    fn read_scores(&mut self, model_dir: &dyn Storage, last_step: u64) -> Result<[u64; 3]> {
        let (Bounds { min_top_1, min_top_5, .. }, evaluation) = (self.case.bounds, Evaluation::default());
        let whole = |step| anyhow::Ok(Score::read(model_dir, &evaluation, step)?.filter(Score::is_whole));
        let counts = |Score { tally, .. }: &Score| [tally.images, tally.top1_correct, tally.top5_correct];
        for step in Score::steps(model_dir, &evaluation)?.into_iter().filter(|_| min_top_1.or(min_top_5).is_some()) {
            let Some(score) = whole(step)? else { continue };
            let [top1, top5] = fractions(counts(&score)).map(Some);
            // Not the wall's hours, which would count the time between an interruption and the resume.
            if let Some(hours) = score.train_hours.filter(|_| top1 >= min_top_1 && top5 >= min_top_5) {
                self.record(Metric::new(TIME_TO_ACCURACY, 3600.0 * hours));
                self.record(Metric::new("epochs_to_accuracy", score.epoch));
                break;
            }
        }
        Ok(counts(&whole(last_step)?.context("its last checkpoint got no score")?))
    }

    fn score_tflite(&mut self, litert: &LiteRt, checkpoint: &Path) -> Result<Option<[u64; 3]>> {
        let (case, source, file) = (self.case, flag("checkpoint", checkpoint), self.folder().join("model.tflite"));
        self.command(&case.exporting, &[flag("mode", "export"), source.clone(), flag("output", &file)])?;
        let feeding = [&case.scoring[..], &[flag("mode", "eval"), source, flag("for_benchmark", "inputs")]].concat();
        let scorer = [flag("eval_command", litert.command(feeding)?), flag("eval_command_timeout", "1e9")];
        Ok(self.command(&scorer, &[flag("mode", "eval"), flag("checkpoint", &file)])?.counts)
    }

    fn time_inference(&mut self, checkpoint: &Path) -> Result<Option<[u64; 3]>> {
        // Those of the training are not what this benchmark is about.
        self.summary.benchmark_result.metrics.clear();
        self.summary.process_info = Default::default();
        let own = [flag("mode", "eval"), flag("checkpoint", checkpoint), flag("for_benchmark", "latency")];
        let answer = self.command(&self.case.scoring, &own)?;
        self.note_device(&answer);
        for (name, seconds) in LATENCIES.into_iter().zip(answer.latency.context("no image was timed")?) {
            self.record(Metric::new(name, 1e3 * seconds));
        }
        Ok(answer.counts)
    }

    fn conclude(mut self, verdict: Verdict, seconds: f64) -> Result<Finished> {
        let (word, reason) = verdict.in_words();
        let line =
            format!("{}: {word}{}", self.case.name, reason.map(|reason| format!(": {reason}")).unwrap_or_default());
        log::log!(if verdict == Verdict::Passed { log::Level::Info } else { log::Level::Warn }, "{line}");
        self.keep_line(&line).and_then(|()| self.output.flush())?;
        reason.iter().for_each(|reason| self.summary.note(word, reason));
        let (mut summary, has_crashed) = (self.summary, matches!(verdict, Verdict::Crashed(_)));
        summary.benchmark_result.wall_time = if has_crashed { -1.0 } else { seconds };
        summary.benchmark_result.succeeded = verdict == Verdict::Passed;
        summary.benchmark_info.has_exception = has_crashed;
        summary.system_info = SystemInfo::with(&self.gpus);
        summary.write(&**self.output)?;
        Ok(Finished { summary, verdict })
    }
}

/// Those of a few steps are of no use, and would fill the disk over many runs.
fn remove_weights(model_dir: &dyn Storage) -> Result<()> {
    let checkpoints =
        names::checkpoints_among(model_dir.list("")?.unwrap_or_default()).into_keys().map(names::checkpoint);
    let optimizers = names::optimizer_steps(model_dir)?.into_iter().map(names::optimizer_state);
    checkpoints.chain(optimizers).try_for_each(|name| model_dir.delete(&name))
}

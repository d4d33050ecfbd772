//! `dawnwatch report`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_metrics::Metric;
use dawnwatch_report::dawnbench::{self, Entry, Task};
use dawnwatch_report::{Criteria, ReadOptions, Run, json, page, text, workbook};
use dawnwatch_storage as storage;

use super::flags::{Format, SubmissionFlags};
use super::modes::ReportArgs;
use super::output_file::write_file;
use super::status::{FAILURE, MISSED, SUCCESS, Usage};
use super::terminal;

pub fn run(args: &ReportArgs) -> Result<u8> {
    let format = args.output.format().unwrap_or(Format::Text);
    let paths: Vec<&PathBuf> = args.model_dir.iter().chain(&args.paths).collect();
    check(args, format, &paths)?;

    let criteria = &args.goal.criteria();
    let runs = read_runs(args, &paths, criteria);
    if runs.is_empty() {
        return Ok(FAILURE);
    }
    warn_if_data_differs(&runs);
    let bytes = match format {
        Format::Dawnbench => return submit(&runs[0], args, criteria),
        Format::Json => json::render(&runs, criteria).into_bytes(),
        Format::Html => page::render(&runs, criteria, None),
        Format::Xlsx => workbook::render(&runs, criteria)?,
        _ => text::render(&runs, criteria).into_bytes(),
    };
    match &args.output.path {
        Some(path) => write_file(path, &bytes)?,
        None => terminal::print(&String::from_utf8_lossy(&bytes)),
    }

    if runs.len() < paths.len() {
        return Ok(FAILURE);
    }
    let is_missed = criteria.target.is_some() && runs.iter().any(|run| run.first_at_target(criteria).is_none());
    Ok(if is_missed { MISSED } else { SUCCESS })
}

fn check(args: &ReportArgs, format: Format, paths: &[&PathBuf]) -> Result<()> {
    let output = args.output.path.as_deref();
    let evaluation = args.eval_name.evaluation();
    let refusal = if paths.is_empty() {
        "there is nothing to report on; name model directories or results files"
    } else if matches!(format, Format::Safetensors | Format::Onnx | Format::Tflite) {
        "that --format is for `dawnwatch export`; a report is text, json, html, xlsx or dawnbench"
    } else if format == Format::Xlsx && output.is_none() {
        "--format xlsx needs --output FILE"
    } else if format == Format::Dawnbench && paths.len() > 1 {
        "--format dawnbench takes one run"
    } else if output.is_some_and(|output| paths.iter().any(|path| is_input(output, path, &evaluation))) {
        "--output is one of the files to be read; choose another"
    } else {
        return Ok(());
    };
    bail!(Usage(refusal.into()))
}

/// Whether `file` is what a report on `run` reads: that path itself, or the table in it.
fn is_input(file: &Path, run: &Path, evaluation: &EvalNames) -> bool {
    !file.is_dir() && (storage::is_same_file(file, run) || storage::is_same_file(file, &run.join(evaluation.results())))
}

/// One bad path does not cost the others their report.
fn read_runs(args: &ReportArgs, paths: &[&PathBuf], criteria: &Criteria) -> Vec<Run> {
    let options = ReadOptions {
        evaluation: args.eval_name.evaluation(),
        clock: args.clock.kind,
        images: args.num_eval_images.map(|images| images as u64),
    };
    let mut runs = Vec::new();
    for path in paths {
        match Run::read(path, &options, criteria) {
            Ok(run) => runs.push(run),
            Err(error) => log::error!("{error:#}"),
        }
    }
    runs
}

fn warn_if_data_differs(runs: &[Run]) {
    let details = runs.iter().filter_map(|run| run.details.as_ref());
    let data: Vec<_> = details.map(|details| &details.score.conditions.data).collect();
    if data.windows(2).any(|pair| pair[0] != pair[1]) {
        log::warn!("these runs were scored on different validation images, so their accuracies may not be comparable");
    }
}

/// Writes the files of a DAWNBench submission.
fn submit(run: &Run, args: &ReportArgs, criteria: &Criteria) -> Result<u8> {
    let entry = submission_entry(run, &args.submission, criteria)?;
    let folder = storage::open(args.output.path.as_deref().unwrap_or(Path::new(".")))?;
    for (name, content) in dawnbench::render(run, &entry)? {
        let file = folder.locate(&name);
        ensure!(
            !is_input(Path::new(&file), Path::new(&run.path), &EvalNames::default()),
            Usage(format!("the submission would replace {}; choose another --output", run.path))
        );
        folder.publish(&name, content.as_bytes())?;
        terminal::print(&format!("{file}\n"));
    }
    let of_dawnbench = Criteria { target: Some(entry.task.target()), ..criteria.clone() };
    log::info!("DAWNBench's target: {}", text::verdict(run, &of_dawnbench).unwrap_or_default());
    let deciding = if criteria.target.is_some() { criteria } else { &of_dawnbench };
    Ok(if run.first_at_target(deciding).is_some() { SUCCESS } else { MISSED })
}

fn submission_entry(run: &Run, flags: &SubmissionFlags, criteria: &Criteria) -> Result<Entry> {
    let task_of_target = criteria.target.and_then(|target| match target.metric {
        Metric::TOP1 => Some(Task::Cifar10),
        Metric::TOP5 => Some(Task::Imagenet),
        _ => None,
    });
    let task = flags.task.or(Task::of(run)).or(task_of_target);
    let task =
        task.with_context(|| Usage(format!("{} does not show its task; give --task cifar10 or imagenet", run.path)))?;
    let our_model = run.config.as_ref().map(|config| config.model.to_string());
    let our_framework = our_model.is_some().then_some(concat!("dawnwatch ", env!("CARGO_PKG_VERSION")));

    let mut missing = Vec::new();
    let mut require = |flag: &'static str, value: Option<&str>| {
        let value = value.unwrap_or_default();
        if value.trim().is_empty() {
            missing.push(flag);
        }
        value.to_owned()
    };
    let entry = Entry {
        task,
        author: require("--author", flags.author.as_deref()),
        author_email: require("--author_email", flags.author_email.as_deref()),
        hardware: require("--hardware", flags.hardware.as_deref()),
        model: require("--model_name", flags.model_name.as_deref().or(our_model.as_deref())),
        framework: require("--framework", flags.framework.as_deref().or(our_framework)),
        code_url: flags.code_url.clone(),
        cost_per_hour: criteria.cost_per_hour,
    };
    ensure!(missing.is_empty(), Usage(format!("a DAWNBench submission also needs {}", missing.join(", "))));
    Ok(entry)
}

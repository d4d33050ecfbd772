//! `dawnwatch report`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::run::names::{EvalNames, is_of_sweep};
use dawnwatch_metrics::Metric;
use dawnwatch_report::dawnbench::{self, Entry, Task};
use dawnwatch_report::{Criteria, ReadOptions, Readings, Report, Run, flips_page, json, page, text, workbook};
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
    let (runs, is_all_read) = read_runs(args, &paths, criteria);
    if runs.is_empty() {
        return Ok(FAILURE);
    }
    warn_if_data_differs(&runs);
    if format == Format::Dawnbench {
        return submit(&runs[0], args, criteria);
    }
    let mut report = Report::new(runs, criteria);
    report.judge(&mut Readings::default());
    let names = args.eval_name.evaluation();
    let bytes = match format {
        Format::Json => json::render(&report).into_bytes(),
        Format::Html => {
            let private_page = args.output.path.as_deref().and_then(|page| write_flips(&report, page));
            page::render(&report, page::Options { private_page, is_live: false, eval_name: names.name() })
        }
        Format::Xlsx => workbook::render(&report)?,
        _ => text::render(&report, names.name()).into_bytes(),
    };
    match &args.output.path {
        Some(path) => write_file(path, &bytes)?,
        None => terminal::print(&String::from_utf8_lossy(&bytes)),
    }

    let counted = || report.runs.iter().filter(|run| !(run.is_found && run.has_no_scores()));
    if !is_all_read || counted().next().is_none() {
        return Ok(FAILURE);
    }
    let is_missed = criteria.target.is_some() && counted().any(|run| run.first_at_target(criteria).is_none());
    Ok(if is_missed { MISSED } else { SUCCESS })
}

/// Returns the link to it. A device such as `/dev/stdout` has no folder to put it in.
fn write_flips(report: &Report, page: &Path) -> Option<String> {
    flips_page::subject(report).filter(|_| page.symlink_metadata().map_or(true, |found| found.is_file()))?;
    let write = || {
        let (folder, name) = storage::open_parent(page)?;
        flips_page::write(report, &*folder, &name).map(|()| flips_page::link(&name))
    };
    write().inspect_err(|error| log::warn!("the images that flipped are not shown: {error:#}")).ok()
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

/// One bad path does not cost the others their report. Also returns whether there was none.
fn read_runs(args: &ReportArgs, paths: &[&PathBuf], criteria: &Criteria) -> (Vec<Run>, bool) {
    let options = ReadOptions {
        evaluation: args.eval_name.evaluation(),
        clock: args.clock.kind,
        images: args.num_eval_images.map(|images| images as u64),
    };
    // A shell's `sweep/*` also gives the sweep's own page.
    let is_ours =
        |path: &Path| paths.len() > 1 && path.file_name().is_some_and(|it| is_of_sweep(&it.to_string_lossy()));
    let each = paths.iter().filter(|path| !is_ours(path)).map(|path| Run::read_all(path, &options, criteria));
    let (mut runs, mut is_all_read) = (Vec::new(), true);
    for run in each.flat_map(|runs| runs.unwrap_or_else(|error| vec![Err(error)])) {
        match run {
            Ok(run) if run.is_unscored() && !run.is_found && run.config.is_none() => {
                let command = text::command_for([&*run.path], options.evaluation.name());
                log::error!("{} is unscored. To score it: {command}", run.path);
                is_all_read = false;
            }
            Ok(run) if run.has_no_scores() && !run.is_found && run.config.is_none() => {
                log::error!("{} has no checkpoint yet, and so no row", run.path);
                is_all_read = false;
            }
            Ok(run) => runs.push(run),
            Err(error) => {
                log::error!("{error:#}");
                is_all_read = false;
            }
        }
    }
    // A run that is named, and also found below a folder that is, would be its own rival.
    let identity = |run: &Run| Path::new(&run.path).canonicalize().unwrap_or_else(|_| run.path.clone().into());
    let mut known = HashSet::<PathBuf>::from_iter(runs.iter().filter(|run| !run.is_found).map(identity));
    runs.retain(|run| !run.is_found || known.insert(identity(run)));
    (runs, is_all_read)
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

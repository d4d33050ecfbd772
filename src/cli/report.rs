//! `--mode report`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage as storage;

use super::flags::Flags;
use super::output_flags::Format;
use super::{FAILURE, MISSED, SUCCESS, Usage, is_same_file, terminal, write_file};
use crate::config::Metric;
use crate::report::dawnbench::{self, Entry, Task};
use crate::report::{Question, Reading, Run, json, page, text, workbook};
use crate::run::names::Evaluation;

/// Whether `file` is `path`, or its table.
fn is_read(file: &Path, path: &Path, evaluation: &Evaluation) -> bool {
    !file.is_dir() && [path, &path.join(evaluation.results())].iter().any(|read| is_same_file(file, read))
}

pub fn run(flags: &Flags) -> Result<u8> {
    let (output, format) = (flags.output.output.as_deref(), flags.output.format().unwrap_or(Format::Text));
    let paths: Vec<_> = flags.run.model_dir.iter().chain(&flags.output.paths).collect();
    ensure!(!paths.is_empty(), Usage("there is nothing to report on; name model directories or results files".into()));
    let evaluation = flags.evaluation.eval_name.clone().unwrap_or_default();
    let refusal = match format {
        Format::Safetensors | Format::Onnx | Format::Tflite => {
            "that --format is for --mode export; a report is text, json, html, xlsx or dawnbench"
        }
        Format::Xlsx if output.is_none() => "--format xlsx needs --output FILE",
        Format::Dawnbench if paths.len() > 1 => "--format dawnbench takes one run",
        _ if output.is_some_and(|output| paths.iter().any(|path| is_read(output, path, &evaluation))) => {
            "--output is one of the files to be read; choose another"
        }
        _ => "",
    };
    ensure!(refusal.is_empty(), Usage(refusal.into()));

    let question = &flags.question();
    let reading = Reading {
        evaluation,
        clock: flags.evaluation.clock,
        images: flags.output.num_eval_images.map(|images| images as u64),
    };
    // One bad path does not cost the others their report.
    let read = |path: &&std::path::PathBuf| {
        Run::read(path, &reading, question).inspect_err(|error| log::error!("{error:#}")).ok()
    };
    let runs: Vec<_> = paths.iter().filter_map(read).collect();
    if runs.is_empty() {
        return Ok(FAILURE);
    }
    let data: Vec<_> = runs.iter().filter_map(|run| Some(&run.details.as_ref()?.score.conditions.data)).collect();
    if data.windows(2).any(|pair| pair[0] != pair[1]) {
        log::warn!("these runs were scored on different validation images, so their accuracies may not be comparable");
    }
    let bytes = match format {
        Format::Dawnbench => return submit(&runs[0], flags, question),
        Format::Json => json::render(&runs, question).into_bytes(),
        Format::Html => page::render(&runs, question),
        Format::Xlsx => workbook::render(&runs, question)?,
        _ => text::render(&runs, question).into_bytes(),
    };
    match output {
        Some(path) => write_file(path, &bytes)?,
        None => terminal::print(&String::from_utf8_lossy(&bytes)),
    }
    let is_missed = question.target.is_some() && runs.iter().any(|run| run.crossing(question).is_none());
    Ok(if runs.len() < paths.len() {
        FAILURE
    } else if is_missed {
        MISSED
    } else {
        SUCCESS
    })
}

fn submit(run: &Run, flags: &Flags, question: &Question) -> Result<u8> {
    let given = &flags.submission;
    let by_target =
        question.target.map(|target| if target.metric == Metric::Top1 { Task::Cifar10 } else { Task::Imagenet });
    let task = given.task.or(Task::of(run)).or(by_target);
    let task =
        task.with_context(|| Usage(format!("{} does not show its task; give --task cifar10 or imagenet", run.path)))?;
    let ours = run.model.as_ref().map(|_| concat!("dawnwatch ", env!("CARGO_PKG_VERSION")));
    let fields = [
        ("--author", given.author.as_deref()),
        ("--author_email", given.author_email.as_deref()),
        ("--hardware", given.hardware.as_deref()),
        ("--model_name", given.model_name.as_deref().or(run.model.as_deref())),
        ("--framework", given.framework.as_deref().or(ours)),
    ]
    .map(|(flag, value)| (flag, value.filter(|value| !value.trim().is_empty())));
    let [Some(author), Some(author_email), Some(hardware), Some(model), Some(framework)] =
        fields.map(|(_, value)| value)
    else {
        let missing: Vec<_> = fields.iter().filter(|(_, value)| value.is_none()).map(|(flag, _)| *flag).collect();
        bail!(Usage(format!("a DAWNBench submission also needs {}", missing.join(", "))));
    };
    let (code_url, cost_per_hour) = (given.code_url.as_deref(), question.cost_per_hour);
    let entry = Entry { task, author, author_email, model, hardware, framework, code_url, cost_per_hour };
    let folder = storage::open(flags.output.output.as_deref().unwrap_or(Path::new(".")))?;
    for (name, content) in dawnbench::render(run, &entry)? {
        let is_the_source = is_read(Path::new(&folder.locate(&name)), Path::new(&run.path), &Evaluation::default());
        ensure!(!is_the_source, Usage(format!("the submission would replace {}; choose another --output", run.path)));
        folder.publish(&name, content.as_bytes())?;
        terminal::print(&format!("{}\n", folder.locate(&name)));
    }
    let asked = Question { target: Some(task.target()), ..question.clone() };
    log::info!("DAWNBench's target: {}", text::verdict(run, &asked).unwrap_or_default());
    let judged = if question.target.is_some() { question } else { &asked };
    Ok(if run.crossing(judged).is_some() { SUCCESS } else { MISSED })
}

//! `--eval_command`: handing a checkpoint to the user's own program.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use dawnwatch_core::config::DataSource;
use dawnwatch_core::config::json::Document;
use dawnwatch_core::run::conditions::{DataId, ScoredBy};
use dawnwatch_core::run::tally::{PerClass, Tally};
use dawnwatch_data::remote;
use dawnwatch_models::checkpoint::parts;
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_storage::{LocalCopy, is_url};
use serde::Deserialize;

use super::process::Process;
use super::request::ScoreRequest;
use crate::eval_command::EvalCommand;

/// Only this much of the end of the program's output is read.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// Only this many of its last JSON objects are tried.
const MAX_OBJECTS: usize = 100;

pub struct CommandScorer {
    eval_command: EvalCommand,
    timeout: Duration,
    /// Empty if none is known.
    data_dir: String,
}

impl CommandScorer {
    pub fn new(eval_command: EvalCommand, timeout: Duration, data: Option<&DataSource>) -> Result<Self> {
        let data_dir = match data {
            Some(DataSource::Path(path)) if is_url(path) => path.display().to_string(),
            Some(DataSource::Path(path)) => std::path::absolute(path)?.components().as_path().display().to_string(),
            _ => String::new(),
        };
        Ok(Self { eval_command, timeout, data_dir })
    }

    pub fn data_id(&self) -> DataId {
        DataId::Command { data_dir: self.data_dir.clone() }
    }

    pub fn scored_by(&self) -> ScoredBy {
        ScoredBy::Command { command: self.eval_command.to_string() }
    }

    pub fn score(&self, request: &ScoreRequest) -> Result<Tally, CheckpointError> {
        let fatal = CheckpointError::Fatal;
        let failed = |cause: String| CheckpointError::CommandFailed(format!("--eval_command {cause}"));
        // The program need know nothing of buckets.
        let checkpoint =
            LocalCopy::of(Path::new(request.path), belongs_with).map_err(CheckpointError::StorageFailed)?;
        let command = self.command(checkpoint.path(), request).map_err(fatal)?;
        let (process, output) = self.start(command).map_err(fatal)?;
        match process.wait_then_kill(self.timeout).map_err(fatal)? {
            None => Err(failed(format!("was stopped after {} s (--eval_command_timeout)", self.timeout.as_secs_f64()))),
            Some(status) if !status.success() => Err(failed(format!("failed ({status})"))),
            Some(_) => parse(&read_tail(output).map_err(fatal)?).map_err(failed),
        }
    }

    fn command(&self, checkpoint: &Path, request: &ScoreRequest) -> Result<Command> {
        // An absolute path cannot be taken for a flag. TensorFlow wants the name without `.index`.
        let checkpoint = std::path::absolute(checkpoint)?.display().to_string();
        let checkpoint = checkpoint.strip_suffix(".index").unwrap_or(&checkpoint);
        let mut data_dir = self.data_dir.clone();
        if self.eval_command.has_placeholder("data_dir") {
            let with_training = true;
            data_dir = remote::local(Path::new(&data_dir), with_training, request.on_progress)?.display().to_string();
        }
        let image_size = request.image_size.to_string();
        let values = [
            ("checkpoint", checkpoint.to_owned()),
            ("image_size", image_size.clone()),
            ("step", request.step.map(|step| step.to_string()).unwrap_or_default()),
            ("data_dir", data_dir),
        ];
        let mut command = Command::new(self.eval_command.program());
        command.args(self.eval_command.arguments(&values));
        if !self.eval_command.has_placeholder("checkpoint") {
            command.args([checkpoint, &image_size]);
        }
        for (name, value) in values {
            command.env(format!("DAWNWATCH_{}", name.to_uppercase()), value);
        }
        Ok(command)
    }

    /// The output goes to a file, because a pipe stays open for as long as any stray descendant lives.
    fn start(&self, mut command: Command) -> Result<(Process, File)> {
        let output = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?);
        let process = Process::start(&mut command)
            .with_context(|| format!("cannot start `{}`; check --eval_command", self.eval_command.program()))?;
        Ok((process, output))
    }
}

/// Whether a file beside a checkpoint is its configuration, or a part of it.
fn belongs_with(checkpoint: &str, other: &str) -> bool {
    let stem = checkpoint.strip_suffix("index").unwrap_or(checkpoint);
    let is_part = |rest: &str| rest.trim_start_matches(['.', '_']).starts_with("data") || rest == "meta";
    other.ends_with("config.json")
        || other.strip_prefix(stem).is_some_and(is_part)
        || parts::owner(other).is_some_and(|owner| owner == checkpoint)
}

fn read_tail(mut file: File) -> Result<String> {
    let len = file.metadata()?.len();
    file.seek(SeekFrom::Start(len.saturating_sub(MAX_OUTPUT_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// What the program prints.
#[derive(Deserialize)]
struct Counts {
    images: u64,
    top1_correct: u64,
    top5_correct: u64,
    loss: Option<f64>,
    #[serde(default)]
    per_class: PerClass,
}

/// Takes the last object with counts that begins a line, so that the program may log around it.
fn find_counts(output: &str) -> Result<Counts> {
    let counts_at = |start: usize| Ok(Counts::deserialize(Document::parse_beginning(&output[start..])?.value)?);
    let starts: Vec<usize> =
        output.rmatch_indices("\n{").map(|(newline, _)| newline).chain([0]).take(MAX_OBJECTS).collect();
    match starts.iter().find_map(|&start| counts_at(start).ok()) {
        Some(counts) => Ok(counts),
        // The last object is the likeliest to be the one that was meant, so its error is shown.
        None => counts_at(starts[0]),
    }
}

fn parse(output: &str) -> Result<Tally, String> {
    let counts = find_counts(output.trim_start_matches('\u{feff}')).map_err(|error| {
        format!("printed no JSON object with the counts images, top1_correct and top5_correct ({error})")
    })?;
    let Counts { images, top1_correct, top5_correct, loss, per_class } = counts;
    if images == 0 || top1_correct > top5_correct || top5_correct > images {
        return Err(format!("gave impossible counts: {top1_correct} and {top5_correct} correct of {images} images"));
    }
    Ok(Tally { per_class, ..Tally::of_counts(images, [top1_correct, top5_correct], loss) })
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const OUTPUT: &str =
        "{loading}\n{\n  \"images\": 8, \"top1_correct\": 1,\n  \"top5_correct\": 4, \"loss\": NaN\n}\n{'done': 1}\n";

    #[test]
    fn the_answer_is_found_among_logs() {
        assert_eq!(parse(OUTPUT).map(|tally| (tally.accuracies(), tally.loss)), Ok(([12.5, 50.0], None)));
        assert!(parse(r#"{"top1": 0.5}"#).unwrap_err().contains("top1_correct"));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_answer_is_refused_or_possible(bytes in damaged(OUTPUT.into())) {
            let tally = parse(&String::from_utf8_lossy(&bytes)).unwrap_or_default();
            prop_assert!(tally.accuracies().iter().all(|accuracy| (0.0..=100.0).contains(accuracy)));
        }
    }
}

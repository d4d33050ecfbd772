//! `--eval_command`: handing a checkpoint to the user's own program.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dawnwatch_storage as storage;
use serde::Deserialize;
use tempfile::TempDir;

use super::examiner::Turn;
use super::source::LoadError;
use crate::config::DataSource;
use crate::data::remote;
use crate::run::score::{PerClass, Tally};

/// Only the end of the program's output is read.
const MAX_OUTPUT: u64 = 4 << 20;
const MAX_OBJECTS: usize = 100;

/// A program and its arguments. No shell ever sees them.
#[derive(Clone, Debug)]
pub struct ScorerCommand {
    words: Vec<String>,
    /// Empty if none is known.
    pub data_dir: String,
}

impl FromStr for ScorerCommand {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        shlex::split(text)
            .filter(|words| !words.is_empty())
            .map(|words| Self { words, data_dir: String::new() })
            .ok_or("give a program and its arguments, with all quotes closed")
    }
}

impl std::fmt::Display for ScorerCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.words.join(" "))
    }
}

#[derive(Deserialize)]
struct Answer {
    images: u64,
    top1_correct: u64,
    top5_correct: u64,
    loss: Option<f64>,
    #[serde(default)]
    per_class: PerClass,
}

/// The last answer that begins a line, so that the program may log around it.
fn parse(output: &str) -> Result<Tally, String> {
    // Python writes these for a loss that is not finite, though JSON has no such numbers.
    let output = output.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
    let output = output.trim_start_matches('\u{feff}');
    let answer_at = |start: usize| Answer::deserialize(&mut serde_json::Deserializer::from_str(&output[start..]));
    let starts = || output.rmatch_indices("\n{").map(|(newline, _)| newline).chain([0]).take(MAX_OBJECTS);
    let answer =
        starts().find_map(|start| answer_at(start).ok()).map_or_else(|| answer_at(starts().next().unwrap_or(0)), Ok);
    let Answer { images, top1_correct, top5_correct, loss, per_class } = answer.map_err(|error| {
        format!("printed no JSON object with the counts images, top1_correct and top5_correct ({error})")
    })?;
    if images == 0 || top1_correct > top5_correct || top5_correct > images {
        return Err(format!("gave impossible counts: {top1_correct} and {top5_correct} correct of {images} images"));
    }
    Ok(Tally { images, top1_correct, top5_correct, loss, per_class, ..Tally::default() })
}

/// In one pass, so that a path that looks like a placeholder stays as it is.
fn fill(word: &str, values: &[(&str, String)]) -> String {
    let mut pieces = word.split('{');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |filled, piece| {
        let known = values.iter().find_map(|(name, value)| Some((value, piece.strip_prefix(name)?.strip_prefix('}')?)));
        known.map_or_else(|| format!("{filled}{{{piece}"), |(value, rest)| format!("{filled}{value}{rest}"))
    })
}

impl ScorerCommand {
    pub fn on(&self, data: Option<&DataSource>) -> Result<Self> {
        let data_dir = match data {
            Some(DataSource::Path(path)) if storage::is_url(path) => path.display().to_string(),
            Some(DataSource::Path(path)) => std::path::absolute(path)?.components().as_path().display().to_string(),
            _ => String::new(),
        };
        Ok(Self { data_dir, ..self.clone() })
    }

    pub fn score(&self, turn: &Turn) -> Result<Tally, LoadError> {
        let copy = local_copy(turn.place).map_err(LoadError::Unreadable)?;
        let place = copy.as_ref().map_or(turn.place, |(_, path)| path);
        let (status, output) = self.run(&Turn { place, ..*turn }).map_err(LoadError::Fatal)?;
        let tally = match status {
            None => Err(format!("was stopped after {} s (--eval_command_timeout)", turn.settings.command_timeout_secs)),
            Some(status) if !status.success() => Err(format!("failed ({status})")),
            Some(_) => parse(&output),
        };
        tally.map_err(|cause| LoadError::Failed(format!("--eval_command {cause}")))
    }

    /// Without a status if it had to be stopped.
    fn run(&self, turn: &Turn) -> Result<(Option<ExitStatus>, String)> {
        // TensorFlow wants the name without `.index`. An absolute path cannot be taken for a flag.
        let checkpoint = std::path::absolute(turn.place.strip_suffix(".index").unwrap_or(turn.place))?;
        let data_dir = match self.words.iter().any(|word| word.contains("{data_dir}")) {
            true => remote::local(Path::new(&self.data_dir), true, turn.report)?.display().to_string(),
            false => self.data_dir.clone(),
        };
        let values = [
            ("checkpoint", checkpoint.display().to_string()),
            ("image_size", turn.image_size.to_string()),
            ("step", turn.step.map(|step| step.to_string()).unwrap_or_default()),
            ("data_dir", data_dir),
        ];
        let mut command = Command::new(&self.words[0]);
        command.args(self.words[1..].iter().map(|word| fill(word, &values)));
        if !self.words.iter().any(|word| word.contains("{checkpoint}")) {
            command.args([&values[0].1, &values[1].1]);
        }
        command.envs(values.iter().map(|(name, value)| (format!("DAWNWATCH_{}", name.to_uppercase()), value)));
        // A file, because a pipe stays open for as long as any stray descendant lives.
        let mut output = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
        let running = Running::start(command.stdin(Stdio::null()).stdout(output.try_clone()?));
        let mut running = running.with_context(|| format!("cannot start `{}`; check --eval_command", self.words[0]))?;
        let status = running.wait(Duration::from_secs_f64(turn.settings.command_timeout_secs))?;
        drop(running);
        Ok((status, tail(&mut output)?))
    }
}

/// Of a checkpoint in a bucket, with the files that belong with it. The program need know nothing of buckets.
fn local_copy(place: &str) -> Result<Option<(TempDir, String)>> {
    if !storage::is_url(Path::new(place)) {
        return Ok(None);
    }
    let (home, name) = storage::open_parent(Path::new(place))?;
    let folder = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
    let stem = name.strip_suffix("index").unwrap_or(&name);
    let is_part = |other: &str| {
        other
            .strip_prefix(stem)
            .is_some_and(|rest| rest.trim_start_matches(['.', '_']).starts_with("data") || rest == "meta")
    };
    let belongs = |other: &str| other == name || other.ends_with("config.json") || is_part(other);
    for entry in home.list("")?.unwrap_or_default().iter().filter(|entry| belongs(&entry.name)) {
        storage::bucket::mirror::download_all(&*home, entry, folder.path())?;
    }
    let path = folder.path().join(&name).display().to_string();
    Ok(Some((folder, path)))
}

fn tail(file: &mut File) -> Result<String> {
    let (len, mut bytes) = (file.metadata()?.len(), Vec::new());
    file.seek(SeekFrom::Start(len.saturating_sub(MAX_OUTPUT)))?;
    file.take(MAX_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Ends with all its descendants when dropped.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        #[cfg(unix)]
        return group::start(command).map(Self);
        #[cfg(not(unix))]
        Ok(Self(command.spawn()?))
    }

    fn wait(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let began = Instant::now();
        while began.elapsed() < limit && self.0.try_wait()?.is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(self.0.try_wait()?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        #[cfg(unix)]
        group::kill();
        let _ended_already = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The program gets a process group of its own, which the terminal's signals then no longer reach.
#[cfg(unix)]
mod group {
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command};
    use std::sync::{Mutex, Once, PoisonError};

    use rustix::process::{Pid, Signal, kill_process_group};
    use signal_hook::consts::{SIGINT, SIGTERM};

    static CURRENT: Mutex<Option<Pid>> = Mutex::new(None);

    pub fn start(command: &mut Command) -> anyhow::Result<Child> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            let Ok(mut signals) = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]) else { return };
            std::thread::spawn(move || {
                for signal in signals.forever() {
                    // Held to the end, so that the killed program is not recorded as having failed.
                    let current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
                    current.inspect(|&group| _ = kill_process_group(group, Signal::KILL));
                    let _never_returns = signal_hook::low_level::emulate_default_handler(signal);
                }
            });
        });
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(command.process_group(0).spawn().inspect(|child| *current = Some(Pid::from_child(child)))?)
    }

    pub fn kill() {
        if let Some(group) = CURRENT.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _empty_already = kill_process_group(group, Signal::KILL);
        }
    }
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

    #[test]
    fn a_filled_in_path_is_not_filled_in_again() {
        let values = [("checkpoint", "/{step}".to_owned()), ("step", "7".to_owned())];
        assert_eq!(fill("--in={checkpoint},{step},{other}", &values), "--in=/{step},7,{other}");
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

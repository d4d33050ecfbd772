//! Running one of our own commands, with its log kept and its use of the machine sampled.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use dawnwatch_core::config::Unsupported;

use super::child_report::{ChildReport, EXIT_UNSUPPORTED};
use super::sampler::Sampler;
use super::summary::ProcessInfo;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

#[derive(Clone, Copy)]
pub struct Supervision<'a> {
    /// Once this is set, the command is asked to end.
    pub stop: &'a AtomicBool,
    /// Receives each line that the command logs.
    pub on_line: &'a (dyn Fn(&str) + Sync),
}

/// An error is [`Unsupported`] if the machine cannot run it, and [`Interrupted`] once `stop` is set.
pub fn run(arguments: &[OsString], supervision: Supervision, peaks: &mut ProcessInfo) -> Result<ChildReport> {
    let output = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
    let mut child = spawn(arguments, &output)?;
    let log = child.stderr.take().context("the benchmark's process has no log")?;
    let (status, cause) = std::thread::scope(|scope| {
        let log_reader = scope.spawn(|| relay_log(log, supervision.on_line));
        let status = wait(&mut child, supervision.stop, peaks);
        drop(child.stdin.take());
        (status, log_reader.join().unwrap_or_default())
    });
    let status = status?;
    if !status.success() {
        if supervision.stop.load(Ordering::SeqCst) {
            bail!(Interrupted);
        }
        return Err(failure(status, cause));
    }
    let child_report = read_child_report(output)?;
    peaks.add_sample(child_report.peak_memory);
    Ok(child_report)
}

fn spawn(arguments: &[OsString], output: &File) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe().context("cannot find this program to start it again")?);
    // It ends when the pipe to its input closes, however this process ends.
    command.args(arguments).stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(Stdio::piped());
    // In a group of its own, so that Ctrl-C reaches only the harness.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command.spawn().context("cannot start the benchmark's process")
}

fn wait(child: &mut Child, stop: &AtomicBool, peaks: &mut ProcessInfo) -> Result<ExitStatus> {
    let mut sampler = Sampler::new(child.id())?;
    let mut next_sample = Instant::now();
    let mut has_interrupted = false;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if stop.load(Ordering::SeqCst) && !has_interrupted {
            interrupt(child);
            has_interrupted = true;
        }
        if Instant::now() >= next_sample {
            sampler.sample(peaks);
            next_sample = Instant::now() + SAMPLE_INTERVAL;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// A trainer saves and ends; another command just ends. This fails only if it has ended already.
fn interrupt(child: &mut Child) {
    #[cfg(unix)]
    let _ = rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::USR1);
    #[cfg(not(unix))]
    let _ = child.kill();
}

/// Passes on each line, and returns the one that best explains a failure: the first error, or else the last line.
fn relay_log(log: impl Read, on_line: &(dyn Fn(&str) + Sync)) -> String {
    let mut first_error = None;
    let mut last_line = String::new();
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        last_line = String::from_utf8_lossy(&line).into_owned();
        on_line(&last_line);
        if first_error.is_none()
            && let Some((_, message)) = last_line.split_once(": error: ")
        {
            first_error = Some(message.to_owned());
        }
    }
    first_error.unwrap_or(last_line)
}

fn failure(status: ExitStatus, cause: String) -> anyhow::Error {
    match status.code() {
        Some(code) if code == i32::from(EXIT_UNSUPPORTED) => anyhow!(Unsupported(cause)),
        // A failure or a usage error, which the command has explained itself.
        Some(1 | 2) => anyhow!("{cause}"),
        _ => anyhow!("its process ended with {status}, after: {cause}"),
    }
}

fn read_child_report(mut output: File) -> Result<ChildReport> {
    output.rewind()?;
    let text = std::io::read_to_string(output)?;
    serde_json::from_str(text.lines().last().unwrap_or_default()).context("its process gave no answer")
}

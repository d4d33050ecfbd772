//! Running one of our own commands, with its log kept and its use of the machine sampled.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::summary::ProcessInfo;
use super::{Answer, LACKING};
use crate::config::Lacks;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// Finding descendants reads every process of the machine, which is too costly to do at each sample.
const SAMPLES_PER_SEARCH: u32 = 8;

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

struct Sampler {
    system: System,
    family: BTreeSet<Pid>,
    samples: u32,
}

impl Sampler {
    fn sample(&mut self, peaks: &mut ProcessInfo) {
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        if self.samples % SAMPLES_PER_SEARCH == 1
            && let Ok(mut everyone) = System::new()
        {
            everyone.refresh_processes_specifics(ProcessesToUpdate::All, true, nothing);
            let descends = |&pid: &Pid| {
                std::iter::successors(Some(pid), |&pid| everyone.process(pid)?.parent())
                    .take(8)
                    .any(|pid| self.family.contains(&pid))
            };
            self.family = everyone.processes().keys().copied().filter(descends).collect();
        }
        self.samples += 1;
        let family = Vec::from_iter(self.family.iter().copied());
        self.system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&family),
            true,
            nothing.with_memory().with_cpu(),
        );
        let members = || family.iter().filter_map(|&pid| self.system.process(pid));
        let memory = [members().map(|one| one.memory()).sum(), members().map(|one| one.virtual_memory()).sum()];
        peaks.include(memory, members().map(|one| one.cpu_usage()).sum());
    }
}

/// A trainer saves and ends; another command just ends.
fn interrupt(child: &mut Child) {
    #[cfg(unix)]
    let _ended_already =
        rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::USR1);
    #[cfg(not(unix))]
    let _ended_already = child.kill();
}

fn wait(child: &mut Child, stop: &AtomicBool, peaks: &mut ProcessInfo) -> Result<ExitStatus> {
    let mut sampler = Sampler { system: System::new()?, family: [Pid::from_u32(child.id())].into(), samples: 0 };
    let (mut next_sample, mut is_told) = (Instant::now(), false);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if stop.load(Ordering::SeqCst) && !std::mem::replace(&mut is_told, true) {
            interrupt(child);
        }
        if Instant::now() >= next_sample {
            sampler.sample(peaks);
            next_sample = Instant::now() + SAMPLE_INTERVAL;
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// Passes on each line, and returns the one that best explains a failure.
fn follow_log(log: impl Read, on_line: &(dyn Fn(&str) + Sync)) -> String {
    let (mut first_error, mut last) = (None, String::new());
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        last = String::from_utf8_lossy(&line).into_owned();
        on_line(&last);
        first_error = first_error.or_else(|| Some(last.split_once(": error: ")?.1.to_owned()));
    }
    first_error.unwrap_or(last)
}

/// An error is [`Lacks`] if the machine cannot run it, and [`Interrupted`] once `stop` is set.
pub fn run(
    arguments: &[OsString],
    stop: &AtomicBool,
    on_line: &(dyn Fn(&str) + Sync),
    peaks: &mut ProcessInfo,
) -> Result<Answer> {
    let mut command = Command::new(std::env::current_exe().context("cannot find this program to start it again")?);
    let mut output = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
    // It ends when the pipe to its input closes, however this process ends.
    command.args(arguments).stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(Stdio::piped());
    // Ctrl-C is the harness's to answer.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let mut child = command.spawn().context("cannot start the benchmark's process")?;
    let log = child.stderr.take().context("the benchmark's process has no log")?;
    let (status, cause) = std::thread::scope(|scope| {
        let follower = scope.spawn(|| follow_log(log, on_line));
        let status = wait(&mut child, stop, peaks);
        drop(child.stdin.take());
        (status, follower.join().unwrap_or_default())
    });
    match status? {
        status if status.success() => {}
        _ if stop.load(Ordering::SeqCst) => bail!(Interrupted),
        status if status.code() == Some(LACKING.into()) => bail!(Lacks(cause)),
        status if matches!(status.code(), Some(1 | 2)) => bail!("{cause}"),
        status => bail!("its process ended with {status}, after: {cause}"),
    }
    let mut text = String::new();
    output.rewind().and_then(|()| output.read_to_string(&mut text))?;
    let answer: Answer =
        serde_json::from_str(text.lines().last().unwrap_or_default()).context("its process gave no answer")?;
    peaks.include(answer.peak_memory, 0.0);
    Ok(answer)
}

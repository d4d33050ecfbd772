//! The evaluator that `train_and_eval` runs as a second process.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::signals::Stop;
use super::{FAILURE, INCOMPLETE, MISSED, SUCCESS, TIMED_OUT, terminal};

/// Killed when dropped.
pub struct Companion {
    arguments: Vec<OsString>,
    process: Child,
    relay: Option<JoinHandle<()>>,
    /// Whether the trainer has ended, and with it the need for an evaluator at its side.
    may_end: Arc<AtomicBool>,
}

impl Companion {
    pub fn start(arguments: Vec<OsString>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe().context("cannot find this program to start it again")?);
        // The pipe to its input closes however this process ends; see `end_with_parent`.
        command.args(&arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        // Ctrl-C is the trainer's to answer.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut process = command.spawn().context("cannot start the evaluator")?;

        let log = BufReader::new(process.stderr.take().context("the evaluator has no log")?);
        let may_end = Arc::new(AtomicBool::new(false));
        let is_expected = may_end.clone();
        let relay = std::thread::spawn(move || {
            log.split(b'\n').map_while(Result::ok).for_each(|line| terminal::relay(&String::from_utf8_lossy(&line)));
            // The trainer's lock goes a moment before `finish` is called.
            std::thread::park_timeout(Duration::from_millis(500));
            if !is_expected.load(Ordering::SeqCst) {
                log::warn!("the evaluator has ended early. Training goes on, and the rest is scored after it");
            }
        });
        Ok(Self { arguments, process, relay: Some(relay), may_end })
    }

    /// Waits for the last score, and returns the exit status; `None` if a signal comes first.
    /// An evaluator that ended early is run once more.
    pub fn finish(mut self, stop: &Stop) -> Result<Option<u8>> {
        let Some(mut status) = self.wait(stop)? else { return Ok(None) };
        if !status.code().is_some_and(|code| [SUCCESS, INCOMPLETE, MISSED].map(i32::from).contains(&code)) {
            let mut arguments = std::mem::take(&mut self.arguments);
            arguments.push("--start_delay_secs=0".into());
            drop(self);
            log::info!("starting the evaluator again");
            let Some(second) = Self::start(arguments)?.wait(stop)? else { return Ok(None) };
            status = second;
        }
        match status.code().and_then(|code| u8::try_from(code).ok()) {
            Some(code @ (SUCCESS | FAILURE | INCOMPLETE | TIMED_OUT | MISSED)) => Ok(Some(code)),
            _ => bail!("the evaluator crashed ({status}); the checkpoints are intact, and `evaluator` can score them"),
        }
    }

    fn wait(&mut self, stop: &Stop) -> Result<Option<ExitStatus>> {
        self.may_end.store(true, Ordering::SeqCst);
        while !stop.requested().load(Ordering::SeqCst) {
            if let Some(status) = self.process.try_wait()? {
                return Ok(Some(status));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }
}

impl Drop for Companion {
    fn drop(&mut self) {
        self.may_end.store(true, Ordering::SeqCst);
        let _ended_already = self.process.kill().and_then(|()| self.process.wait());
        if let Some(relay) = self.relay.take() {
            relay.thread().unpark();
            let _only_prints = relay.join();
        }
    }
}

/// In the child: exit once the parent's end of standard input closes.
pub fn end_with_parent() {
    std::thread::spawn(|| {
        let _closed_either_way = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(FAILURE.into());
    });
}

//! The evaluator that `train_and_eval` and `run` start as a second process.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::flags::{ChildFlags, DataFlags};
use super::given_flags::{GivenFlag, GivenFlags};
use super::modes::{EvalArgs, TrainArgs};
use super::signals::Stop;
use super::status::{FAILURE, INCOMPLETE, MISSED, SUCCESS, TIMED_OUT};
use super::terminal;

/// The evaluator's command line, from its trainer's.
pub fn arguments(args: &TrainArgs, given: &GivenFlags, model_dir: &Path) -> Vec<OsString> {
    // `--weights` is for `--init_checkpoint`, and mixed precision for training: scores stay comparable in fp32.
    let mut flags = given.only::<EvalArgs>().without::<ChildFlags>().except(&["config", "once", "weights", "dtype"]);
    if args.training.use_synthetic_data {
        flags = flags.without::<DataFlags>().except(&["data_dir_small"]);
    }
    if args.run.schedule.phases.is_none() {
        // It is then the size trained at, and a later plain evaluator must find its own rows.
        flags.remove("image_size");
    }
    // Of a flag given twice, the later one counts.
    if args.training.replicas.cpu_replicas.is_some() {
        flags.push(GivenFlag::text("device", "cpu"));
    }
    flags.push(GivenFlag::text("model_dir", model_dir));
    flags.push(GivenFlag::switch("supervised", true));
    [vec!["eval".into()], flags.to_arguments()].concat()
}

/// Killed when dropped.
pub struct ChildEvaluator {
    arguments: Vec<OsString>,
    process: Child,
    relay: Option<JoinHandle<()>>,
    /// Whether the trainer has ended, so that the evaluator's end is expected.
    may_end: Arc<AtomicBool>,
}

impl ChildEvaluator {
    /// `temporary` is the folder for its temporary files, which would stay if it were killed.
    pub fn start(arguments: Vec<OsString>, temporary: Option<&Path>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe().context("cannot find this program to start it again")?);
        // The pipe to its input closes however this process ends; see `end_with_parent`.
        command.args(&arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        command.envs(temporary.map(|folder| ("TMPDIR", folder)));
        // Ctrl-C is the trainer's to answer.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut process = command.spawn().context("cannot start the evaluator")?;

        let log = process.stderr.take().context("the evaluator has no log")?;
        let may_end = Arc::new(AtomicBool::new(false));
        let relay = std::thread::spawn({
            let may_end = may_end.clone();
            move || relay_log(log, &may_end)
        });
        Ok(Self { arguments, process, relay: Some(relay), may_end })
    }

    /// Waits for the last score, and returns the exit status; `None` if a signal comes first.
    /// An evaluator that ended early is run once more.
    pub fn finish(mut self, stop: &Stop) -> Result<Option<u8>> {
        let Some(mut status) = self.wait(stop)? else { return Ok(None) };
        if !matches!(exit_code(status), Some(SUCCESS | INCOMPLETE | MISSED)) {
            let mut arguments = std::mem::take(&mut self.arguments);
            arguments.push("--start_delay_secs=0".into());
            drop(self);
            log::info!("starting the evaluator again");
            let Some(second) = Self::start(arguments, None)?.wait(stop)? else { return Ok(None) };
            status = second;
        }
        match exit_code(status) {
            Some(code @ (SUCCESS | FAILURE | INCOMPLETE | TIMED_OUT | MISSED)) => Ok(Some(code)),
            _ => bail!(
                "the evaluator crashed ({status}); the checkpoints are intact, and `dawnwatch eval` can score them"
            ),
        }
    }

    /// From now on its end is no news.
    pub fn expect_end(&self) {
        self.may_end.store(true, Ordering::SeqCst);
    }

    /// `Some` once it has ended, with whether it had scored all that there was.
    pub fn ending(&mut self) -> Option<bool> {
        let status = self.process.try_wait().ok()??;
        Some(matches!(exit_code(status), Some(SUCCESS | INCOMPLETE | MISSED)))
    }

    fn wait(&mut self, stop: &Stop) -> Result<Option<ExitStatus>> {
        self.may_end.store(true, Ordering::SeqCst);
        while !stop.is_requested() {
            if let Some(status) = self.process.try_wait()? {
                return Ok(Some(status));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }
}

impl Drop for ChildEvaluator {
    fn drop(&mut self) {
        self.may_end.store(true, Ordering::SeqCst);
        if self.process.kill().is_ok() {
            let _status = self.process.wait();
        }
        if let Some(relay) = self.relay.take() {
            relay.thread().unpark();
            let _only_prints = relay.join();
        }
    }
}

fn relay_log(log: ChildStderr, may_end: &AtomicBool) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        terminal::relay(&String::from_utf8_lossy(&line));
    }
    // The trainer releases its lock, which ends the evaluator, a moment before it calls `finish`.
    std::thread::park_timeout(Duration::from_millis(500));
    if !may_end.load(Ordering::SeqCst) {
        log::warn!("the evaluator has ended early. Training goes on, and the rest is scored after it");
    }
}

/// `None` if a signal ended the process.
fn exit_code(status: ExitStatus) -> Option<u8> {
    u8::try_from(status.code()?).ok()
}

/// In the child: exit once the parent's end of standard input closes.
pub fn end_with_parent() {
    std::thread::spawn(|| {
        let _closed_either_way = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        super::signals::wind_up();
        std::process::exit(FAILURE.into());
    });
}

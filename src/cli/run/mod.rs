//! `dawnwatch run`: starts a command whose Python is watched, and evaluators beside it.

mod evaluators;
mod injection;
#[cfg_attr(not(unix), path = "plain_relay.rs")]
mod relay;
mod script;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dawnwatch_storage::{TemporaryFolder, locked};
use dawnwatch_watcher::{Places, Session, Settings, listen};

use super::given_flags::GivenFlags;
use super::modes::RunArgs;
use super::status::{SUCCESS, Usage};
use evaluators::Evaluators;
use script::Script;

const POLL: Duration = Duration::from_millis(20);
/// How long the last words of a process that has ended may take to be read.
const PATIENCE_FOR_LAST_WORDS: Duration = Duration::from_secs(3);

pub fn run(args: &RunArgs, given: &GivenFlags) -> Result<u8> {
    if let Some(slices) = &args.slices {
        ensure!(slices.is_file(), Usage(format!("--slices {} is not a file", slices.display())));
    }
    let scratch = TemporaryFolder::new().context("cannot write to the temporary directory; set TMPDIR")?;
    let session = Arc::new(Mutex::new(Session::new(Settings {
        command: args.command.clone(),
        places: Places::new(args.model_dir.as_deref())?,
        scratch: scratch.path().to_owned(),
        target: args.goal.target,
        stops_at_target: args.stop_at_target,
        stops_dead_runs: args.stop_dead_runs,
    })));
    let token = format!("{:032x}", rand::random::<u128>());
    let address = listen(session.clone(), token.clone())?;
    let variables = injection::prepare(scratch.path(), address, &token)?;
    let mut script = match Script::start(&args.command, variables, scratch.path()) {
        Ok(script) => script,
        Err(error) => return Ok(script::explain_failure_to_start(&args.command, &error)),
    };

    let mut evaluators = Evaluators::new(given, scratch.path());
    let status = loop {
        let (processes, has_stragglers) = {
            let mut session = locked(&session);
            session.follow_scores();
            evaluators.keep_running(&session.tables());
            (session.processes(), session.has_stragglers())
        };
        if let Some(status) = script.attend(&processes, has_stragglers)? {
            break status;
        }
        std::thread::sleep(POLL);
    };

    let ended = Instant::now();
    while !locked(&session).processes().is_empty() && ended.elapsed() < PATIENCE_FOR_LAST_WORDS {
        std::thread::sleep(POLL);
    }
    let mut session = locked(&session);
    let has_stopped = session.has_stopped();
    let is_done = status.success() || has_stopped;
    evaluators.forget_ended(&session.tables());
    session.end(is_done);
    evaluators.finish(&session.tables(), is_done, || script.take_signal());
    session.follow_scores();
    drop((evaluators, scratch));
    Ok(if has_stopped { SUCCESS } else { script.end_like(status) })
}

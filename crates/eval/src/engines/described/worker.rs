//! The Python process. Its code is carried in this program, so any Python with the network's library will do.
//!
//! A message in either direction is a line of JSON, followed by as many bytes as its `bytes` says.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_storage::TemporaryFolder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::store::Contents;
use crate::settings::NetworkSettings;

/// As a script it has its own folder on the module path, and not the working directory with the user's files.
const SCRIPT: &str = "import sys\nfrom dawnwatch_worker.serving import main\nmain(sys.path[0])\n";
/// Importing PyTorch from a network disk can take minutes.
const SHORTEST_PATIENCE_AT_START: Duration = Duration::from_secs(600);
const LOG: &str = "log.txt";

/// What Python needs to build a network.
#[derive(Clone)]
pub struct Blueprint {
    pub recipe: NetworkRecipe,
    /// Those of a checkpoint's tensors, by name.
    pub shapes: Value,
}

#[derive(Deserialize)]
pub struct Built {
    pub contents: Contents,
    pub device: String,
    /// The user's files that were read meanwhile.
    pub sources: Vec<PathBuf>,
}

pub struct Answer {
    pub fields: Value,
    pub bytes: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    /// Python raised an exception, and can take another request.
    #[error("{0}")]
    Raised(String),
    #[error("{0}")]
    ModuleMissing(String),
    #[error("{0}")]
    OutOfMemory(String),
    /// It has died or hung.
    #[error("{0}")]
    Lost(String),
}

type Request = (Value, Arc<Vec<u8>>);

/// Killed when dropped. It also ends by itself when this process does.
pub struct Worker {
    process: Child,
    requests: Sender<Request>,
    answers: Receiver<io::Result<Answer>>,
    folder: TemporaryFolder,
    /// How long an answer may take.
    pub patience: Duration,
}

fn write_sources(sources: &[(&str, &str)]) -> io::Result<TemporaryFolder> {
    let folder = TemporaryFolder::new()?;
    let package = folder.path().join("dawnwatch_worker");
    fs::create_dir(&package)?;
    for (name, source) in sources {
        fs::write(package.join(name), source)?;
    }
    fs::write(folder.path().join("start.py"), SCRIPT)?;
    Ok(folder)
}

fn exchange(
    input: &mut ChildStdin,
    output: &mut BufReader<ChildStdout>,
    (mut fields, bytes): Request,
) -> io::Result<Answer> {
    fields["bytes"] = bytes.len().into();
    input.write_all(format!("{fields}\n").as_bytes())?;
    input.write_all(&bytes)?;
    let mut line = String::new();
    // A start-up file may print before the worker takes the output for itself.
    while !line.starts_with('{') {
        line.clear();
        if output.read_line(&mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let fields: Value = serde_json::from_str(&line)?;
    let mut bytes = vec![0; fields["bytes"].as_u64().unwrap_or(0) as usize];
    output.read_exact(&mut bytes)?;
    Ok(Answer { fields, bytes })
}

impl Worker {
    /// Starts a process, and has it build the network on `device`.
    pub fn build(blueprint: &Blueprint, settings: &NetworkSettings, device: &str) -> Result<(Self, Built)> {
        let Blueprint { recipe, shapes } = blueprint;
        let remedy = format!("give --python the one that you train with, or run: pip install {}", recipe.packages());
        let mut worker = Self::start(settings).map_err(|error| {
            anyhow!(
                "{recipe} has to be built in Python, and {} does not start ({error}); {remedy}",
                settings.python.display()
            )
        })?;
        let threads = rayon::current_num_threads();
        let request = json!({"do": "build", "recipe": recipe, "shapes": shapes, "device": device, "threads": threads});
        let answer = worker.ask(request, Arc::default()).map_err(|error| match error {
            WorkerError::ModuleMissing(cause) => anyhow!("cannot build {recipe}: {cause}; {remedy}"),
            other => anyhow!("cannot build {recipe}: {other}"),
        })?;
        Ok((worker, serde_json::from_value(answer.fields).context("Python's answer cannot be read")?))
    }

    pub fn start(settings: &NetworkSettings) -> Result<Self> {
        let folder =
            write_sources(settings.worker_sources).context("cannot write to the temporary directory; set TMPDIR")?;
        let mut command = Command::new(&settings.python);
        command.arg(folder.path().join("start.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::create(folder.path().join(LOG))?);
        let (requests, pending) = channel::<Request>();
        let (answered, answers) = channel();
        let (started, start) = channel();
        // Linux kills the worker when the thread that started it ends, so that has to be this one.
        std::thread::spawn(move || {
            let mut process = command.spawn();
            let pipes = process.as_mut().ok().and_then(|process| process.stdin.take().zip(process.stdout.take()));
            let (Ok(()), Some((mut input, output))) = (started.send(process), pipes) else { return };
            let mut output = BufReader::new(output);
            for request in pending {
                let _nobody_waits = answered.send(exchange(&mut input, &mut output, request));
            }
        });
        Ok(Self {
            process: start.recv()??,
            requests,
            answers,
            folder,
            patience: settings.timeout.max(SHORTEST_PATIENCE_AT_START),
        })
    }

    pub fn ask(&mut self, fields: Value, bytes: Arc<Vec<u8>>) -> Result<Answer, WorkerError> {
        let _shows_as_no_answer = self.requests.send((fields, bytes));
        let answer = match self.answers.recv_timeout(self.patience) {
            Ok(Ok(answer)) => answer,
            Err(RecvTimeoutError::Timeout) => {
                return Err(WorkerError::Lost(format!(
                    "Python gave no answer for {:.0} s",
                    self.patience.as_secs_f64()
                )));
            }
            Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => return Err(WorkerError::Lost(self.cause_of_death())),
        };
        let Some(cause) = answer.fields["error"].as_str() else { return Ok(answer) };
        log::debug!("Python's output:\n{}", self.log());
        Err(match answer.fields["kind"].as_str() {
            Some("module_missing") => WorkerError::ModuleMissing(cause.into()),
            Some("out_of_memory") => WorkerError::OutOfMemory(cause.into()),
            _ => WorkerError::Raised(cause.into()),
        })
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(LOG)).unwrap_or_default()).into_owned()
    }

    fn cause_of_death(&mut self) -> String {
        let _may_have_ended = self.process.kill();
        let status = self.process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let log = self.log();
        let last_words = log.lines().rfind(|line| !line.trim().is_empty()).map(|line| format!(" after: {line}"));
        format!("Python has ended ({status}){}", last_words.unwrap_or_default())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ended_already = self.process.kill().and_then(|()| self.process.wait());
    }
}

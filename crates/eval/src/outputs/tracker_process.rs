//! The Python process that has a tracker's client. It takes lines of JSON, and ends when its input does.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dawnwatch_core::config::name_of;
use dawnwatch_storage::TemporaryFolder;
use serde::Deserialize;
use serde_json::Value;

use crate::settings::{Tracker, TrackerSettings};

/// As a script it has its own folder on the module path, and not the working directory, where `wandb` is a folder.
const SCRIPT: &str = "import sys\nfrom dawnwatch_tracker.serving import main\nmain(sys.argv[1])\n";
const POLL: Duration = Duration::from_millis(20);
/// Its exit status where starting it again would not help.
const HOPELESS: i32 = 3;

/// A line of its output.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Remark {
    Info(String),
    Warning(String),
}

pub struct TrackerProcess {
    name: String,
    /// `None` if it could not be started.
    running: Option<Running>,
}

struct Running {
    child: Child,
    lines: Sender<String>,
    remarks: JoinHandle<()>,
    _folder: TemporaryFolder,
}

impl Running {
    fn start(name: &str, settings: &TrackerSettings) -> io::Result<Self> {
        let folder = TemporaryFolder::new()?;
        let (package, script) = (folder.path().join("dawnwatch_tracker"), folder.path().join("start.py"));
        fs::create_dir(&package)?;
        settings.sources.iter().try_for_each(|(name, source)| fs::write(package.join(name), source))?;
        fs::write(&script, SCRIPT)?;
        let mut command = Command::new(&settings.python);
        let mut child =
            command.arg(script).arg(name).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let (lines, pending) = channel::<String>();
        std::thread::spawn(move || pending.iter().try_for_each(|line| input.write_all(line.as_bytes())));
        let remarks = std::thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                match serde_json::from_str(&line) {
                    Ok(Remark::Info(text)) => log::info!("{text}"),
                    Ok(Remark::Warning(text)) => log::warn!("{text}"),
                    // A start-up file may print.
                    Err(_) => {}
                }
            }
        });
        Ok(Self { child, lines, remarks, _folder: folder })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ended_already = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl TrackerProcess {
    pub fn start(tracker: Tracker, settings: &TrackerSettings) -> Self {
        let name = name_of(&tracker);
        let running = Running::start(&name, settings).inspect_err(|error| {
            let python = settings.python.display();
            log::warn!("--tracker {name} gets no rows, because {python} does not start ({error}); give --python");
        });
        Self { running: running.ok(), name }
    }

    /// It never waits.
    pub fn tell(&self, message: &Value) {
        let _shows_as_its_end = self.running.as_ref().map(|it| it.lines.send(format!("{message}\n")));
    }

    pub fn has_crashed(&mut self) -> bool {
        let status = self.running.as_mut().and_then(|it| it.child.try_wait().ok()?);
        status.is_some_and(|status| status.code() != Some(HOPELESS))
    }

    pub fn wait_until(self, deadline: Instant) {
        let Some(mut running) = self.running else { return };
        // Its output ends with its last remark.
        while Instant::now() < deadline
            && !(running.remarks.is_finished() && matches!(running.child.try_wait(), Ok(Some(_))))
        {
            std::thread::sleep(POLL);
        }
        if !matches!(running.child.try_wait(), Ok(Some(status)) if status.success()) {
            let name = self.name;
            log::warn!(
                "{name} may lack some rows. `dawnwatch eval` with --tracker {name} adds them, and scores nothing again"
            );
        }
    }
}

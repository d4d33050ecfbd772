//! The traces of when another trainer's run began.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::progress::duration;
use dawnwatch_core::run::names::START;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::{Storage, local_path};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::trainers::interface::StartTrace;
use crate::watch::markers::StartFile;
use crate::watch::numbering::NumberedFile;

/// A copy begins each file within this time of ending the last.
const LONGEST_COPY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default)]
pub struct ClockEvidence {
    pub start_file: Option<StartFile>,
    /// When a `START` that is empty was modified.
    pub empty_start: Option<WallTime>,
    /// The time of the first TensorBoard event.
    pub first_event: Option<WallTime>,
    /// The time of the trainer's [`StartTrace`].
    pub trace: Option<WallTime>,
    /// Whether writing the checkpoints left no time for training between them, however long it took.
    pub are_back_to_back: bool,
    /// Whether the checkpoints' times have shown that a new run began in the folder.
    pub has_begun_again: bool,
}

impl ClockEvidence {
    /// This must come before our own Python starts, which may run in the trainer's folder too.
    pub fn read(
        run: &dyn Storage,
        trace: StartTrace,
        first_event: Option<WallTime>,
        checkpoints: &BTreeMap<Step, NumberedFile>,
    ) -> Result<Self> {
        let start_file = StartFile::read(run)?;
        if let Some(start) = start_file.filter(|start| start.is_in_the_future()) {
            log::warn!(
                "{} is {} in the future, so checkpoints from before then get no hours. Correct it and the trainer's clock, \
                 or give --start_time",
                run.locate(START),
                duration(start.content.duration_since(WallTime::now()).as_secs_f64())
            );
        }
        Ok(Self {
            start_file,
            empty_start: run.stat(START)?.filter(|file| file.size == 0).map(|file| file.modified.into()),
            first_event,
            trace: match trace {
                StartTrace::File(name) => first_written(run, name),
                StartTrace::Folder => created(run, ""),
                StartTrace::Process => script_start(run),
                StartTrace::Nothing => None,
            },
            are_back_to_back: are_back_to_back(run, checkpoints),
            has_begun_again: false,
        })
    }

    /// For a run that began again in a folder whose first files and events are another's.
    pub fn without_earlier_run(self, trace: StartTrace) -> Self {
        Self {
            has_begun_again: true,
            first_event: None,
            trace: self.trace.filter(|_| trace == StartTrace::Process),
            ..self
        }
    }
}

/// A file is made when its writing begins, and modified until that ends.
fn are_back_to_back(run: &dyn Storage, checkpoints: &BTreeMap<Step, NumberedFile>) -> bool {
    let mut files = Vec::from_iter(checkpoints.values().map(|found| &found.file));
    files.sort_by_key(|file| file.modified());
    files.len() > 1
        && files.array_windows().all(|[last, next]| {
            created(run, &next.entry.name).is_some_and(|began| {
                let (pause, writing) = (began.abs_diff(last.modified()), next.modified().duration_since(began));
                pause < LONGEST_COPY_PAUSE.min(writing / 2)
            })
        })
}

/// Not every file system records it.
fn created(run: &dyn Storage, name: &str) -> Option<WallTime> {
    Some(local_path(run, name)?.metadata().ok()?.created().ok()?.into())
}

/// A resumed trainer writes the file again, which keeps its creation time. A copy keeps only its modification time.
fn first_written(run: &dyn Storage, name: &str) -> Option<WallTime> {
    let modified = WallTime::from(run.stat(name).ok()??.modified);
    Some(created(run, name).map_or(modified, |created| created.min(modified)))
}

/// When the oldest Python script that runs in this folder was started. Its data loaders are younger copies of it.
fn script_start(run: &dyn Storage) -> Option<WallTime> {
    let folder = local_path(run, "")?.canonicalize().ok()?;
    let mut system = System::new().ok()?;
    let details = ProcessRefreshKind::nothing().with_cwd(UpdateKind::Always).with_cmd(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, details);
    let in_folder = system.processes().values().filter(|process| process.cwd() == Some(&folder));
    let scripts: Vec<_> = in_folder.filter(|process| is_python_script(process.cmd())).collect();
    // With several scripts, there is no telling which is the trainer.
    let oldest = scripts.iter().min_by_key(|process| process.start_time())?;
    let is_alone = scripts.iter().all(|process| process.cmd() == oldest.cmd());
    is_alone.then(|| WallTime::from_unix_seconds(oldest.start_time() as f64))
}

fn is_python_script(command: &[std::ffi::OsString]) -> bool {
    let Some((program, arguments)) = command.split_first() else { return false };
    let name = std::path::Path::new(program).file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.starts_with("python") && arguments.iter().any(|argument| argument.to_string_lossy().ends_with(".py"))
}

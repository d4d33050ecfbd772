//! When a run without `START` began, by its earliest record.

use dawnwatch_core::config::Sourced;
use dawnwatch_core::units::WallTime;
use dawnwatch_runs::trainers::StartTrace;
use dawnwatch_storage::{Storage, local_path};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

#[derive(Clone)]
pub struct Start {
    pub time: WallTime,
    /// The time in words, with where it came from.
    pub explanation: Sourced<String>,
    /// False if it is only the time of the first checkpoint.
    pub is_known: bool,
}

fn in_words(time: WallTime) -> String {
    let time = chrono::DateTime::from_timestamp(time.unix_seconds() as i64, 0).unwrap_or_default();
    format!("hours are measured from {time}")
}

impl Start {
    pub fn given(time: WallTime) -> Self {
        Self { time, explanation: Sourced::flag(in_words(time)), is_known: true }
    }

    pub fn recorded(time: WallTime, place: &str) -> Self {
        Self { time, explanation: Sourced::recorded(in_words(time), place), is_known: true }
    }

    fn assumed(time: WallTime, moment: &str) -> Self {
        Self { time, explanation: Sourced::assumed(format!("{}, when {moment}", in_words(time))), is_known: true }
    }

    pub fn at_first_checkpoint(time: WallTime) -> Self {
        Self { is_known: false, ..Self::assumed(time, "the first checkpoint was saved") }
    }

    /// The earlier of the first event and the trainer's first file. Failing those, a weaker trace.
    pub fn infer(
        run: &dyn Storage,
        trace: StartTrace,
        script_start: Option<WallTime>,
        first_event: Option<WallTime>,
        first_saved: WallTime,
    ) -> Self {
        let is_in_time = |time: &WallTime| *time < first_saved;
        let by_event = first_event.map(|time| Self::recorded(time, "the first TensorBoard event"));
        let by_trace = match trace {
            StartTrace::File(name) => {
                first_written(run, name).filter(is_in_time).map(|time| Self::recorded(time, name))
            }
            _ if by_event.is_some() => None,
            StartTrace::Folder => {
                created(run, "").filter(is_in_time).map(|time| Self::assumed(time, "the run's folder was made"))
            }
            StartTrace::Process => {
                script_start.filter(is_in_time).map(|time| Self::recorded(time, "the start of the trainer's process"))
            }
            StartTrace::Nothing => None,
        };
        let earliest = by_event.into_iter().chain(by_trace).min_by_key(|start| start.time);
        earliest.unwrap_or_else(|| Self::at_first_checkpoint(first_saved))
    }
}

/// Not every file system records it.
fn created(run: &dyn Storage, name: &str) -> Option<WallTime> {
    Some(local_path(run, name)?.metadata().ok()?.created().ok()?.into())
}

/// A resumed trainer writes the file again, which keeps its creation time. A copy keeps only its modification time.
pub fn first_written(run: &dyn Storage, name: &str) -> Option<WallTime> {
    let modified = WallTime::from(run.stat(name).ok()??.modified);
    Some(created(run, name).map_or(modified, |created| created.min(modified)))
}

/// When the oldest Python script that runs in this folder was started. Its data loaders are younger copies of it.
pub fn script_start(run: &dyn Storage) -> Option<WallTime> {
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

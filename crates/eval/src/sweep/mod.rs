//! From the paths that the command names to their runs, which share one process.
//!
//! | Module | Job |
//! |---|---|
//! | `coordinator` | the loop |
//! | `roots`, `roster`, `member` | finding the runs, and choosing those to score |
//! | `places`, `memory`, `ending`, `patience` | where outputs go; going on after a kill; when to end |
//! | `view`, `table` | the live table, the page and the workbook |

mod audience;
mod coordinator;
mod ending;
mod member;
mod memory;
mod patience;
mod places;
mod roots;
mod roster;
mod table;
mod view;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use dawnwatch_core::run::names::is_of_sweep;
use dawnwatch_models::device::Device;

use crate::job::{Common, Job};
use crate::outcome::Outcome;
use crate::settings::Settings;
use crate::stages::EvalIo;
use crate::tick::Ending;
use crate::turns::Seat;
pub use audience::Audience;
use coordinator::Coordinator;
use memory::Memory;
use places::{Folders, Places};
use roots::Root;
use roster::Roster;
use view::View;

/// Evaluates one model directory to its end.
pub fn run(io: EvalIo, settings: &Settings, device: &Device) -> Result<Outcome> {
    let common = &Common::new(settings, device);
    match job(io, common).run()? {
        Ending::Outcome(outcome) => Ok(outcome),
        _ => bail!("{} is not a run, but has runs below it", io.model_dir.locate("")),
    }
}

fn job<'a>(io: EvalIo<'a>, common: &'a Common<'a>) -> Job<'a> {
    Job::new(io, common, Seat::new(&common.turns, true, Arc::default()), None)
}

/// Evaluates the runs in and below these paths, until all have ended and no other is likely.
pub fn follow(
    paths: &[PathBuf],
    output_dir: Option<&Path>,
    audience: &dyn Audience,
    settings: &Settings,
    device: &Device,
) -> Result<Outcome> {
    let delay = settings.watch.start_delay;
    if !delay.is_zero() {
        log::info!("waiting {} s before starting (--start_delay_secs)", delay.as_secs_f64());
        std::thread::sleep(delay);
    }
    let paths = &without_files(paths);
    loop {
        let (common, mut has_waited) = (&Common::new(settings, device), false);
        let memory = Memory::open(paths, output_dir, &settings.run.eval_name);
        if let [path] = &paths[..] {
            let folders = Folders { run: path.clone(), outputs: output_dir.unwrap_or(path).to_owned() };
            let [model_dir, output_dir] = &folders.open(&settings.outputs.names)?;
            let (on_row, on_progress) = (&|row| audience.row(row, None), &|progress| audience.progress(progress));
            let mut job = job(EvalIo { model_dir, output_dir, on_row, on_progress }, common);
            if let Ending::Outcome(outcome) = job.run()? {
                return Ok(outcome);
            }
            has_waited = job.has_waited();
        }
        let roots = paths.iter().map(|path| Root::new(path.clone(), paths.len() == 1)).collect::<Result<_>>()?;
        let places = Places::new(paths, output_dir);
        let view = View::new(&settings.outputs, places.home());
        let outcome = std::thread::scope(|scope| {
            let roster = Roster::new(settings, places, memory, has_waited);
            Coordinator { scope, common, audience, roots, roster, view }.run()
        });
        if let Some(outcome) = outcome? {
            return Ok(outcome);
        }
    }
}

/// A shell's `sweep/*` also gives its logs, and our own page.
fn without_files(paths: &[PathBuf]) -> Vec<PathBuf> {
    let is_ours = |path: &Path| path.file_name().is_some_and(|name| is_of_sweep(&name.to_string_lossy()));
    let mut folders = Vec::from_iter(paths.iter().filter(|path| !path.is_file() && !is_ours(path)).cloned());
    // A run is known by the first path that leads to it, and a link such as `latest` moves on.
    folders.sort_by_cached_key(|path| path.is_symlink());
    if folders.is_empty() { paths[..1].to_vec() } else { folders }
}

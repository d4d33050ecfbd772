//! Watching a model directory, and scoring each checkpoint in it once.

mod claims;
mod classifier;
mod command;
mod examiner;
mod foreign;
mod latency;
mod ledger;
mod onnx;
mod own_run;
mod pictures;
mod predictions;
mod reading;
mod session;
pub mod single;
mod slices;
mod source;
mod validation;
mod waiting;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

pub use command::ScorerCommand;
pub use foreign::{Pattern, Told};

use dawnwatch_storage::SharedStorage;

use crate::compute::Compute;
use crate::config::{DataSource, Hardware, PhaseBoundary, Tta};
use crate::data::ClassList;
use crate::progress::Report;
use crate::report::Question;
use crate::run::backlog::Policy;
use crate::run::clock::Clock;
use crate::run::names::Evaluation;
use crate::run::results::Row;
use session::Session;
use source::{Arrival, Subject};
use waiting::Waiter;

#[derive(Clone)]
pub struct Settings {
    /// `None` takes the run's own.
    pub source: Option<DataSource>,
    pub small_copies: Option<PathBuf>,
    pub classes: Option<ClassList>,
    /// `None` scores each checkpoint at the size it was trained at.
    pub image_size: Option<usize>,
    pub boundary: PhaseBoundary,
    pub tta: Tta,
    pub told: Told,
    pub command: Option<ScorerCommand>,
    pub command_timeout_secs: f64,
    pub skip_bad_images: bool,
    pub batch_size: usize,
    /// The most batches to score each checkpoint on.
    pub batches: Option<usize>,
    pub cache_bytes: usize,
    pub hardware: Hardware,
    pub evaluation: Evaluation,
    pub clock: Clock,
    pub save_predictions: bool,
    pub slices: Option<PathBuf>,
    pub question: Question,
    pub stop_at_target: bool,
    pub keeps_exports: bool,
    pub policy: Policy,
    pub once: bool,
    /// With `--shared`, the seconds that a claim lasts unless it is renewed.
    pub shared: Option<f64>,
    /// Whether the trainer started this evaluator, and so will not be back if it goes.
    pub supervised: bool,
    pub start_delay_secs: f64,
    pub timeout_secs: Option<f64>,
    pub poll_secs: Option<f64>,
    /// The folder whose change notifications cut a wait short.
    pub notify_path: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    /// Finished, but some checkpoint was corrupt or vanished.
    Incomplete,
    TimedOut,
    /// Finished without a row at `--target`.
    Missed,
}

/// An evaluation's settings, and its ties to the world.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub settings: &'a Settings,
    pub model_dir: &'a SharedStorage,
    pub output_dir: &'a SharedStorage,
    /// Told each row: first those on record, then each new one.
    pub on_row: &'a dyn Fn(Row),
    pub report: Report<'a>,
}

pub fn run(job: Job) -> Result<Outcome> {
    let compute = Compute::select(&job.settings.hardware)?;
    if job.settings.start_delay_secs > 0.0 {
        log::info!("waiting {} s before starting (--start_delay_secs)", job.settings.start_delay_secs);
        std::thread::sleep(Duration::from_secs_f64(job.settings.start_delay_secs));
    }
    let mut waiter = Waiter::new(job.settings);
    loop {
        let Some(subject) = wait_for_run(job, &compute, &mut waiter)? else { return Ok(Outcome::TimedOut) };
        if let Some(outcome) = Session::open(job, subject, &compute, &mut waiter)?.run()? {
            return Ok(outcome);
        }
    }
}

/// `None` if the time runs out first.
fn wait_for_run(job: Job, compute: &Compute, waiter: &mut Waiter) -> Result<Option<Subject>> {
    let mut has_waited = false;
    loop {
        waiter.watch();
        let missing = match source::recognise(job, compute, std::mem::replace(&mut has_waited, true))? {
            Arrival::Ready(subject) => return Ok(Some(*subject)),
            Arrival::Missing(missing) => missing,
        };
        if job.settings.once || job.settings.supervised {
            bail!("there is nothing to score: {missing}. Check --model_dir, or leave out --once to wait");
        }
        waiter.announce(format!("waiting for a trainer: {missing}"));
        if !waiter.wait_briefly(job.model_dir.is_bucket()) {
            return Ok(None);
        }
    }
}

//! The benchmark harness. It runs the ordinary commands as processes of their own, and reads what they write.

mod answer;
mod baseline;
mod bookmark;
pub mod catalogue;
mod machine;
mod process;
mod summary;
pub mod table;
mod tflite;
mod throughput;
mod trial;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

pub use answer::{Answer, LACKING, Part};
pub use baseline::Baseline;

use bookmark::Bookmark;
use dawnwatch_storage as storage;
use summary::Summary;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ExecutionMode {
    #[default]
    Performance,
    Accuracy,
    #[value(alias = "tflite-accuracy")]
    TfliteAccuracy,
    Inference,
}

impl std::fmt::Display for ExecutionMode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        crate::config::write_name(self, f)
    }
}

/// Fractions, all inclusive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bounds {
    pub min_top_1: Option<f64>,
    pub max_top_1: Option<f64>,
    pub min_top_5: Option<f64>,
}

/// One benchmark, with all its flags resolved.
pub struct Case {
    pub name: String,
    pub mode: ExecutionMode,
    pub bounds: Bounds,
    /// Whether an evaluator runs beside the trainer.
    pub evaluates: bool,
    pub seed: u64,
    pub log_steps: u64,
    /// A model to take in place of training one.
    pub checkpoint: Option<PathBuf>,
    pub python: PathBuf,
    /// Why it cannot run here, if that is known beforehand.
    pub lacks: Option<String>,
    /// For the record.
    pub flags: BTreeMap<String, String>,
    /// The arguments of each command that it may run.
    pub training: Vec<OsString>,
    pub scoring: Vec<OsString>,
    pub exporting: Vec<OsString>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// A bound or the baseline, and how.
    Missed(String),
    Crashed(String),
    Skipped(String),
}

impl Verdict {
    /// A word, and the reason.
    fn in_words(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::Passed => ("passed", None),
            Self::Missed(reason) => ("missed", Some(reason)),
            Self::Crashed(reason) => ("crashed", Some(reason)),
            Self::Skipped(reason) => ("skipped", Some(reason)),
        }
    }
}

pub struct Finished {
    pub summary: Summary,
    pub verdict: Verdict,
}

pub struct Harness<'a> {
    pub output_dir: PathBuf,
    pub trials: usize,
    pub baseline: Option<Baseline>,
    pub stop: &'a AtomicBool,
    /// Told each line that the commands log.
    pub relay: &'a (dyn Fn(&str) + Sync),
}

impl Harness<'_> {
    /// Stops early only on request.
    pub fn run(&self, cases: &[Case]) -> Result<Vec<Finished>> {
        let (output, mut all) = (storage::open(&self.output_dir)?, Vec::new());
        for case in cases {
            let mut trials: Vec<Finished> = Vec::new();
            for number in 1..=self.trials {
                let is_skipped = trials.first().is_some_and(|first| matches!(first.verdict, Verdict::Skipped(_)));
                if !is_skipped && !self.stop.load(Ordering::SeqCst) {
                    trials.extend(trial::run(self, &output, case, number)?);
                }
            }
            if let Some(baseline) = self.baseline.as_ref().filter(|_| !trials.is_empty()) {
                baseline.judge(&mut trials);
                trials.iter().try_for_each(|trial| trial.summary.write(&*output))?;
            }
            all.extend(trials);
        }
        // The same command then measures anew.
        if !self.stop.load(Ordering::SeqCst) {
            for name in
                cases.iter().flat_map(|case| (1..=self.trials).filter_map(|number| Bookmark::name(case, number)))
            {
                if Bookmark::read(&*output, &name)?.is_some_and(|bookmark| bookmark.is_finished) {
                    output.delete(&name)?;
                }
            }
        }
        Ok(all)
    }
}

//! One benchmark, ready to run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use dawnwatch_core::config::name_of;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ExecutionMode {
    #[default]
    Performance,
    Accuracy,
    TfliteAccuracy,
    Inference,
}

impl std::fmt::Display for ExecutionMode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&name_of(self))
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
    pub skip_reason: Option<String>,
    /// As the summary records them.
    pub flags: BTreeMap<String, String>,
    /// The arguments of each command that it may run.
    pub training: Vec<OsString>,
    pub scoring: Vec<OsString>,
    pub exporting: Vec<OsString>,
}

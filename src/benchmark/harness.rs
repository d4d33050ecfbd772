//! Running every trial of every benchmark.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use dawnwatch_storage::{self as storage, Storage};

use super::baseline::Baseline;
use super::case::Case;
use super::process::Supervision;
use super::resume_marker::MarkerFile;
use super::trial::Trial;
use super::verdict::{TrialResult, Verdict};

pub struct Harness<'a> {
    pub output_dir: PathBuf,
    pub trials: usize,
    pub baseline: Option<Baseline>,
    pub stop: &'a AtomicBool,
    /// Receives each line that the commands log.
    pub relay: &'a (dyn Fn(&str) + Sync),
}

impl Harness<'_> {
    /// Stops early only on request.
    pub fn run(&self, cases: &[Case]) -> Result<Vec<TrialResult>> {
        let output = storage::open(&self.output_dir)?;
        let mut all_results = Vec::new();
        for case in cases {
            let mut results = self.run_trials(&*output, case)?;
            if let Some(baseline) = &self.baseline
                && !results.is_empty()
            {
                baseline.judge(&mut results);
                for result in &results {
                    result.summary.write(&*output)?;
                }
            }
            all_results.extend(results);
        }
        if !self.is_stopping() {
            self.delete_finished_markers(&*output, cases)?;
        }
        Ok(all_results)
    }

    fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::SeqCst)
    }

    fn run_trials(&self, output: &dyn Storage, case: &Case) -> Result<Vec<TrialResult>> {
        let mut results: Vec<TrialResult> = Vec::new();
        for number in 1..=self.trials {
            let first_was_skipped = results.first().is_some_and(|first| matches!(first.verdict, Verdict::Skipped(_)));
            if first_was_skipped || self.is_stopping() {
                break;
            }
            let supervision = Supervision { stop: self.stop, on_line: self.relay };
            let trial =
                Trial { case, number, trial_count: self.trials, output, output_dir: &self.output_dir, supervision };
            results.extend(trial.run()?);
        }
        Ok(results)
    }

    /// Without them, the same command measures again.
    fn delete_finished_markers(&self, output: &dyn Storage, cases: &[Case]) -> Result<()> {
        for case in cases {
            for number in 1..=self.trials {
                let file = MarkerFile::new(output, case, number);
                if file.read()?.is_some_and(|marker| marker.is_finished) {
                    file.delete()?;
                }
            }
        }
        Ok(())
    }
}

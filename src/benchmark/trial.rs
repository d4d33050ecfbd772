//! One trial of one benchmark: starting or resuming it, and writing its summary.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::config::Unsupported;
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::Storage;

use super::case::Case;
use super::machine::SystemInfo;
use super::measurement::Measurement;
use super::process::{Interrupted, Supervision};
use super::resume_marker::{MarkerFile, ResumeMarker};
use super::summary::{self, Summary};
use super::trial_folder::TrialFolder;
use super::verdict::{TrialResult, Verdict};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Trial<'a> {
    pub case: &'a Case,
    /// From 1.
    pub number: usize,
    pub trial_count: usize,
    pub output: &'a dyn Storage,
    pub output_dir: &'a Path,
    pub supervision: Supervision<'a>,
}

impl Trial<'_> {
    /// `None` if it is interrupted. An error is the harness's own: the benchmark's go into its summary.
    pub fn run(&self) -> Result<Option<TrialResult>> {
        let Self { case, number, .. } = *self;
        let marker_file = MarkerFile::new(self.output, case, number);
        let began = Instant::now();
        let earlier = marker_file.read()?;
        if let Some(marker) = &earlier
            && let Some(result) = self.reuse_result(marker)?
        {
            return Ok(Some(result));
        }
        let is_resumed = earlier.is_some();
        let execution_id = earlier.map_or_else(new_execution_id, |marker| marker.execution_id);
        marker_file.write(&ResumeMarker { execution_id: execution_id.clone(), is_finished: false })?;
        let folder = TrialFolder::new(self.output, self.output_dir, &execution_id);
        let mut measurement = Measurement::new(case, &folder, self.supervision, self.blank_summary(&execution_id));
        log::info!("{}, trial {number} of {}, in {}", case.name, self.trial_count, folder.path.display());
        folder.log(&format!("{}, trial {number}", case.name))?;

        let verdict = match measurement.run(case.seed.wrapping_add(number as u64 - 1)) {
            Ok(()) => Verdict::by_bounds(&measurement.summary),
            Err(error) if error.is::<Interrupted>() => {
                self.output.flush()?;
                return Ok(None);
            }
            Err(error) if error.is::<Unsupported>() => Verdict::Skipped(error.to_string()),
            Err(error) if is_resumed => {
                Verdict::Crashed(format!("{error:#}. To start afresh, delete {}", folder.path.display()))
            }
            Err(error) => Verdict::Crashed(format!("{error:#}")),
        };
        let result = self.finish(&folder, measurement, verdict, began.elapsed())?;
        match result.verdict {
            Verdict::Passed | Verdict::Missed(_) => {
                marker_file.write(&ResumeMarker { execution_id, is_finished: true })?
            }
            Verdict::Skipped(_) if !is_resumed => marker_file.delete()?,
            // A full disk or a missing driver can be put right, and days of training are then worth continuing.
            Verdict::Skipped(_) | Verdict::Crashed(_) => {}
        }
        Ok(Some(result))
    }

    /// The result of a trial that finished before an interruption, without what an earlier baseline added to it.
    fn reuse_result(&self, marker: &ResumeMarker) -> Result<Option<TrialResult>> {
        if !marker.is_finished {
            return Ok(None);
        }
        let name = format!("{}/{}", marker.execution_id, summary::FILE);
        let Some(mut summary) = Summary::read(self.output, &name)? else { return Ok(None) };
        let place = self.output.locate(&marker.execution_id);
        log::info!("{}, trial {}, was finished before the interruption, in {place}", self.case.name, self.number);
        let verdict = Verdict::by_bounds(&summary);
        summary.remove_extra("baseline");
        if verdict == Verdict::Passed {
            summary.remove_extra("missed");
        }
        summary.benchmark_result.succeeded = verdict == Verdict::Passed;
        summary.write(self.output)?;
        Ok(Some(TrialResult { summary, verdict }))
    }

    fn blank_summary(&self, execution_id: &str) -> Summary {
        let mut summary = Summary {
            execution_id: execution_id.to_owned(),
            execution_timestamp: WallTime::now().unix_seconds(),
            ..Summary::default()
        };
        summary.benchmark_result.name.clone_from(&self.case.name);
        summary.benchmark_result.trial_id = self.number;
        summary.benchmark_info.harness_name = "dawnwatch".into();
        for (name, value) in &self.case.flags {
            summary.benchmark_info.flags.insert(name.clone(), value.as_str().into());
        }
        summary.ml_framework_info.insert("name".into(), "dawnwatch".into());
        summary.ml_framework_info.insert("version".into(), VERSION.into());
        summary.setup_info.insert("cargo_features".into(), cargo_features().into());
        summary.add_extra("execution_mode", self.case.mode);
        summary
    }

    /// Logs the verdict, and writes the summary.
    fn finish(
        &self,
        folder: &TrialFolder,
        measurement: Measurement,
        verdict: Verdict,
        wall_time: Duration,
    ) -> Result<TrialResult> {
        let has_passed = verdict == Verdict::Passed;
        let has_crashed = matches!(verdict, Verdict::Crashed(_));
        let line = format!("{}: {verdict}", self.case.name);
        let level = if has_passed { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "{line}");
        folder.log(&line)?;
        self.output.flush()?;

        let mut summary = measurement.summary;
        if let Some(reason) = verdict.reason() {
            summary.add_extra(verdict.word(), reason);
        }
        summary.benchmark_result.wall_time = if has_crashed { -1.0 } else { wall_time.as_secs_f64() };
        summary.benchmark_result.succeeded = has_passed;
        summary.benchmark_info.has_exception = has_crashed;
        summary.system_info = SystemInfo::gather(&measurement.gpus);
        summary.write(self.output)?;
        Ok(TrialResult { summary, verdict })
    }
}

fn new_execution_id() -> String {
    chrono::Local::now().format("%Y-%m-%d-%H-%M-%S-%6f").to_string()
}

fn cargo_features() -> Vec<&'static str> {
    let features = [
        ("wgpu", cfg!(feature = "wgpu")),
        ("vulkan", cfg!(feature = "vulkan")),
        ("cuda", cfg!(feature = "cuda")),
        ("mpi", cfg!(feature = "mpi")),
    ];
    features.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect()
}

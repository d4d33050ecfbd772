//! Finding the run that a path stands for.

use std::path::Path;

use anyhow::{Result, ensure};
use dawnwatch_core::progress::counted;
use dawnwatch_metrics::Metric;
use dawnwatch_runs::search::runs_below;
use dawnwatch_storage::{self as storage, Storage};

use super::criteria::{Criteria, ReadOptions};
use super::point::best;
use super::run::Run;
use super::{directory, results_file};

impl Run {
    /// `path` is a model directory or a results file.
    pub fn read(path: &Path, options: &ReadOptions, criteria: &Criteria) -> Result<Self> {
        let mut table_path = path.to_owned();
        if storage::is_folder(path)? == Some(true) {
            let folder = storage::open(path)?;
            if let Some(run) = directory::read(&*folder, options, criteria)? {
                return run.checked(criteria);
            }
            let name = options.evaluation.results();
            let has_table = folder.stat(&name)?.is_some_and(|table| !table.is_folder);
            if !has_table && let Some(run) = Self::read_newest_below(&*folder, options, criteria)? {
                return run.checked(criteria);
            }
            ensure!(has_table, "{} has no run and no {name}; check the path and --eval_name", path.display());
            table_path.push(name);
        }
        let points = results_file::read(&table_path, options.images)?;
        Self { path: path.display().to_string(), points, ..Self::default() }.checked(criteria)
    }

    /// The newest scored run below a folder, as the evaluator finds it there.
    fn read_newest_below(folder: &dyn Storage, options: &ReadOptions, criteria: &Criteria) -> Result<Option<Self>> {
        for found in runs_below(folder)? {
            if let Some(run) = directory::read(&*storage::open_folder(folder, &found.folder)?, options, criteria)? {
                log::info!("reporting on {}, the newest scored run below {}", run.path, folder.locate(""));
                return Ok(Some(run));
            }
        }
        Ok(None)
    }

    /// A run may lack the metric that a flag asks for.
    fn checked(self, criteria: &Criteria) -> Result<Self> {
        for (flag, metric) in criteria.asked_for() {
            let old_rows = self.points.iter().filter(|point| point.is_unmeasured(metric)).count();
            let is_undefined = self.state.is_some() && old_rows == 0 && metric.suits(self.problem());
            let (path, is_there) = (&self.path, |&metric: &Metric| best(&self.points, metric).is_some());
            let remedy = if old_rows > 0 { ", or add it with `dawnwatch eval --rescore`" } else { "" };
            ensure!(
                self.points.is_empty() || is_there(&metric) || is_undefined,
                "{path} has no {metric} column, which {flag} needs; ask for one of {}{remedy}",
                Metric::names(Metric::ALL.into_iter().filter(is_there))
            );
            if old_rows > 0 {
                log::warn!(
                    "{flag} passes over {} of {path} without logits; leave it out{remedy}",
                    counted(old_rows, "row")
                );
            }
        }
        Ok(self)
    }
}

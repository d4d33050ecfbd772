//! Finding the run that a path stands for.

use std::path::Path;

use anyhow::{Result, ensure};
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
                return Ok(run);
            }
            let name = options.evaluation.results();
            let has_table = folder.stat(&name)?.is_some_and(|table| !table.is_folder);
            if !has_table && let Some(run) = Self::read_newest_below(&*folder, options, criteria)? {
                return Ok(run);
            }
            ensure!(has_table, "{} has no run and no {name}; check the path and --eval_name", path.display());
            table_path.push(name);
        }
        let mut points = results_file::read(&table_path)?;
        for point in &mut points {
            point.images = options.images;
        }
        let run = Self { path: path.display().to_string(), points, ..Self::default() };
        run.check_columns(criteria)?;
        Ok(run)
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

    /// A results file may lack the metric that a flag asks for.
    fn check_columns(&self, criteria: &Criteria) -> Result<()> {
        for (flag, metric) in [("--target", criteria.charted_metric()), ("--best_metric", criteria.best_metric)] {
            ensure!(
                self.points.is_empty() || best(&self.points, metric).is_some(),
                "{} has no {metric} column, which {flag} needs; ask for top1",
                self.path
            );
        }
        Ok(())
    }
}

//! Finding the runs that a path stands for.

use std::path::Path;

use anyhow::{Result, ensure};
use dawnwatch_core::progress::counted;
use dawnwatch_metrics::Metric;
use dawnwatch_runs::search::{run_at, runs_below};
use dawnwatch_storage::{self as storage, Storage, StorageHandle};
use rayon::prelude::*;

use super::criteria::{Criteria, ReadOptions};
use super::point::best;
use super::run::Run;
use super::state::RunState;
use super::{directory, results_file};

impl Run {
    /// `path` is a model directory, a folder with some below it, or a results file. The newest scored run comes first.
    pub fn read_all(path: &Path, options: &ReadOptions, criteria: &Criteria) -> Result<Vec<Result<Self>>> {
        if storage::is_folder(path)? != Some(true) {
            return Ok(vec![Self::of_table(path, path, options)?.checked(criteria)]);
        }
        let (folder, name) = (storage::open(path)?, options.evaluation.results());
        let own = directory::read(&folder, options, criteria)?;
        // In an `--output_dir`, a sweep's first run has the folder itself.
        let is_sweep = folder.stat(&options.evaluation.sweep_page())?.is_some();
        let mut runs =
            if own.is_none() || is_sweep { Self::read_below(&*folder, options, criteria)? } else { Vec::new() };
        let has_scores_below = runs.iter().flatten().any(|run| !run.has_no_scores());
        let has_table = folder.stat(&name)?.is_some_and(|table| !table.is_folder);
        match own {
            Some(own) => runs.push(own.checked(criteria)),
            None if has_table => runs = vec![Self::of_table(path, &path.join(&name), options)?.checked(criteria)],
            None if !has_scores_below && run_at(&*folder)?.is_some() => runs = vec![Self::unscored(&*folder)],
            None => {}
        }
        ensure!(!runs.is_empty(), "{} has no run and no {name}; check the path and --eval_name", path.display());
        Ok(runs)
    }

    fn read_below(folder: &dyn Storage, options: &ReadOptions, criteria: &Criteria) -> Result<Vec<Result<Self>>> {
        let mut found = runs_below(folder)?;
        // So that a run goes by its own name, and not by a link such as `latest`.
        found.runs.sort_by_cached_key(|run| Path::new(&folder.locate(&run.folder)).is_symlink());
        found.warn_if_cut_short(folder);
        let read = |inner: &str| {
            let run = Self::read(&storage::open_folder(folder, inner)?, options, criteria)?;
            Self { is_found: true, ..run }.checked(criteria)
        };
        let mut runs: Vec<_> = found.runs.par_iter().map(|run| read(&run.folder)).collect();
        runs.sort_by_key(|run| run.as_ref().is_ok_and(Self::has_no_scores));
        Ok(runs)
    }

    /// Of a folder that is known to be a run's, or to have its outputs.
    pub fn read(folder: &StorageHandle, options: &ReadOptions, criteria: &Criteria) -> Result<Self> {
        let table = options.evaluation.results();
        match directory::read(folder, options, criteria)? {
            Some(run) => Ok(run),
            None if directory::table_has_rows(&**folder, &options.evaluation)? => {
                Self::of_table(Path::new(&folder.locate("")), Path::new(&folder.locate(&table)), options)
            }
            None => Self::unscored(&**folder),
        }
    }

    fn of_table(path: &Path, table: &Path, options: &ReadOptions) -> Result<Self> {
        Ok(Self {
            path: path.display().to_string(),
            points: results_file::read(table, options.images)?,
            ..Self::default()
        })
    }

    fn unscored(folder: &dyn Storage) -> Result<Self> {
        let pending = run_at(folder)?.map_or(0, |run| run.checkpoints);
        Ok(Self {
            path: folder.locate(""),
            state: Some(RunState { pending, ..RunState::default() }),
            ..Self::default()
        })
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

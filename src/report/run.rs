//! One run, as far as a report knows it.

use std::path::Path;

use anyhow::{Result, ensure};
use dawnwatch_storage as storage;

use super::{Curve, Details, Point, Question, Reading, State, best, directory, results_file};

#[derive(Default)]
pub struct Run {
    pub path: String,
    /// `None` for a results file.
    pub state: Option<State>,
    /// In the order of training.
    pub points: Vec<Point>,
    pub training: Curve,
    /// The details of the best checkpoint.
    pub details: Option<Details>,
    /// Known if our trainer made the run.
    pub model: Option<String>,
}

impl Run {
    /// `path` is a model directory or a results file.
    pub fn read(path: &Path, reading: &Reading, question: &Question) -> Result<Self> {
        let mut table_path = path.to_owned();
        if storage::is_folder(path)? == Some(true) {
            let folder = storage::open(path)?;
            if let Some(run) = directory::read(&*folder, reading, question)? {
                return Ok(run);
            }
            let name = reading.evaluation.results();
            let has_table = folder.stat(&name)?.is_some_and(|table| !table.is_folder);
            ensure!(has_table, "{} has no run and no {name}; check the path and --eval_name", path.display());
            table_path.push(name);
        }
        let mut points = results_file::read(&table_path)?;
        for point in &mut points {
            point.images = reading.images;
        }
        let run = Self { path: path.display().to_string(), points, ..Self::default() };
        run.check_columns(question)?;
        Ok(run)
    }

    /// A results file may lack the metric that a flag asks for.
    fn check_columns(&self, question: &Question) -> Result<()> {
        for (flag, metric) in [("--target", question.accuracy()), ("--best_metric", question.best_metric)] {
            ensure!(
                self.points.is_empty() || best(&self.points, metric).is_some(),
                "{} has no {metric} column, which {flag} needs; ask for top1",
                self.path
            );
        }
        Ok(())
    }

    pub fn best(&self, question: &Question) -> Option<&Point> {
        best(&self.points, question.best_metric)
    }

    /// The first row that meets the target.
    pub fn crossing(&self, question: &Question) -> Option<&Point> {
        let target = question.target?;
        self.points.iter().find(|point| point.meets(target))
    }
}

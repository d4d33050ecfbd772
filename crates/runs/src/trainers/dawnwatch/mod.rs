//! Our own trainer. Its `run.json` says all that is needed to score its run, and so does each checkpoint for itself.

pub mod directory;
pub mod images;

use anyhow::Result;
use dawnwatch_core::config::{Origin, Sourced};
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::names::{RUN, START};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_models::checkpoint::native;
use dawnwatch_storage::{Storage, open_ancestor};

use super::interface::{Layout, RecordedTransform, RunRecord, Trainer};

pub struct Dawnwatch;

impl Trainer for Dawnwatch {
    fn name(&self) -> &'static str {
        "dawnwatch"
    }

    fn layout(&self) -> Layout {
        Layout { first_files: &[START, RUN], progress_files: &[START], ..Layout::default() }
    }
}

pub fn describe_run(run: &RunFile) -> RunRecord {
    let transform = RecordedTransform::of(run.config.preprocessing, None, &Origin::Recorded(RUN.into()));
    let hyperparameters = Hyperparameters::of_config(&run.config);
    RunRecord { run_id: Some(run.run_id.clone()), transform, hyperparameters, ..RunRecord::default() }
}

/// `None` unless the checkpoint is ours and intact.
pub fn describe_checkpoint(storage: &dyn Storage, name: &str) -> Result<Option<RunRecord>> {
    const PLACE: &str = "the checkpoint";
    Ok(native::metadata(storage, name)?.map(|saved| RunRecord {
        run_id: Some(saved.run_id),
        architecture: Some(Sourced::recorded(saved.model.to_string(), PLACE)),
        classes: Some(saved.classes),
        assumed: saved.assumed,
        transform: RecordedTransform::of(saved.preprocessing, Some(saved.image_size), &Origin::Recorded(PLACE.into())),
        ..RunRecord::default()
    }))
}

/// Looks in a checkpoint's folder, and then in the model directory that would hold it as `export/best`.
pub fn find_run(folder: &dyn Storage, run_id: Option<&str>) -> Result<Option<RunFile>> {
    let is_its_run = |run: &RunFile| run_id == Some(&run.run_id);
    if let Some(run) = RunFile::read_if_ours(folder)?.filter(is_its_run) {
        return Ok(Some(run));
    }
    Ok(open_ancestor(folder, 2).and_then(|above| RunFile::read(&*above).ok().flatten()).filter(is_its_run))
}

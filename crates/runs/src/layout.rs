//! What a file or folder is to any of the trainers, by its name.

use dawnwatch_core::units::Step;

use crate::trainers::TRAINERS;
use crate::trainers::interface::{Layout, StepFolders};

pub fn layouts() -> impl Iterator<Item = Layout> {
    TRAINERS.into_iter().map(|trainer| trainer.layout())
}

pub fn checkpoints_folders() -> impl Iterator<Item = &'static str> {
    layouts().filter_map(|layout| layout.checkpoints_folder)
}

pub fn is_checkpoints_folder(name: &str) -> bool {
    checkpoints_folders().any(|folder| folder == name)
}

/// If the folder is that of one checkpoint.
pub fn step_folder(path: &str) -> Option<StepFolders> {
    let name = path.trim_end_matches('/').rsplit('/').next()?;
    let is_of_kind =
        |kind: &StepFolders| name.strip_prefix(kind.prefix).is_some_and(|step| step.parse::<Step>().is_ok());
    layouts().filter_map(|layout| layout.step_folders).find(is_of_kind)
}

pub fn is_step_folder(path: &str) -> bool {
    step_folder(path).is_some()
}

pub fn is_first_file(name: &str) -> bool {
    layouts().any(|layout| layout.first_files.contains(&name))
}

/// Whether a name says that the file holds no weights that are worth scoring.
pub fn is_not_weights(name: &str) -> bool {
    let usual = ["optim", "sched", "scaler"].iter();
    usual.chain(layouts().flat_map(|layout| layout.not_weights)).any(|word| name.contains(word))
}

/// An evaluator's events and exports say nothing of the trainer.
pub fn is_evaluator_folder(name: &str) -> bool {
    matches!(name.split(['_', '.']).next(), Some("eval" | "export"))
}

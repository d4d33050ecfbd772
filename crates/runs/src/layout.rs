//! What a file or folder is to any of the trainers, by its name.

use std::sync::LazyLock;

use dawnwatch_core::units::Step;
use regex::Regex;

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
    let name = last_name(path);
    let is_of_kind =
        |kind: &StepFolders| name.strip_prefix(kind.prefix).is_some_and(|step| step.parse::<Step>().is_ok());
    layouts().filter_map(|layout| layout.step_folders).find(is_of_kind)
}

pub fn is_step_folder(path: &str) -> bool {
    step_folder(path).is_some()
}

fn last_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// Whether a folder is named as loops name those that they give Accelerate's `save_state`, or as that names them itself.
pub fn is_numbered_folder(path: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?i)^(?:(?:checkpoint[-_]|ckpt[-_])?(?:epoch|step|iter)[-_=]?|checkpoint_)\d+$";
        Regex::new(pattern).expect("a valid pattern")
    });
    NAME.is_match(last_name(path))
}

/// Whether a path of folders may be the start of a name that Lightning has put a metric such as `val/loss` in.
pub fn is_metric_folder(path: &str) -> bool {
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        let group = "(?:val|valid|validation|metrics?|loss|acc|accuracy)";
        let with_epoch = r"[^/]*(?:epoch|step)=\d+[^/]*[-_][a-z][a-z0-9_]*(?:/[^/]+){0,3}";
        let pattern = format!("(?i)^(?:{with_epoch}|(?:[^/]*[-_])?{group}(?:/[^/]*=[^/]*){{0,3}})$");
        Regex::new(&pattern).expect("a valid pattern")
    });
    PATH.is_match(within_checkpoints_folder(path))
}

/// The path without the folder that a trainer keeps its checkpoints in.
pub fn within_checkpoints_folder(path: &str) -> &str {
    path.split_once('/').filter(|(folder, _)| is_checkpoints_folder(folder)).map_or(path, |(_, inner)| inner)
}

/// Whether a folder of a run, other than one with a known trainer's name for a step, may have checkpoints in it.
pub fn may_hold_checkpoints(path: &str) -> bool {
    let inner = within_checkpoints_folder(path);
    is_checkpoints_folder(path) || is_metric_folder(path) || (!inner.contains('/') && is_numbered_folder(inner))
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

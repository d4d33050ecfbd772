//! Telling an evaluator's folders from the data's, where a run's folder is also the data's folder.

use std::fs;
use std::path::Path;

use dawnwatch_core::run::eval_folder::is_ours;
use dawnwatch_core::run::names::{EvalNames, PRIVATE, score_step};

const EXPORTS: [&str; 2] = ["best", "final"];

/// By its name and what it holds, because a class may be called `scores` or `export` too.
pub fn is_evaluators(folder: &Path) -> bool {
    let Some(name) = folder.file_name().and_then(|name| name.to_str()) else { return false };
    let is_evaluation = |name: &str| EvalNames::of_folder(name).is_some();
    let has_entry = |name: &str| folder.join(name).exists();
    if is_set_aside(name) || name == PRIVATE || name.strip_suffix(".network").is_some_and(is_evaluation) {
        true
    } else if name == "scores" {
        holds_only(folder, |name| score_step(name).is_some())
    } else if name == "export" || name.starts_with("export_") {
        let is_export = |name: &str| has_entry(&format!("{name}/config.json"));
        EXPORTS.into_iter().any(is_export) && holds_only(folder, |name| EXPORTS.contains(&name) || is_set_aside(name))
    } else if is_evaluation(name) {
        let is_output = |name: &str| {
            let path = folder.join(name);
            if path.is_dir() { is_evaluators(&path) } else { is_ours(name) || is_set_aside(name) }
        };
        has_entry("scores") && holds_only(folder, is_output)
    } else {
        false
    }
}

fn is_set_aside(name: &str) -> bool {
    name.split_once(".kept-").is_some_and(|(_, time)| time.starts_with(|c: char| c.is_ascii_digit()))
}

/// Hidden entries do not count.
fn holds_only(folder: &Path, is_allowed: impl Fn(&str) -> bool) -> bool {
    let is_fine = |name: &str| name.starts_with('.') || is_allowed(name);
    fs::read_dir(folder).is_ok_and(|all| all.flatten().all(|entry| is_fine(&entry.file_name().to_string_lossy())))
}

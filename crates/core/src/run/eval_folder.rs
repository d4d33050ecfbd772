//! Where the scores go if `eval/` is someone else's, as it is in a run's folder that also holds the data.

use std::ops::Deref;

use anyhow::Result;
use dawnwatch_storage::{Renamed, Storage};

use super::names::EvalNames;
use super::score::Score;

/// Whether an evaluator may have written this in its folder.
pub fn is_ours(name: &str) -> bool {
    ["scores", "classes.json", "hyperparameters.json", "mistakes.json", "overlap.json"].contains(&name)
        || [".", "predictions-", "events.out.tfevents."].iter().any(|start| name.starts_with(start))
}

fn is_taken(outputs: &dyn Storage, names: &EvalNames) -> Result<bool> {
    match outputs.stat(&names.folder())? {
        None => Ok(false),
        Some(entry) if !entry.is_folder => Ok(true),
        Some(_) => {
            let entries = outputs.list(&names.folder())?.unwrap_or_default();
            Ok(!entries.iter().all(|entry| is_ours(&entry.name)) && Score::steps(outputs, names)?.is_empty())
        }
    }
}

/// The storage through which an evaluation's files are read and written under their usual names.
pub fn outputs_in<'a, Inner>(storage: Inner, names: &EvalNames) -> Result<Renamed<Inner>>
where
    Inner: Deref<Target = dyn Storage + 'a>,
{
    let substitute = format!("{}.dawnwatch", names.folder());
    let is_moved = storage.stat(&substitute)?.is_some() || is_taken(&*storage, names)?;
    Ok(Renamed { storage, names: Vec::from_iter(is_moved.then(|| (names.folder(), substitute))) })
}

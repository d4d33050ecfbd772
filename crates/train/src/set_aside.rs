//! Moving checkpoints that cannot be read out of the way of new ones. Someone may still be able to mend them.

use std::collections::BTreeSet;

use anyhow::Result;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::metrics_table;
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;

fn move_into(storage: &dyn Storage, folder: &str, names: impl IntoIterator<Item = String>) -> Result<()> {
    for name in names {
        if storage.stat(&name)?.is_some() {
            storage.rename(&name, &format!("{folder}/{name}"))?;
        }
    }
    Ok(())
}

fn files_of(steps: &BTreeSet<Step>) -> impl Iterator<Item = String> {
    steps.iter().flat_map(|&step| [names::optimizer_state(step), names::checkpoint(step)])
}

pub fn damaged_checkpoints(storage: &dyn Storage, steps: &BTreeSet<Step>) -> Result<()> {
    if !steps.is_empty() {
        let kept = names::kept_name(storage, "damaged")?;
        move_into(storage, &kept, files_of(steps))?;
        log::warn!("{} that cannot be read: moved to {}", counted(steps.len(), "checkpoint"), storage.locate(&kept));
    }
    Ok(())
}

/// Makes a model directory of its own of the run. Files that are not ours stay.
pub fn whole_run(storage: &dyn Storage, checkpoints: &BTreeSet<Step>) -> Result<()> {
    let kept = names::kept_name(storage, "run")?;
    // These are copied, so that after a crash what is left here is still this run. The new one replaces them.
    for name in [names::RUN, names::START, names::DONE, names::JOURNAL] {
        if let Some(content) = storage.read_range(name, 0, u64::MAX)? {
            storage.publish(&format!("{kept}/{name}"), &content)?;
        }
    }
    for entry in storage.list("")?.unwrap_or_default() {
        if entry.name.starts_with("events.out.tfevents.") {
            move_into(storage, &kept, [entry.name])?;
        } else if let Some(evaluation) = EvalNames::of_folder(&entry.name)
            && entry.is_folder
            && storage.stat(&evaluation.scores_folder())?.is_some()
        {
            move_into(storage, &kept, [metrics_table::file_name(storage, &evaluation)?])?;
            move_into(storage, &kept, evaluation.outputs())?;
        }
    }
    move_into(storage, &kept, files_of(checkpoints))?;
    log::warn!(
        "no checkpoint of the run can be read, so training starts from nothing. The old checkpoints and rows are in {}",
        storage.locate(&kept)
    );
    Ok(())
}

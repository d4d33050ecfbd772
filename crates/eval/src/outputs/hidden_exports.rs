//! Other names for the exported models, for as long as a trainer might count them among its own checkpoints.

use anyhow::Result;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_models::export::best_and_final::has_our_config;
use dawnwatch_storage::{Renamed, Storage};

const NAMES: [(&str, &str); 2] = [("model.safetensors", "safetensors.waiting"), ("model.onnx", "onnx.waiting")];

/// The storage through which the exports have their usual names, once they are hidden.
pub fn hiding(storage: &dyn Storage) -> Renamed<&dyn Storage> {
    Renamed { storage, names: NAMES.iter().map(|&(usual, hidden)| (usual.into(), hidden.into())).collect() }
}

/// Renames the models of every export that an evaluator has made.
pub fn set_hidden(storage: &dyn Storage, names: &EvalNames, is_hidden: bool) -> Result<()> {
    for entry in storage.list(&names.exports())?.unwrap_or_default() {
        if !entry.is_folder || !["best", "final"].iter().any(|kind| entry.name.starts_with(kind)) {
            continue;
        }
        let folder = format!("{}/{}/", names.exports(), entry.name);
        for (usual, hidden) in NAMES {
            let [from, to] =
                if is_hidden { [usual, hidden] } else { [hidden, usual] }.map(|name| folder.clone() + name);
            if storage.stat(&from)?.is_some() && storage.stat(&to)?.is_none() && has_our_config(storage, &folder) {
                storage.rename(&from, &to)?;
            }
        }
    }
    Ok(())
}

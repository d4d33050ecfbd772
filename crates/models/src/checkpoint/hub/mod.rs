//! `hf:OWNER/MODEL[@REVISION]`: a model from the Hugging Face Hub, kept in the cache that Python's client uses.

mod client;
mod download;
mod environment;
mod model;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use dawnwatch_core::migrations::old_hub_copy;
use dawnwatch_core::progress::OnDownload;
use dawnwatch_storage::LocalDisk;

pub use client::Unreachable;

use super::location::WEIGHTS_IN_A_FOLDER;
use super::parts::SHARD_INDEXES;
use super::sidecar::{CONFIG, Sidecar};
use download::download;
use model::HubModel;

/// How long the hub may stay silent.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The same, when there is a cached copy to use instead.
const TIMEOUT_IF_CACHED: Duration = Duration::from_secs(15);

/// The folder with the model's weights and JSON files. A cached copy is used if the hub cannot give the model.
pub fn fetch(reference: &str, progress: OnDownload) -> Result<PathBuf> {
    let model = HubModel::parse(reference)?;
    let cached = cached_copy(&model);
    let failure = || format!("cannot download {model} (a copy on disk can be given by its path)");
    let folder = if environment::is_offline() {
        cached
            .context(Unreachable("it is not in the cache, and HF_HUB_OFFLINE is set; unset that".into()))
            .with_context(failure)?
    } else {
        let timeout = if cached.is_some() { TIMEOUT_IF_CACHED } else { TIMEOUT };
        let error = match download(&model, timeout, progress) {
            Ok(folder) => return Ok(folder),
            Err(error) => error,
        };
        let Some(folder) = cached else { return Err(error.context(failure())) };
        log::warn!("using the cached copy of {model} (HF_HUB_OFFLINE=1 does so without asking the hub): {error:#}");
        folder
    };
    if !has_preprocessing(&folder) {
        log::warn!("the cached copy of {model} names no preprocessing, so any that the hub has is not applied");
    }
    Ok(folder)
}

/// For a model that a run was trained from. The cached copy is the one that the trainer had, and the hub's may be later.
pub fn fetch_unless_cached(name: &str, revision: Option<&str>) -> Result<PathBuf> {
    let reference = format!("{name}@{}", revision.unwrap_or("main"));
    let model = HubModel::parse(&reference).ok().context("nor is that a name on the hub")?;
    let cached = model.cached_snapshot();
    let is_whole = has_weights(&cached) || SHARD_INDEXES.iter().any(|index| cached.join(index).is_file());
    if is_whole && cached.join(CONFIG).is_file() { Ok(cached) } else { fetch(&reference, &|_, _, _| {}) }
}

fn cached_copy(model: &HubModel) -> Option<PathBuf> {
    let old_copy = old_hub_copy(&model.owner, &model.name, &model.revision);
    let copies = [Some(model.cached_snapshot()), old_copy].into_iter().flatten();
    let copies: Vec<PathBuf> = copies.filter(|folder| has_weights(folder)).collect();
    // Python's libraries may have cached the weights without the files that give the preprocessing.
    copies.iter().find(|folder| has_preprocessing(folder)).or(copies.first()).cloned()
}

fn has_weights(folder: &Path) -> bool {
    WEIGHTS_IN_A_FOLDER.iter().any(|name| folder.join(name).is_file())
}

fn has_preprocessing(folder: &Path) -> bool {
    let network_only = false;
    Sidecar::read(&LocalDisk::new(folder), "", network_only).is_ok_and(|sidecar| sidecar.preprocessing.is_some())
}

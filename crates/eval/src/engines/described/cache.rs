//! Descriptions in the user's cache, so that a library's network is described once for all their runs.
//!
//! The user's own code has none there. It may build another network in each run, from a variable or a file.

use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::cached_folder;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::store::Store;
use super::worker::{Blueprint, Worker};
use crate::settings::NetworkSettings;

const FOLDER: &str = "descriptions";

/// The place of this network, as these libraries build it. It only saves time, so a failure gives `None`.
pub fn store_for(blueprint: &Blueprint, settings: &NetworkSettings) -> Option<Store> {
    (!blueprint.recipe.is_the_users()).then(|| open(blueprint, settings).ok()).flatten()
}

fn open(Blueprint { recipe, shapes }: &Blueprint, settings: &NetworkSettings) -> Result<Store> {
    let libraries = Worker::start(settings)?.ask(json!({"do": "fingerprint"}), Arc::default())?.fields;
    let all = serde_json::to_vec(&(recipe, shapes, libraries, settings.worker_sources))?;
    Store::in_folder(&cached_folder(FOLDER, &format!("{:032x}", xxh3_128(&all)))?)
}

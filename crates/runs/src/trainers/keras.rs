//! Keras 3's `ModelCheckpoint`. A `.keras` file holds its model's layers, but nothing of the run.

use anyhow::Result;
use dawnwatch_core::config::{Sourced, json, text};
use dawnwatch_data::FolderRule;
use dawnwatch_formats::{FormatError, keras};
use dawnwatch_models::checkpoint::tensors::read_keras;
use dawnwatch_models::checkpoint::{Kind, MAX_BYTES, NetworkRecipe};
use dawnwatch_storage::{Entry, Storage};
use serde_json::Value;

use super::interface::{FoundRecord, Places, RunRecord, Trainer};

pub struct Keras;

/// The model's configuration, or `Null` for weights alone. Keras writes in place, so this also checks that it is done.
fn record(bytes: &[u8]) -> Result<Value, FormatError> {
    match keras::config(bytes)? {
        Some(config) => json::parse_as_written(&text::decode(&config)).map_err(FormatError::unsuitable),
        None => read_keras(bytes).map(|_| Value::Null),
    }
}

impl Trainer for Keras {
    fn name(&self) -> &'static str {
        "Keras"
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    /// As in its guides: a number, and then some metrics. It has only the epoch to put between two dots.
    fn checkpoint_names(&self, _extension: &str, _any_format: bool) -> Vec<String> {
        let names = [
            r"[^/]*?(?:step|iter)[a-z]*[-_=.]?(?<step>\d+)(?:-\d+\.\d+)+",
            r"(?:[^/]*?[^/\d])??(?<epoch>\d+)(?:-\d+\.\d+)+",
            r"[^/]*?(?:step|iter)[a-z]*\.(?<step>\d+)",
            r"[^/]*[a-z]\.(?<epoch>\d+)",
        ];
        names.map(|name| format!(r"{name}\.(?:keras|weights\.h5)")).into()
    }

    fn find_record(&self, storage: &dyn Storage, file: &Entry) -> Result<FoundRecord> {
        if Kind::of(&file.name) != Kind::Keras || file.is_folder || file.size > MAX_BYTES {
            return Ok(FoundRecord::NotItsFile);
        }
        Ok(match record(&storage.read_range(&file.name, 0, MAX_BYTES)?.unwrap_or_default()) {
            Err(FormatError::Damaged(_)) => FoundRecord::Unfinished,
            config => FoundRecord::Whole(config.unwrap_or_default()),
        })
    }

    fn describe(&self, config: &Value, _places: Places) -> Result<RunRecord> {
        let recipe = || Sourced::recorded(NetworkRecipe::Keras { config: config.clone() }, "the checkpoint");
        Ok(RunRecord {
            recipe: config.is_object().then(recipe),
            folder_rule: Some(FolderRule::Keras),
            ..RunRecord::default()
        })
    }
}

//! Keras 3's `ModelCheckpoint`. A `.keras` file holds its model's layers, but nothing of the run.

use dawnwatch_core::config::{Sourced, json, text};
use dawnwatch_data::FolderRule;
use dawnwatch_formats::{FormatError, keras};
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_models::checkpoint::tensors::read_keras;
use serde_json::Value;

use super::interface::{Description, Facts, Places, Trainer};

pub struct Keras;

/// The model's configuration, or `Null` for weights alone. Keras writes in place, so this also checks that it is done.
pub fn record(bytes: &[u8]) -> Result<Value, FormatError> {
    match keras::config(bytes)? {
        Some(config) => json::parse(&text::decode(&config)).map_err(FormatError::unsuitable),
        None => read_keras(bytes).map(|_| Value::Null),
    }
}

impl Trainer for Keras {
    fn name(&self) -> &'static str {
        "Keras"
    }

    /// It is known by its files' extensions.
    fn recognises(&self, _record: &Value) -> bool {
        false
    }

    fn facts(&self, _record: &Value, _file_name: &str) -> Facts {
        Facts::default()
    }

    fn describe(&self, config: &Value, _places: Places) -> Description {
        let recipe = || Sourced::recorded(NetworkRecipe::Keras { config: config.clone() }, "the checkpoint");
        Description {
            recipe: config.is_object().then(recipe),
            folder_rule: Some(FolderRule::Torchvision),
            ..Description::default()
        }
    }
}

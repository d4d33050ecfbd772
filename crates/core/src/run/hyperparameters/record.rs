//! A run's settings, sorted by what may be shown of them, and their file.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::kinds::{self, Kind};
use crate::config::{DataSource, Recipe, RecipeName, RunConfig};
use crate::run::names::EvalNames;
use crate::run::versioned::{MAX_JSON_BYTES, parse_versioned, versioned};

const MAX_NESTING: usize = 6;
const MAX_ENTRIES: usize = 2000;

pub type Settings = BTreeMap<String, String>;

/// The serialised names are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hyperparameters {
    pub shown: Settings,
    /// Hashes of the values that may not be shown.
    pub hidden: Settings,
    /// Its seeds and its fold.
    pub seeds: Settings,
    /// What may be a setting, or only the run's name. One that may not be shown is `#` and its hash.
    pub labels: Settings,
    /// Whether the trainer draws a seed of its own, so that no two runs repeat each other.
    pub has_random_seed: bool,
}

impl Hyperparameters {
    /// Keys within keys are joined by dots.
    pub fn of_json(record: &Value) -> Self {
        let mut all = Self::default();
        all.add_json(record);
        all
    }

    pub fn add_json(&mut self, record: &Value) {
        record.as_object().into_iter().flatten().for_each(|(key, value)| self.add_nested(key, value, 1));
    }

    fn add_nested(&mut self, key: &str, value: &Value, depth: usize) {
        match value {
            Value::Null => {}
            Value::Object(fields) if depth < MAX_NESTING => {
                fields.iter().for_each(|(inner, value)| self.add_nested(&format!("{key}.{inner}"), value, depth + 1));
            }
            value => self.add(key, &text_of(value), false),
        }
    }

    pub(super) fn add(&mut self, key: &str, value: &str, is_path: bool) {
        if self.shown.len() + self.hidden.len() + self.seeds.len() + self.labels.len() >= MAX_ENTRIES {
            return;
        }
        match kinds::of(key, value) {
            Kind::Unwanted => {}
            Kind::Seed => drop(self.seeds.insert(key.to_owned(), value.to_owned())),
            Kind::Label(is_plain) => {
                let label = if is_plain && !is_path {
                    value.to_owned()
                } else {
                    format!("#{:016x}", xxh3_64(value.as_bytes()))
                };
                self.labels.insert(key.to_owned(), label);
            }
            Kind::Plain if !is_path => drop(self.shown.insert(key.to_owned(), value.to_owned())),
            Kind::Plain | Kind::Hidden => {
                let (rest, seeds) = kinds::without_seeds(value);
                for (kind, number) in seeds {
                    self.seeds.entry(kind).or_insert(number);
                }
                self.hide(kinds::shown_key(key), rest.as_bytes());
            }
        }
    }

    /// For what only has to be the same, or not.
    pub fn hide(&mut self, key: &str, content: &[u8]) {
        self.hidden.insert(key.to_owned(), format!("{:016x}", xxh3_64(content)));
    }

    /// Of a run of our trainer.
    pub fn of_config(config: &RunConfig) -> Self {
        let sizes = config.phases.within(config.total_steps).iter().map(|phase| phase.size);
        let peak = config.learning_rate.peak();
        // A fine-tuning may count its rate in another way than its recipe does.
        let (rate_key, rate) = match RecipeName::from_str(&config.recipe, true).ok().filter(|_| config.init.is_none()) {
            Some(name) => {
                ("base_learning_rate", peak * Recipe::named(name).reference_batch as f64 / config.batch_size as f64)
            }
            None => ("peak_learning_rate", peak),
        };
        let mut all = Self::of_json(&json!({
            "seed": config.seed,
            "recipe": config.recipe,
            "model": config.model.to_string(),
            "epochs": config.epoch(config.total_steps),
            "batch_size": config.batch_size,
            "sizes": Vec::from_iter(sizes),
            rate_key: rate,
            "lr_schedule": json!(config.learning_rate)["schedule"],
            "optimizer": config.optimizer,
            "momentum": config.momentum,
            "nesterov": config.nesterov,
            "weight_decay": config.weight_decay,
            "label_smoothing": config.label_smoothing,
            "batch_norm_decay": config.batch_norm_decay,
            "augmentation": config.augmentation,
        }));
        let mut rest = RunConfig { seed: 0, ..config.clone() };
        if rest.data.val_split.is_some() {
            // The seed chooses the images that are held out, so only their folder can be compared.
            rest.data.fingerprint.clear();
        } else if let DataSource::Path(path) = &mut rest.data.source {
            // The fingerprint stands for the images, wherever each host keeps them.
            path.clear();
        }
        all.hide("settings", format!("{rest:?}").as_bytes());
        all
    }

    /// For a label that several runs have in common, and that therefore is no run's name.
    pub fn take_for_setting(&mut self, key: &str) {
        if let Some(value) = self.labels.get(key).cloned() {
            if value.starts_with('#') { &mut self.hidden } else { &mut self.shown }.insert(key.to_owned(), value);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.shown.is_empty() && self.hidden.is_empty() && self.seeds.is_empty()
    }

    pub fn has_fold(&self) -> bool {
        self.seeds.keys().any(|key| !key.to_lowercase().contains("seed") && !key.contains("random"))
    }

    /// A damaged file counts as none, since a run can be named by its folder.
    pub fn read(storage: &dyn Storage, evaluation: &EvalNames) -> Result<Option<Self>> {
        Ok(storage.read(&evaluation.hyperparameters(), MAX_JSON_BYTES)?.and_then(|bytes| parse_versioned(&bytes).ok()))
    }

    pub fn write(&self, storage: &dyn Storage, evaluation: &EvalNames) -> Result<()> {
        storage.publish(&evaluation.hyperparameters(), &serde_json::to_vec(&versioned(self))?)
    }
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().map(kinds::short_number).unwrap_or_default(),
        Value::Array(items) => Vec::from_iter(items.iter().map(text_of)).join(","),
        other => other.to_string(),
    }
}

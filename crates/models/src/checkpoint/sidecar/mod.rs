//! What timm's and Hugging Face's JSON files beside a checkpoint say about it.

pub mod processor;
pub mod timm;
pub mod values;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::json::{Document, with_whole_numbers};
use dawnwatch_core::config::{ImageSize, Preprocessing, text};
use dawnwatch_core::run::basis::Topic;
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::architecture;
use super::files::folder_of;
use super::naming::pytorch::Strides;
use super::recipe::{NetworkRecipe, entries};
use processor::Processor;

pub const CONFIG: &str = "config.json";
pub const PREPROCESSOR: &str = "preprocessor_config.json";
/// A processor of several parts keeps its image processor in this file, which transformers prefers.
pub const PROCESSOR: &str = "processor_config.json";
/// The key by which an export of ours says that it has a library's own keys too.
pub const BUILT_BY: &str = "built_by";
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sidecar {
    /// The preprocessing, and the name of the file that gave it.
    pub preprocessing: Option<(Preprocessing, &'static str)>,
    /// The parts of it that are only timm's defaults, in a file that timm did not write, or that our export assumed.
    pub unstated: Vec<Topic>,
    /// Whether the model is one of transformers'. Its pipelines, and the loaders of `datasets`, turn photographs upright.
    pub is_of_transformers: bool,
    /// If the preprocessing is a Hugging Face processor's: whether we know its type.
    pub is_known_processor: Option<bool>,
    pub image_size: Option<ImageSize>,
    /// If it names a library's network.
    pub architecture: Option<String>,
    /// How that library builds it.
    pub recipe: Option<NetworkRecipe>,
    /// If the checkpoint is an adapter: the folder of the model that has the rest of its weights.
    pub base_model: Option<PathBuf>,
    pub classes: Option<Vec<String>>,
    /// transformers says so of any model whose targets were floats.
    pub is_called_multi_label: bool,
    /// Only in our own exports.
    pub run_id: Option<String>,
    pub strides: Strides,
    /// A way in which the network differs from a ResNet of the same tensors.
    pub unsupported_feature: Option<String>,
}

/// `Null` if the file is not there.
pub fn read_json(storage: &dyn Storage, name: &str) -> Result<Value> {
    read_json_with_log(storage, name, None)
}

/// As [`read_json`], but of the list at `log_key` only the last entries are kept.
pub fn read_json_with_log(storage: &dyn Storage, name: &str, log_key: Option<&str>) -> Result<Value> {
    read_as_written(storage, name, log_key).map(with_whole_numbers)
}

/// For a file that goes back to the library that wrote it.
pub fn read_config(storage: &dyn Storage, name: &str) -> Result<Value> {
    read_as_written(storage, name, None)
}

fn read_as_written(storage: &dyn Storage, name: &str, log_key: Option<&str>) -> Result<Value> {
    let Some(bytes) = storage.read(name, MAX_BYTES)? else { return Ok(Value::Null) };
    let place = storage.locate(name);
    let text = text::decode_file(&bytes, &place);
    drop(bytes);
    let document = Document::parse_as_written(&text, log_key)
        .with_context(|| format!("{place} is not valid JSON (repair it, or move it away)"))?;
    if let Some(key) = document.oversized_key {
        log::warn!("`{key}` in {place} is too large to be a setting, and is left unread");
    }
    Ok(document.value)
}

/// From `folder` if the file is there, or else from the top of `storage`.
fn read_nearest_config(storage: &dyn Storage, folder: &str) -> Result<Value> {
    let json = read_config(storage, &format!("{folder}{CONFIG}"))?;
    if json.is_null() && !folder.is_empty() { read_config(storage, CONFIG) } else { Ok(json) }
}

/// The image processor's keys, or `Null`, and the name of their file. It looks where [`read_nearest_config`] does.
fn read_processor(storage: &dyn Storage, folder: &str) -> Result<(Value, &'static str)> {
    let nested = read_json(storage, &format!("{folder}{PROCESSOR}"))?.get_mut("image_processor").map(Value::take);
    if let Some(keys) = nested.filter(Value::is_object) {
        return Ok((keys, PROCESSOR));
    }
    let keys = read_json(storage, &format!("{folder}{PREPROCESSOR}"))?;
    if keys.is_null() && !folder.is_empty() { read_processor(storage, "") } else { Ok((keys, PREPROCESSOR)) }
}

impl Sidecar {
    /// From `folder`, which is empty or ends in `/`, or else from the top of `storage`.
    /// With `network_only`, the preprocessing and the image size are left unread.
    pub fn read(storage: &dyn Storage, folder: &str, network_only: bool) -> Result<Self> {
        Self::read_with(&read_nearest_config(storage, folder)?, storage, folder, network_only)
    }

    /// As [`Self::read`], where the network's `config` is from elsewhere.
    pub fn read_with(config: &Value, storage: &dyn Storage, folder: &str, network_only: bool) -> Result<Self> {
        if network_only {
            return Ok(Self::of_network(config));
        }
        let (preprocessor, file) = read_processor(storage, folder)?;
        Self::parse(config, &preprocessor, file)
            .with_context(|| format!("cannot follow the JSON configuration in {}", storage.locate(folder)))
    }

    /// The configuration inside the checkpoint `name`, or else the one beside it.
    pub fn of(storage: &dyn Storage, name: &str, network_only: bool) -> Result<Self> {
        let Some(json) = super::embedded::config(storage, name)? else {
            return Self::read(storage, folder_of(name), network_only);
        };
        Self::parse_embedded(&json)
            .with_context(|| format!("cannot follow the configuration in {}", storage.locate(name)))
    }

    fn parse_embedded(json: &str) -> Result<Self> {
        let mut sidecar = Self::parse(&Document::parse_as_written(json, None)?.value, &Value::Null, PREPROCESSOR)?;
        if let Some((_, origin)) = &mut sidecar.preprocessing {
            *origin = "the model file";
        }
        Ok(sidecar)
    }

    fn parse(as_written: &Value, preprocessor: &Value, processor_file: &'static str) -> Result<Self> {
        let (mut sidecar, config) = (Self::of_network(as_written), &with_whole_numbers(as_written.clone()));
        let data_config = &preprocessor["data_config"];
        let timm_keys = [data_config, &config["pretrained_cfg"], config].into_iter().find(|keys| timm::has_keys(keys));
        if is_our_export(config) {
            sidecar.preprocessing = our_preprocessing(config)?.map(|preprocessing| (preprocessing, CONFIG));
            sidecar.image_size = values::image_size(&config["image_size"])?;
            sidecar.unstated = serde_json::from_value::<Option<_>>(config["assumed"].clone())?.unwrap_or_default();
        } else if preprocessor.is_object() && data_config.is_null() {
            let processor = Processor::parse(preprocessor, config).context(processor_file)?;
            sidecar.preprocessing = Some((processor.preprocessing, processor_file));
            sidecar.is_known_processor = Some(processor.is_of_known_type);
            sidecar.image_size = Some(processor.image_size);
        } else if let Some(keys) = timm_keys {
            let file = if data_config.is_null() { CONFIG } else { processor_file };
            // Early files of timm's have the keys at the top, beside this one.
            if std::ptr::eq(keys, config) && !config["architecture"].is_string() {
                sidecar.unstated = timm::unstated(keys);
            }
            sidecar.image_size = timm::image_size(keys).context(file)?;
            sidecar.preprocessing = Some((timm::preprocessing(keys).context(file)?, file));
        }
        Ok(sidecar)
    }

    fn of_network(as_written: &Value) -> Self {
        let config = &with_whole_numbers(as_written.clone());
        Self {
            architecture: library_name(config).or(config["model_type"].as_str()).map(String::from),
            recipe: recipe(as_written),
            is_of_transformers: config["model_type"].is_string() && !is_our_export(config),
            // A binary classifier with one logit has one name, which does not say what its other class is.
            classes: class_names(config).filter(|names| names.len() > 1),
            is_called_multi_label: config["problem_type"] == "multi_label_classification",
            run_id: if is_our_export(config) { config["run_id"].as_str().map(String::from) } else { None },
            strides: Strides {
                in_first_stage: config["downsample_in_first_stage"] == true,
                before_bottleneck: config["downsample_in_bottleneck"] == true,
            },
            unsupported_feature: unsupported_feature(config),
            ..Self::default()
        }
    }
}

fn is_our_export(config: &Value) -> bool {
    ["format_version", "run_id", "preprocessing"].iter().all(|key| config.get(key).is_some())
        && config["run_id"].is_string()
}

/// Our own networks' exports have timm's keys, but names of their own.
fn is_of_a_library(config: &Value) -> bool {
    !is_our_export(config) || config[BUILT_BY].is_string()
}

/// `None` if the trainer prepared its images itself.
fn our_preprocessing(config: &Value) -> Result<Option<Preprocessing>> {
    ensure!(config["format_version"] == 1, "it has a later format version; upgrade dawnwatch");
    let preprocessing = serde_json::from_value::<Option<Preprocessing>>(config["preprocessing"].clone()).ok();
    let preprocessing = preprocessing.filter(|known| known.as_ref().is_none_or(Preprocessing::is_sound));
    preprocessing.context("its `preprocessing` is not valid; export the model again")
}

/// Hugging Face's `id2label`, or else timm's `label_names`. Either is a table by label, or a list.
fn class_names(config: &Value) -> Option<Vec<String>> {
    let name = |label: &Value| label.as_str().map(String::from);
    if let Some(names) = config["classes"].as_array().filter(|_| is_our_export(config)) {
        return names.iter().map(name).collect();
    }
    // transformers' wrapper keeps the old names when it gives a model of timm's a new head.
    let count = config["label_names"].as_array().map(|names| names.len() as u64);
    if config["model_type"] == "timm_wrapper" && count.is_some() && count != config["num_classes"].as_u64() {
        return None;
    }
    match config.get("id2label").filter(|names| !names.is_null()).unwrap_or(&config["label_names"]) {
        Value::Object(by_id) => (0..by_id.len()).map(|id| name(by_id.get(&id.to_string())?)).collect(),
        list => list.as_array()?.iter().map(name).collect(),
    }
}

/// The name that timm built the network from.
fn library_name(config: &Value) -> Option<&str> {
    let is_timms = config["pretrained_cfg"].is_object() || config["model_type"] == "timm_wrapper";
    config["architecture"].as_str().filter(|_| is_timms && is_of_a_library(config))
}

fn recipe(config: &Value) -> Option<NetworkRecipe> {
    if config["model_type"].is_string() && is_of_a_library(config) {
        return Some(NetworkRecipe::HuggingFace { config: config.clone() });
    }
    NetworkRecipe::timm(
        library_name(config)?,
        [("global_pool", &config["global_pool"])].into_iter().chain(entries(&config["model_args"])),
    )
}

fn unsupported_feature(config: &Value) -> Option<String> {
    let activation = config["hidden_act"].as_str().filter(|&name| name != "relu");
    let by_name = match library_name(config) {
        Some(name) => architecture::unsupported_name(name),
        None => config["architecture"].as_str().and_then(architecture::unsupported_free_name),
    };
    let pooling = serde_json::json!({"global_pool": config["global_pool"]});
    by_name
        .or(activation.map(|name| format!("the activation {name}")))
        .or(architecture::unsupported_option(&config["model_args"]))
        .or(architecture::unsupported_option(&pooling))
}

#[cfg(test)]
mod tests {
    use dawnwatch_core::config::Framing;
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const TIMM: &str =
        r#"{"pretrained_cfg":{"input_size":[3,160,160],"crop_pct":0.95,"std":[1,1,1]},"label_names":["a"]}"#;

    #[test]
    fn each_processor_gets_its_own_framing() {
        for (keys, framing, size) in [
            (json!({"size": 224, "crop_pct": 0.875}), Framing::CentreRoundedDown { crop_pct: 0.875 }, 224),
            (json!({"size": {"shortest_edge": 384}, "crop_pct": 0.875}), Framing::Squash { crop_pct: 1.0 }, 384),
            (json!({"size": {"height": 64, "width": 64}}), Framing::Squash { crop_pct: 1.0 }, 64),
            (
                json!({"size": {"shortest_edge": 256}, "crop_size": 192}),
                Framing::CentreRoundedDown { crop_pct: 0.75 },
                192,
            ),
        ] {
            let sidecar = Sidecar::parse(&Value::Null, &keys, PREPROCESSOR).unwrap();
            assert_eq!(
                (sidecar.preprocessing.unwrap().0.framing, sidecar.image_size),
                (framing, Some(ImageSize::square(size)))
            );
        }
    }

    #[test]
    fn a_trainers_own_configuration_says_nothing() {
        assert_eq!(
            Sidecar::parse(&json!({"lr": 0.1, "input_size": "big"}), &Value::Null, PREPROCESSOR).unwrap(),
            Sidecar::default()
        );
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_configuration_is_refused_or_usable(bytes in damaged(TIMM.into())) {
            let sidecar = serde_json::from_slice(&bytes).ok().and_then(|config| Sidecar::parse(&config, &Value::Null, PREPROCESSOR).ok());
            prop_assert!(sidecar.and_then(|sidecar| sidecar.image_size).is_none_or(|size| size.shorter_side() >= 4));
        }
    }
}

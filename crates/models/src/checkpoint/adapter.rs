//! An adapter of Hugging Face's peft, such as a LoRA. It holds what was trained, and names the model that has the rest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage::{LocalDisk, Storage, local_path};
use serde_json::Value;

use super::files::folder_of;
use super::hub;
use super::location::ADAPTERS;
use super::recipe::NetworkRecipe;
use super::sidecar::{CONFIG, Sidecar, read_config};

const ADAPTER_CONFIG: &str = "adapter_config.json";
const BASE: &str = "base_model_name_or_path";

pub fn is_adapter(name: &str) -> bool {
    ADAPTERS.contains(&&name[folder_of(name).len()..])
}

/// As [`Sidecar::of`], for the adapter `name`, which may be a held copy from `run`. The base model's processor is left
/// unread, since it need not be the one that the trainer used.
pub fn sidecar(run: &dyn Storage, storage: &dyn Storage, name: &str, network_only: bool) -> Result<Sidecar> {
    let folder = folder_of(name);
    let config_name = format!("{folder}{ADAPTER_CONFIG}");
    let mut adapter = read_config(storage, &config_name)?;
    let place = run.locate(&config_name);
    ensure!(adapter.is_object(), "{place} is missing, and only it names the adapter's base model");
    let base = base_folder(&adapter, local_path(run, name));
    let base = base.with_context(|| format!("cannot find the base model of {place}"))?;
    // The stored description holds wherever the base model is moved to.
    adapter[BASE] = Value::Null;

    let own = read_config(storage, &format!("{folder}{CONFIG}"))?;
    let has_own = own["model_type"].is_string();
    let mut config = if has_own { own } else { read_config(&LocalDisk::new(&base), CONFIG)? };
    // transformers takes a model of timm's for its own wrapper.
    if config["model_type"].is_null() && config["pretrained_cfg"].is_object() {
        config["model_type"] = "timm_wrapper".into();
    }
    ensure!(config["model_type"].is_string(), "the {CONFIG} in {} is not one of transformers'", base.display());
    let sidecar = Sidecar::read_with(&config, storage, folder, network_only)?;
    let has_new_head = adapter["modules_to_save"].as_array().is_some_and(|modules| !modules.is_empty());
    Ok(Sidecar {
        classes: sidecar.classes.filter(|_| has_own || !has_new_head),
        recipe: Some(NetworkRecipe::Adapted { config, adapter }),
        base_model: Some(base),
        ..sidecar
    })
}

/// As transformers does, this takes a name for a folder if there is one, and otherwise for a model on the hub.
fn base_folder(config: &Value, checkpoint: Option<PathBuf>) -> Result<PathBuf> {
    const REMEDY: &str = "write its folder's whole path as `base_model_name_or_path`";
    let name = config[BASE].as_str().filter(|name| !name.is_empty());
    let name = name.with_context(|| format!("none is named; {REMEDY}"))?;
    // The trainer's working directory is not recorded, but is usually ours or one that holds the run.
    let checkpoint = checkpoint.and_then(|path| std::path::absolute(path).ok()).unwrap_or_default();
    let places = checkpoint.ancestors().chain([Path::new(".")]).map(|folder| folder.join(name));
    let with_model = places.filter(|folder| folder.join(CONFIG).is_file());
    let folders: BTreeSet<PathBuf> = with_model.filter_map(|folder| folder.canonicalize().ok()).collect();
    let mut folders = folders.into_iter();
    match (folders.next(), folders.next()) {
        (Some(folder), None) => Ok(folder),
        (Some(first), Some(second)) => bail!("{name} may be {} or {}; {REMEDY}", first.display(), second.display()),
        (None, _) => hub::fetch_unless_cached(name, config["revision"].as_str()).with_context(|| {
            format!("there is no model in {name}. Run dawnwatch in the folder that the training ran in, or {REMEDY}")
        }),
    }
}

//! From what a person types for one checkpoint to its file.

use std::path::Path;

use anyhow::{Result, bail};
use dawnwatch_storage::{self as storage, StorageHandle};

use super::{parts, sharded};

/// What Hugging Face calls the weights in a model's folder, in order of preference.
pub const WEIGHTS_IN_A_FOLDER: [&str; 4] = ["model.safetensors", "pytorch_model.bin", "model.onnx", "model.tflite"];
/// What peft calls an adapter's.
pub const ADAPTERS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

#[derive(Clone)]
pub struct Location {
    /// The folder that the file is in.
    pub storage: StorageHandle,
    pub name: String,
}

impl Location {
    /// Takes a file, a model's folder, or any part of a checkpoint that has several files.
    pub fn find(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let index = path.with_file_name(format!("{}.index", name.split(".data-").next().unwrap_or_default()));
        let owner = parts::owner(&name).map(|owner| path.with_file_name(owner));
        let in_folder =
            WEIGHTS_IN_A_FOLDER.iter().chain(&parts::SHARD_INDEXES).chain(&ADAPTERS).map(|name| path.join(name));
        for candidate in owner.into_iter().chain([index, path.to_owned()]).chain(in_folder) {
            // Beside a bucket's bare name there is no address for an `.index` file.
            let is_same_kind = storage::is_url(&candidate) == storage::is_url(path);
            if is_same_kind && storage::is_folder(&candidate)? == Some(false) {
                let (storage, name) = storage::open_parent(&candidate)?;
                return Ok(Self { storage, name });
            }
        }
        match storage::is_folder(path)? {
            Some(_) => match sharded::refusal_in(&*storage::open(path)?)? {
                Some(refusal) => bail!(refusal),
                None => bail!("{} is a folder without a {}; name a file in it", path.display(), WEIGHTS_IN_A_FOLDER[0]),
            },
            None => bail!("{} does not exist; check the path, or write hf:OWNER/MODEL", path.display()),
        }
    }

    pub fn path(&self) -> String {
        self.storage.locate(&self.name)
    }
}

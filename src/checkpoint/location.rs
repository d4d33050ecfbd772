//! From what a person types for one checkpoint to its file.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::storage::{LocalDisk, SharedStorage};

/// What Hugging Face calls the weights in a model's folder, in order of preference.
pub const WEIGHTS_IN_A_FOLDER: [&str; 4] = ["model.safetensors", "pytorch_model.bin", "model.onnx", "model.tflite"];

#[derive(Clone)]
pub struct Location {
    /// The folder that the file is in.
    pub storage: SharedStorage,
    pub name: String,
}

impl Location {
    /// Takes a file, a model's folder, or any part of a TensorFlow checkpoint's name.
    pub fn find(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let index = path.with_file_name(format!("{}.index", name.split(".data-").next().unwrap_or_default()));
        let mut candidates =
            [index, path.to_owned()].into_iter().chain(WEIGHTS_IN_A_FOLDER.map(|name| path.join(name)));
        let file = candidates.find(|candidate| candidate.is_file()).with_context(|| match path.is_dir() {
            true => format!("{} is a folder without a {}; name a file in it", path.display(), WEIGHTS_IN_A_FOLDER[0]),
            false => format!("{} does not exist; check the path, or write hf:OWNER/MODEL", path.display()),
        })?;
        let name = file.file_name().and_then(|name| name.to_str());
        let name = name.with_context(|| format!("the name of {} is not valid Unicode; rename it", file.display()))?;
        let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(Self { storage: Arc::new(LocalDisk::new(folder)), name: name.to_owned() })
    }

    /// The folders that may hold its run: its own, and the one that `export/best` lies in.
    pub fn homes(&self) -> [SharedStorage; 2] {
        [self.storage.clone(), Arc::new(LocalDisk::new(self.storage.locate("../..")))]
    }

    pub fn path(&self) -> String {
        self.storage.locate(&self.name)
    }
}

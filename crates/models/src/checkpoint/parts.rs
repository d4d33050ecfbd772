//! The other files that hold a checkpoint's weights.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::Result;
use dawnwatch_core::config::json::Document;
use dawnwatch_core::config::text;
use dawnwatch_core::run::watched;
use dawnwatch_formats::FormatError;
use dawnwatch_formats::onnx::Model;
use dawnwatch_storage::Storage;
use regex::Regex;

use super::files::{MAX_BYTES, folder_of};
use super::kind::Kind;

/// What Hugging Face calls the list of a sharded model's files.
pub const SHARD_INDEXES: [&str; 2] = ["model.safetensors.index.json", "pytorch_model.bin.index.json"];
pub const MAX_INDEX_BYTES: u64 = 64 << 20;

pub fn is_shard_index(name: &str) -> bool {
    name.to_lowercase().ends_with(".index.json")
}

/// The checkpoint that a file is a part of, as far as its name shows.
pub fn owner(name: &str) -> Option<String> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:\.data-\d+-of-\d+|-\d{5}-of-\d{5}(\.safetensors|\.bin))$").expect("a valid pattern")
    });
    if name.contains("-of-")
        && let Some(shard) = SHARD.captures(name)
    {
        let stem = &name[..shard.get_match().start()];
        return Some(match shard.get(1) {
            Some(extension) => format!("{stem}{}.index.json", extension.as_str()),
            None => format!("{stem}.index"),
        });
    }
    if let Some(weights) = watched::owner(name) {
        return Some(weights.to_owned());
    }
    let stem = name.strip_suffix(".onnx.data").or(name.strip_suffix(".onnx_data"))?;
    Some(format!("{stem}.onnx"))
}

/// The path of a file that `checkpoint` names, which must be in the same folder.
pub fn beside(checkpoint: &str, part: &str) -> Result<String, FormatError> {
    if part.contains(['/', '\\', ':']) || ["", ".", ".."].contains(&part) {
        return Err(FormatError::Unsuitable(format!("its weights are in `{part}`; save them in its own folder")));
    }
    Ok(format!("{}{part}", folder_of(checkpoint)))
}

/// The paths of the files that the index `name` lists.
pub fn shards(name: &str, index: &[u8]) -> Result<Vec<String>, FormatError> {
    let index = Document::parse(&text::decode(index))
        .map_err(|error| FormatError::Damaged(format!("it is cut short, or not JSON ({error})")))?;
    let by_tensor = index.value["weight_map"].as_object();
    let by_tensor = by_tensor.ok_or_else(|| FormatError::unsuitable("it has no `weight_map` that names its shards"))?;
    let files: BTreeSet<&str> = by_tensor.values().filter_map(|file| file.as_str()).collect();
    files.into_iter().map(|file| beside(name, file)).collect()
}

/// The paths of the parts that a checkpoint names itself. A renamed ONNX file still names its old external data.
pub fn named_by(storage: &dyn Storage, name: &str) -> Result<Vec<String>> {
    let read = |limit| storage.read_range(name, 0, limit).map(Option::unwrap_or_default);
    if is_shard_index(name) {
        return Ok(shards(name, &read(MAX_INDEX_BYTES)?).unwrap_or_default());
    }
    if Kind::of(name) != Kind::Onnx {
        return Ok(Vec::new());
    }
    let model = Model::read(read(MAX_BYTES)?).unwrap_or_default();
    Ok(model.external_files().into_iter().filter_map(|part| beside(name, part).ok()).collect())
}

//! The other files that hold a checkpoint's weights.

use std::sync::LazyLock;

use anyhow::Result;
use dawnwatch_formats::onnx::Outline;
use dawnwatch_storage::Storage;
use regex::Regex;

use super::{Kind, MAX_BYTES, folder_of};

/// The checkpoint that a file is a part of, as far as its name shows.
pub fn owner(name: &str) -> Option<String> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\.data-\d+-of-\d+$").expect("a valid pattern"));
    if let Some(shard) = SHARD.find(name) {
        return Some(format!("{}.index", &name[..shard.start()]));
    }
    let stem = name.strip_suffix(".onnx.data").or(name.strip_suffix(".onnx_data"))?;
    Some(format!("{stem}.onnx"))
}

/// The path of a file that `checkpoint` names. `None` unless it is in the same folder.
pub fn beside(checkpoint: &str, part: &str) -> Option<String> {
    let is_plain_name = !part.contains(['/', '\\', ':']) && !["", ".", ".."].contains(&part);
    is_plain_name.then(|| format!("{}{part}", folder_of(checkpoint)))
}

/// The paths of the parts that a checkpoint names itself. A renamed ONNX file still names its old external data.
pub fn named_by(storage: &dyn Storage, name: &str) -> Result<Vec<String>> {
    if Kind::of(name) != Kind::Onnx {
        return Ok(Vec::new());
    }
    let bytes = storage.read_range(name, 0, MAX_BYTES)?.unwrap_or_default();
    let outline = Outline::read(&bytes).unwrap_or_default();
    Ok(outline.external_files().into_iter().filter_map(|part| beside(name, part)).collect())
}

//! Checkpoints that each rank of a distributed trainer writes a share of. We name them, and read none.

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};

/// A checkpoint's folder has few others in it.
const MAX_FOLDERS: usize = 8;

/// As [`refusal`], for a checkpoint's folder. Trainers put the shares there, or in a folder within it.
pub fn refusal_in(storage: &dyn Storage) -> Result<Option<String>> {
    let entries = storage.list("")?.unwrap_or_default();
    let mut folders = entries.iter().filter(|entry| entry.is_folder).take(MAX_FOLDERS);
    let within = |folder: &Entry| refusal(storage, &folder.name, &storage.list(&folder.name).ok()??);
    Ok(refusal(storage, "", &entries).or_else(|| folders.find_map(within)))
}

/// If `entries`, which `folder` holds, are such shares: their format, and how to make one file of them.
pub fn refusal(storage: &dyn Storage, folder: &str, entries: &[Entry]) -> Option<String> {
    let has = |is_share: fn(&str) -> bool| entries.iter().any(|entry| is_share(&entry.name));
    let place = storage.locate(folder);
    let place = place.trim_end_matches('/');
    let (format, remedy) = if has(|name| name.ends_with(".distcp")) {
        let command = format!("python -m torch.distributed.checkpoint.format_utils dcp_to_torch {place} whole.pt");
        ("torch.distributed.checkpoint (.distcp)", format!("Join it with `{command}`, and give --checkpoint whole.pt"))
    } else if has(|name| name.contains("mp_rank_") && name.ends_with("_model_states.pt")) {
        let (parent, tag) = place.rsplit_once('/').unwrap_or((".", place));
        let command = format!("python {parent}/zero_to_fp32.py {parent} whole --tag {tag}");
        ("DeepSpeed", format!("Join it with `{command}`, and give --checkpoint whole"))
    } else if has(|name| name.starts_with("pytorch_model_fsdp") && name.contains("_rank")) {
        ("FSDP", "Have the trainer save with the state dict type FULL_STATE_DICT".to_owned())
    } else {
        return None;
    };
    Some(format!("{place} is a sharded checkpoint of {format}, which dawnwatch does not read. {remedy}"))
}

//! Leaving the trainer room on a disk. It needs that for its next checkpoint more than we need a copy of anything.

use std::path::Path;

use anyhow::{Result, ensure};

const RESERVE_BYTES: u64 = 1 << 30;
const RESERVE_CHECKPOINTS: u64 = 4;

#[cfg(unix)]
fn free_bytes(folder: &Path) -> Option<u64> {
    let system = rustix::fs::statvfs(folder).ok()?;
    Some(system.f_bavail.saturating_mul(system.f_frsize))
}

#[cfg(not(unix))]
fn free_bytes(_folder: &Path) -> Option<u64> {
    None
}

/// Fails unless the folder's disk has room for `bytes`, and then for a few checkpoints of the size given.
pub fn ensure_room(folder: &Path, bytes: u64, checkpoint_bytes: u64) -> Result<()> {
    let needed =
        checkpoint_bytes.saturating_mul(RESERVE_CHECKPOINTS).saturating_add(RESERVE_BYTES).saturating_add(bytes);
    ensure!(free_bytes(folder).is_none_or(|free| free >= needed), "the disk of {} is nearly full", folder.display());
    Ok(())
}

//! Checkpoints and runs that we know and do not read. Naming them is of more use than waiting for others.

use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::units::WallTime;
use dawnwatch_models::checkpoint::sharded;
use dawnwatch_storage::Storage;

use crate::search::Walk;
use crate::trainers::ultralytics;

/// As far down as `lightning_logs/version_0/checkpoints/NAME.ckpt/checkpoint`.
const MAX_DEPTH: usize = 5;

pub struct Unread {
    /// What it is, and what to do.
    pub refusal: String,
    /// If it is in shards: how long ago the last was written. A whole file may still follow.
    pub shards_age: Option<Duration>,
}

/// The first that is in or below the directory.
pub fn find(storage: &dyn Storage) -> Result<Option<Unread>> {
    let (mut found, mut walk) = (None, Walk::new(MAX_DEPTH));
    while let Some((folder, _)) = walk.next().filter(|_| found.is_none()) {
        let (folder, entries) = (&folder, &walk.list(storage, &folder)?);
        if let Some(refusal) = sharded::refusal(storage, folder, entries) {
            let shards_age = entries.iter().map(|entry| WallTime::from(entry.modified).elapsed()).min();
            found =
                Some(Unread { refusal: format!("{refusal}. Or start the training with `dawnwatch run`"), shards_age });
        } else if ultralytics::is_run(storage, folder, entries) {
            let refusal = format!(
                "{} is a run of Ultralytics, which dawnwatch does not read. Start the training with `dawnwatch run`",
                storage.locate(folder)
            );
            found = Some(Unread { refusal, shards_age: None });
        }
        walk.enter(folder, entries.clone());
    }
    Ok(found)
}

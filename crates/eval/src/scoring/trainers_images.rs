//! The trainer's own validation set as the run goes on. Each checkpoint names the snapshot of its size.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_data::snapshot::TrainersSet;

pub struct SetSource {
    /// Where to look for snapshots, before the cache.
    pub place: Option<PathBuf>,
    /// Whether the logits are the trainer's too, so that no snapshot is needed.
    pub takes_logits: bool,
}

pub struct TrainersImages {
    pub source: SetSource,
    pub current: Arc<TrainersSet>,
}

impl TrainersImages {
    pub fn open(set: &ValidationSet, source: SetSource) -> Self {
        Self { current: Arc::new(TrainersSet::open(set, source.place.as_deref())), source }
    }

    pub fn turn_to(&mut self, set: Option<&ValidationSet>) -> Result<()> {
        let set = set.context("it names no validation set, though the run's first checkpoint does; give --data_dir")?;
        ensure!(
            set.id == self.current.set.id,
            "it was validated on other images than the run's first checkpoint; score it with --checkpoint"
        );
        if *set != self.current.set {
            self.current = Arc::new(TrainersSet::open(set, self.source.place.as_deref()));
        }
        Ok(())
    }
}

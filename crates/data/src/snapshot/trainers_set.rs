//! A trainer's own validation set at one size. Rows from its own logits need no snapshot, so that may be missing.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_core::config::cached_folder;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_metrics::Problem;
use xxhash_rust::xxh3::Xxh3;

use super::reader::Snapshot;
use super::store::SNAPSHOTS;
use crate::images::{Example, Images, ReadError};
use crate::thumbnail::as_picture;

pub struct TrainersSet {
    pub set: ValidationSet,
    snapshot: Result<Snapshot>,
}

fn find(set: &ValidationSet, place: Option<&Path>) -> Result<Snapshot> {
    let Some(id) = &set.snapshot else {
        let cause = set.no_snapshot_because.as_deref().unwrap_or("none was made");
        bail!("its validation images have no snapshot ({cause}). Give --data_dir, with the flags that prepare them");
    };
    let cached = cached_folder(SNAPSHOTS, id)?;
    let given = place.into_iter().flat_map(|place| [place.join(id), place.with_file_name(id)]);
    let folder = given.chain([cached.clone()]).find(|folder| folder.is_dir()).with_context(|| {
        format!(
            "the snapshot {} is not there. Copy that folder from the machine that trained, or give --data_dir its copy",
            cached.display()
        )
    })?;
    let snapshot = Snapshot::open(&folder)?;
    ensure!(snapshot.labels().len() == set.images, "{} is another snapshot; delete it", folder.display());
    Ok(snapshot)
}

impl TrainersSet {
    /// The snapshot is looked for in or beside `place`, and then in the cache.
    pub fn open(set: &ValidationSet, place: Option<&Path>) -> Self {
        Self { set: set.clone(), snapshot: find(set, place) }
    }

    pub fn snapshot(&self) -> Result<&Snapshot> {
        self.snapshot.as_ref().map_err(|error| anyhow!("{error:#}"))
    }
}

impl Images for TrainersSet {
    fn len(&self) -> usize {
        self.set.images
    }

    fn name(&self, index: usize) -> String {
        let names = self.snapshot.as_ref().ok().and_then(Snapshot::names);
        names.map_or_else(|| index.to_string(), |names| names[index].clone())
    }

    fn problem(&self) -> Problem {
        self.set.problem
    }

    fn classes_of(&self, index: usize) -> Option<&[usize]> {
        let snapshot = self.snapshot.as_ref().ok().filter(|_| !self.set.problem.is_single_label())?;
        Some(snapshot.labels()[index].classes())
    }

    /// Only for people to look at.
    fn read(&self, index: usize, _exif_transpose: bool) -> Result<Example, ReadError> {
        let snapshot = self.snapshot()?;
        let image = as_picture(&snapshot.read(index)?, snapshot.shape());
        Ok(Example { image, label: snapshot.labels()[index].classes().first().copied().unwrap_or(0) })
    }

    fn hash_contents(&self, hash: &mut Xxh3, _thorough: bool) -> Result<()> {
        hash.update(self.set.id.as_bytes());
        Ok(())
    }
}

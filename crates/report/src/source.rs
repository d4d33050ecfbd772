//! Where a run's scores are, for what is read only if it is needed.

use std::sync::Arc;

use dawnwatch_core::run::conditions::DataId;
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_core::run::logits::StoredLogits;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::Score;
use dawnwatch_storage::StorageHandle;

use super::point::Point;

#[derive(Clone)]
pub struct Source {
    pub storage: StorageHandle,
    pub names: EvalNames,
    pub image_place: Option<Arc<ImagePlace>>,
}

/// Two runs that have the same one were scored on the same images.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageSet {
    pub data: DataId,
    pub unnamed_snapshot: Option<String>,
    pub count: u64,
}

impl Source {
    /// In the order of the images' names, since each trainer lists them in its own. A comparison can do without them,
    /// so a failure is only logged.
    pub fn logits(&self, point: &Point) -> Option<StoredLogits> {
        let step = point.step.filter(|_| point.logits.is_some())?;
        let read = || match Score::read(&*self.storage, &self.names, step)? {
            Some(score) => StoredLogits::read(&*self.storage, &score),
            None => Ok(None),
        };
        let StoredLogits { answers, images } = read().inspect_err(|error| log::warn!("{error:#}")).ok()??;
        let mut rows = Vec::from_iter(0..images.len());
        rows.sort_by_key(|&row| &images[row]);
        Some(StoredLogits {
            answers: answers.of_rows(&rows),
            images: rows.iter().map(|&row| images[row].clone()).collect(),
        })
    }
}

//! Finding a run's validation images again, to show some of them.

use std::collections::HashMap;
use std::sync::Arc;

use dawnwatch_core::config::DataSource;
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_data::snapshot::TrainersSet;
use dawnwatch_data::{DataSet, FolderRule, Purpose, Request, SharedImages, thumbnail};
use dawnwatch_runs::flags::DataSettings;
use dawnwatch_runs::trainers::dawnwatch::images::OwnImages;
use dawnwatch_storage::is_url;

use super::run::Run;

pub struct Pictures {
    images: SharedImages,
    by_name: HashMap<String, usize>,
}

fn open(source: &DataSource, own_run: Option<RunFile>) -> Option<DataSet> {
    if let Some(run) = &own_run {
        let settings = DataSettings { source: Some(source.clone()), ..DataSettings::default() };
        return OwnImages { run, settings: &settings }.validation().ok();
    }
    let request = Request {
        source,
        purpose: Purpose::Scoring,
        classes: None,
        folder_rule: FolderRule::Unknown,
        may_split_labels: true,
        class_count: None,
        val_split: None,
        seed: 0,
        memory_bytes: 0,
    };
    DataSet::open(&request).ok()
}

impl Pictures {
    /// `None` if they are not on this machine. A page is not worth a download.
    pub fn of(run: &Run) -> Option<Self> {
        let source = run.source.as_ref()?;
        let images: SharedImages = match &**source.image_place.as_ref()? {
            ImagePlace::TrainersSet { set, .. } => Arc::new(TrainersSet::open(set, None)),
            ImagePlace::Data { source: DataSource::Path(path) } if is_url(path) => return None,
            ImagePlace::Data { source: data } => {
                open(data, RunFile::read_if_ours(&*source.storage).ok()?)?.validation?
            }
        };
        // A number is no name, and means the same image only in a set of the same size.
        let tally = &run.details.as_ref()?.score.tally;
        let is_whole = images.len() as u64 == tally.images + tally.bad_images;
        let named = (0..images.len()).map(|index| (images.name(index), index));
        let by_name = named.filter(|(name, _)| is_whole || name.parse::<usize>().is_err()).collect();
        Some(Self { images, by_name })
    }

    /// `name` is as in a predictions file.
    pub fn thumbnail(&self, name: &str) -> Option<String> {
        thumbnail(&*self.images, *self.by_name.get(name)?)
    }
}

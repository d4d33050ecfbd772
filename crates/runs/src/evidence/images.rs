//! Opening the validation images of another trainer's checkpoint, and what they tell.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dawnwatch_core::config::{DataSource, Framing, ImageSize};
use dawnwatch_data::{
    ClassList, DataSet, FolderRule, Format, Images, Purpose, ReadError, Request, Role, evenly_spaced_indices,
};

use crate::trainers::interface::Trainer;

/// Trainers' default output folders are up to three below their working directory.
const MAX_LEVELS_UP: usize = 5;
/// Nobody crops images of this size or less for validation.
const LARGEST_WHOLE_SIDE: usize = 64;
const IMAGES_MEASURED: usize = 64;

/// Which images to open, and how to label them.
#[derive(Clone, Debug, PartialEq)]
pub struct DataRequest {
    pub place: DataPlace,
    /// The first of these folders that is there is the validation split.
    pub splits: Vec<String>,
    pub classes: Option<ClassList>,
    /// The path of a file that lists the classes, as the trainer was given it.
    pub class_map: Option<String>,
    pub folder_rule: FolderRule,
    pub may_split_labels: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DataPlace {
    Given(DataSource),
    /// As the trainer was given it.
    Recorded(String),
}

impl DataPlace {
    fn role(&self) -> Option<Role> {
        match self {
            Self::Given(DataSource::Path(path)) => Role::of_folder(path),
            Self::Given(_) => None,
            Self::Recorded(path) => Role::of_part(Path::new(path)),
        }
    }
}

pub struct ImageFacts {
    /// What was opened.
    pub source: DataSource,
    pub description: String,
    pub format: Format,
    pub classes: Vec<String>,
    /// Where the class map is, if it could be followed.
    pub class_map: Option<String>,
    /// Whether training images lie beside them.
    pub has_training_part: bool,
    /// Whether the data, the trainer or a name calls them validation or test images.
    pub is_called_validation: bool,
    /// Why the trainer may have read other images from the folder than these, and the remedy.
    pub ambiguity: Option<String>,
    pub sizes: ImageSizes,
}

/// What a sample of the validation images has in common.
#[derive(Clone, Copy, Default)]
pub struct ImageSizes {
    /// If all have one size.
    pub common_size: Option<ImageSize>,
    /// The largest of their shorter sides, if all are small.
    pub small_side: Option<usize>,
}

impl ImageSizes {
    /// Whether a filter is applied to them on the way to this size.
    pub fn are_resized(self, size: ImageSize, framing: Framing) -> bool {
        self.common_size != Some(size) || framing.crop_pct(size) != 1.0
    }

    fn measure(images: &dyn Images) -> Result<Self> {
        let mut sizes = Vec::new();
        for index in evenly_spaced_indices(images.len(), IMAGES_MEASURED) {
            let (width, height) = match images.read(index, false) {
                Ok(example) => (example.image.width() as usize, example.image.height() as usize),
                Err(ReadError::BadImage { .. }) => continue,
                Err(ReadError::Failed(error)) => return Err(error),
            };
            sizes.push([height, width]);
            let is_large = |size: &[usize; 2]| size.iter().any(|&side| side > LARGEST_WHOLE_SIDE);
            if sizes[0] != [height, width] && sizes.iter().any(is_large) {
                return Ok(Self::default());
            }
        }
        let common_size = sizes.first().filter(|first| sizes.iter().all(|size| size == *first));
        let are_small = sizes.as_flattened().iter().all(|&side| side <= LARGEST_WHOLE_SIDE);
        let is_usable = |&side: &usize| ImageSize::checked(side, side).is_some();
        Ok(Self {
            common_size: common_size.and_then(|&[height, width]| ImageSize::checked(height, width)),
            small_side: sizes
                .iter()
                .map(|&[height, width]| width.min(height))
                .max()
                .filter(|_| are_small)
                .filter(is_usable),
        })
    }
}

/// A relative path was meant for the trainer's working directory, which is most likely above its run.
pub fn locate(run_folder: Option<&Path>, recorded: &str) -> Option<PathBuf> {
    let run_folder = run_folder.and_then(|folder| folder.canonicalize().ok()).unwrap_or_default();
    let places = run_folder.ancestors().take(MAX_LEVELS_UP).chain([Path::new(".")]);
    places.map(|place| place.join(recorded)).find_map(|path| path.canonicalize().ok())
}

pub struct ImageReader {
    pub trainer: &'static dyn Trainer,
    /// The run's folder, unless it is in a bucket.
    pub run_folder: Option<PathBuf>,
    pub cache_bytes: usize,
}

impl ImageReader {
    pub fn open(&self, request: &DataRequest) -> Result<(DataSet, ImageFacts)> {
        match &request.place {
            DataPlace::Given(source) => self.open_at(source, request),
            DataPlace::Recorded(path) => {
                let found = self.locate(path);
                let found = found.with_context(|| format!("the run's data, {path}, is not there; give --data_dir"))?;
                self.open_at(&DataSource::Path(found), request)
                    .context("cannot use the data that the run names (for other data, give --data_dir)")
            }
        }
    }

    fn locate(&self, recorded: &str) -> Option<PathBuf> {
        locate(self.run_folder.as_deref(), recorded)
    }

    fn open_at(&self, source: &DataSource, request: &DataRequest) -> Result<(DataSet, ImageFacts)> {
        let root = if let DataSource::Path(root) = source { Some(root) } else { None };
        let split = root.and_then(|root| request.splits.iter().map(|name| root.join(name)).find(|path| path.is_dir()));
        let class_map = request.class_map.as_ref().and_then(|path| self.class_map(path, split.as_ref().or(root)));
        let is_trainers_split = split.is_some();
        let opened = split.map_or_else(|| source.clone(), DataSource::Path);
        let data = DataSet::open(&Request {
            source: &opened,
            purpose: Purpose::Scoring,
            classes: request.classes.as_ref().or(class_map.as_ref()),
            folder_rule: match request.folder_rule {
                FolderRule::Timm if class_map.is_some() => FolderRule::TimmWithClassMap,
                rule => rule,
            },
            may_split_labels: request.may_split_labels,
            class_count: None,
            val_split: None,
            seed: 0,
            memory_bytes: self.cache_bytes,
        })?;
        let has_class_called_train = !is_trainers_split
            && data.format == Format::BareFolder
            && data.classes.iter().any(|class| class == "train");
        let role = data.role.or_else(|| request.place.role());
        let facts = ImageFacts {
            source: opened,
            description: data.description.clone(),
            format: data.format,
            classes: data.classes.clone(),
            class_map: class_map.map(|classes| classes.origin),
            has_training_part: !has_class_called_train && root.is_some_and(|root| root.join("train").is_dir()),
            is_called_validation: is_trainers_split
                || !data.format.is_unsplit()
                || matches!(role, Some(Role::Validation | Role::Test)),
            ambiguity: data.validation.as_ref().and_then(|images| images.ambiguity()),
            sizes: data.validation.as_deref().map(ImageSizes::measure).transpose()?.unwrap_or_default(),
        };
        Ok((data, facts))
    }

    fn class_map(&self, recorded: &str, split: Option<&PathBuf>) -> Option<ClassList> {
        let in_split = split.map(|folder| folder.join(recorded)).filter(|path| path.is_file());
        let path = self.locate(recorded).or(in_split).context("it is not there");
        let classes = path.and_then(|path| self.trainer.read_class_map(&path));
        classes.inspect_err(|error| log::warn!("cannot follow the run's class map, {recorded}: {error:#}")).ok()
    }
}

#[cfg(test)]
mod tests;

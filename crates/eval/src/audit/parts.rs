//! The training images and the validation images, wherever they are from.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use dawnwatch_core::config::{ImageSize, InputShape, Preprocessing};
use dawnwatch_data::snapshot::TrainersSet;
use dawnwatch_data::{
    Example, ReadError, SharedImages, as_picture, crop_and_resize, pixel_digest, thumbnail, thumbnail_of,
};
use dawnwatch_runs::training_images::TrainingPlace;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::xxh3_64;

use crate::scoring::Validation;
use crate::script_data::ScriptData;
use crate::script_images::{self, ScriptImage, ScriptImages};
use crate::settings::NetworkSettings;

pub enum Part {
    Files(SharedImages, Preprocessing),
    Script(ScriptImages),
}

pub struct Image {
    pub index: usize,
    pub classes: Vec<usize>,
    /// Of its pixels.
    pub digest: u64,
    /// As a network is given it, at each size that was asked for.
    pub inputs: Vec<Vec<f32>>,
}

pub struct Parts {
    pub training: Part,
    pub validation: Part,
}

/// The way to both parts, which may be costly to go.
pub enum Source {
    Files { place: TrainingPlace, validation: SharedImages, classes: Vec<String>, preprocessing: Preprocessing },
    Script { data: ScriptData, set: Arc<TrainersSet>, settings: NetworkSettings },
}

impl Source {
    /// An error of this and of [`Self::open`] completes "the training images cannot be had: ...".
    pub fn find(
        validation: &Validation,
        place: Option<&TrainingPlace>,
        run: &dyn Storage,
        settings: Option<&NetworkSettings>,
    ) -> Result<Self> {
        if let Some(set) = validation.trainers_set() {
            let data = ScriptData::read(run)?
                .context("the run records only its validation images, unlike one of `dawnwatch run`")?;
            return Ok(Self::Script {
                data,
                set: set.clone(),
                settings: settings.context("they need Python")?.clone(),
            });
        }
        Ok(Self::Files {
            place: place.context("nothing says where they are")?.clone(),
            validation: validation.images.clone(),
            classes: validation.class_names.clone(),
            preprocessing: validation.preprocessing(),
        })
    }

    pub fn open(&self) -> Result<Parts> {
        let [training, validation] = match self {
            Self::Files { place, validation, classes, preprocessing } => {
                [place.open(classes)?, validation.clone()].map(|images| Part::Files(images, *preprocessing))
            }
            Self::Script { data, set, settings } => {
                script_images::open(data, set.snapshot()?, settings)?.map(Part::Script)
            }
        };
        Ok(Parts { training, validation })
    }
}

fn digest_of(values: &[f32]) -> u64 {
    xxh3_64(bytemuck::cast_slice(values))
}

/// `None` for an image that cannot be decoded.
fn sound<T>(read: Result<T, ReadError>) -> Result<Option<T>> {
    match read {
        Ok(value) => Ok(Some(value)),
        Err(ReadError::BadImage { .. }) => Ok(None),
        Err(ReadError::Failed(error)) => Err(error),
    }
}

impl Part {
    pub fn len(&self) -> usize {
        match self {
            Self::Files(images, _) => images.len(),
            Self::Script(images) => images.names.len(),
        }
    }

    pub fn name(&self, index: usize) -> String {
        match self {
            Self::Files(images, _) => images.name(index),
            Self::Script(images) => images.names[index].clone(),
        }
    }

    /// `None` if its images cannot have this size.
    pub fn shape_at(&self, size: ImageSize) -> Option<InputShape> {
        match self {
            Self::Files(..) => Some(InputShape::rgb(size)),
            Self::Script(images) => Some(images.shape).filter(|shape| shape.size == size),
        }
    }

    /// Without those that cannot be decoded.
    pub fn read(&self, batch: &[usize], shapes: &[InputShape]) -> Result<Vec<Image>> {
        let (images, preprocessing) = match self {
            Self::Files(images, preprocessing) => (images, preprocessing),
            Self::Script(images) if shapes == [images.shape] => {
                let image = |ScriptImage { index, classes, values }| Image {
                    index,
                    classes,
                    digest: digest_of(&values),
                    inputs: vec![values],
                };
                return Ok(images.read(batch)?.into_iter().map(image).collect());
            }
            Self::Script(_) => bail!("the script's images have only one size"),
        };
        let mut read = Vec::new();
        for &index in batch {
            let Some(Example { image, label }) = sound(images.read(index, preprocessing.exif_transpose))? else {
                continue;
            };
            let input = |shape: &InputShape| {
                let mut values = Vec::new();
                crop_and_resize(&image, preprocessing, shape.size)
                    .append_normalized(preprocessing.normalization, &mut values);
                values
            };
            let classes = images.classes_of(index).map_or_else(|| vec![label], <[usize]>::to_vec);
            read.push(Image {
                index,
                classes,
                digest: pixel_digest(&image),
                inputs: shapes.iter().map(input).collect(),
            });
        }
        Ok(read)
    }

    /// Equal for identical images, and as cheap as can be. `by_files` must be the same for both parts.
    pub fn quick_digest(&self, index: usize, by_files: bool) -> Result<Option<u64>> {
        match self {
            Self::Files(images, _) => sound(images.digest(index)),
            Self::Script(images) if by_files => Ok(images.file_digest(index)),
            Self::Script(images) => Ok(images.read(&[index])?.first().map(|image| digest_of(&image.values))),
        }
    }

    pub fn thumbnail(&self, index: usize) -> Option<String> {
        match self {
            Self::Files(images, _) => thumbnail(&**images, index),
            Self::Script(images) => {
                thumbnail_of(&as_picture(&images.read(&[index]).ok()?.first()?.values, images.shape))
            }
        }
    }
}

impl Parts {
    pub fn have_files(&self) -> bool {
        [&self.training, &self.validation]
            .iter()
            .all(|part| !matches!(part, Part::Script(images) if !images.has_files()))
    }
}

//! The images of a script that `dawnwatch run` has watched. Python reads them from the script's own data sets.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use dawnwatch_core::config::{InputShape, cached_folder};
use dawnwatch_core::run::pickles;
use dawnwatch_data::evenly_spaced_indices;
use dawnwatch_data::snapshot::{Snapshot, without_common_folder};
use dawnwatch_storage::locked;
use serde::Deserialize;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::engines::described::Worker;
use crate::script_data::ScriptData;
use crate::settings::NetworkSettings;

/// How many of the snapshot's images show Python what the script does to an image.
const SAMPLE: usize = 8;

#[derive(Deserialize)]
struct Listing {
    /// In the data set.
    indices: Vec<usize>,
    files: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Facts {
    training: Listing,
    validation: Listing,
    is_random: bool,
}

pub struct ScriptImage {
    pub index: usize,
    pub classes: Vec<usize>,
    /// As `[height, width, channels]`.
    pub values: Vec<f32>,
}

/// Its training images, or its validation images in the snapshot's order.
pub struct ScriptImages {
    worker: Arc<Mutex<Worker>>,
    part: &'static str,
    pub shape: InputShape,
    pub names: Vec<String>,
    /// If the data set names them, and they are there.
    files: Option<Vec<PathBuf>>,
    /// Whether an image differs each time that it is read.
    pub is_random: bool,
}

fn pickle(id: Option<&String>) -> Result<PathBuf> {
    let id = id.context("the script's data set was too large to keep, or could not be pickled")?;
    let file = cached_folder(pickles::FOLDER, id)?.join(pickles::OBJECT);
    ensure!(file.is_file(), "the script's data set is in {} on the machine that trained, and not here", file.display());
    Ok(file)
}

/// The training images, and the validation images. An error completes "the training images cannot be had: ...".
pub fn open(data: &ScriptData, snapshot: &Snapshot, settings: &NetworkSettings) -> Result<[ScriptImages; 2]> {
    let (images, shape) = (snapshot.labels().len(), snapshot.shape());
    let places = Vec::from_iter(evenly_spaced_indices(images, SAMPLE));
    let files = [pickle(data.training_set.as_ref())?, pickle(data.validation_set.as_ref())?];
    let request = json!({
        "do": "open_images",
        "working_directory": data.working_directory,
        "files": {"training": files[0], "validation": files[1]},
        "indices": {"training": data.indices, "validation": data.validation_indices},
        "images": images,
        "trained_on": data.images,
        "has_own_sampler": data.has_own_sampler,
        "shape": shape.dims(),
        "labels": Vec::from_iter(places.iter().map(|&place| snapshot.labels()[place].classes())),
        "places": places,
    });
    let entered = places.iter().map(|&place| snapshot.read(place)).collect::<Result<Vec<_>>>()?.concat();

    let settings = settings.for_pickle(&files[0]);
    let mut worker = Worker::start(&settings)
        .with_context(|| format!("{} does not start; give --python", settings.python.display()))?;
    let answer = worker.ask(request, Arc::new(bytemuck::cast_slice(&entered).to_vec()))?;
    let Facts { training, mut validation, is_random } = serde_json::from_value(answer.fields)?;
    // A loader may drop its last batch.
    validation.indices.truncate(images);
    validation.files.iter_mut().for_each(|files| files.truncate(images));

    let worker = Arc::new(Mutex::new(worker));
    let of_part = |part, Listing { indices, files }, is_random| {
        let paths =
            files.as_ref().map(|files| Vec::from_iter(files.iter().map(|file| data.working_directory.join(file))));
        let names = files.map_or_else(|| indices.iter().map(usize::to_string).collect(), without_common_folder);
        let files = paths.filter(|paths| paths.first().is_some_and(|path| path.is_file()));
        ScriptImages { worker: worker.clone(), part, shape, names, files, is_random }
    };
    let names =
        snapshot.names().map_or_else(|| (0..images).map(|index| index.to_string()).collect(), <[String]>::to_vec);
    Ok([of_part("training", training, is_random), ScriptImages { names, ..of_part("validation", validation, false) }])
}

impl ScriptImages {
    /// Without those whose file is gone.
    pub fn read(&self, batch: &[usize]) -> Result<Vec<ScriptImage>> {
        let request = json!({"do": "read_images", "part": self.part, "places": batch});
        let answer = locked(&self.worker).ask(request, Arc::default());
        let remedy = "put its files back as they were when it ran";
        let mut answer = answer.map_err(|error| anyhow!("the script's {} set fails ({error}); {remedy}", self.part))?;
        let labels: Vec<(usize, Vec<usize>)> =
            serde_json::from_value(answer.fields["labels"].take()).context("a label is no class")?;
        let images = answer.bytes.chunks(size_of::<f32>() * self.shape.len()).map(bytemuck::pod_collect_to_vec);
        Ok(labels
            .into_iter()
            .zip(images)
            .map(|((index, classes), values)| ScriptImage { index, classes, values })
            .collect())
    }

    pub fn has_files(&self) -> bool {
        self.files.is_some()
    }

    /// `None` if it is not known, or cannot be read.
    pub fn file_digest(&self, index: usize) -> Option<u64> {
        Some(xxh3_64(&std::fs::read(&self.files.as_ref()?[index]).ok()?))
    }
}

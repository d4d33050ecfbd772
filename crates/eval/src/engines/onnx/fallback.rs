//! An ONNX model that the graph cannot take, run whole by `rten`.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_core::config::{FloatType, InputShape, LUMA};
use dawnwatch_core::panics::catch_quietly;
use dawnwatch_formats::onnx::ExternalFiles;
use dawnwatch_graph::onnx::{Channels, ImageInput};
use dawnwatch_storage::TemporaryFolder;
use rten::{LoadError, ModelOptions, RunOptions, ThreadPool, Value};

use crate::classifier::{Batching, Classifier, ComputedBy};
use crate::engines::output;
use crate::engines::trial::mixes_images;

/// More would only spill the caches.
const LARGEST_BATCH: usize = 8;
/// The name of a model that is copied from a bucket.
const COPY: &str = "model.onnx";

static THREADS: LazyLock<Arc<ThreadPool>> =
    LazyLock::new(|| Arc::new(ThreadPool::with_num_threads(rayon::current_num_threads())));

/// Where a model came from. Exporters do not align external tensors, and `rten` takes such ones only from a file.
pub enum Origin {
    /// A described network, whose weights are aligned.
    Described,
    Disk(PathBuf),
    Bucket,
}

pub struct Rten {
    model: rten::Model,
    input: ImageInput,
    images: usize,
    classes: usize,
}

fn checked(load: impl FnOnce() -> Result<rten::Model, LoadError>) -> Result<rten::Model> {
    match catch_quietly(load) {
        Some(Ok(model)) => Ok(model),
        Some(Err(error)) => bail!("{error}; score it with --eval_command"),
        None => bail!("it is not a valid ONNX model"),
    }
}

fn write_copy(model: &[u8], files: ExternalFiles) -> io::Result<TemporaryFolder> {
    let folder = TemporaryFolder::new()?;
    fs::write(folder.path().join(COPY), model)?;
    for (name, content) in files {
        fs::write(folder.path().join(name), content.into_bytes())?;
    }
    Ok(folder)
}

pub fn load(model: Vec<u8>, files: ExternalFiles, origin: Origin) -> Result<rten::Model> {
    for name in files.keys() {
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        ensure!(
            extension.starts_with("data") || extension.starts_with("onnx_data"),
            "its weights are in `{name}`; save it again in one file, or with its weights in one that ends in .data"
        );
    }
    let mut options = ModelOptions::with_all_ops();
    match origin {
        Origin::Disk(path) if !files.is_empty() => {
            drop(files);
            checked(|| options.load_file(path))
        }
        Origin::Bucket if !files.is_empty() => {
            let copy = write_copy(&model, files).context("cannot write to the temporary directory; set TMPDIR")?;
            checked(|| options.load_file(copy.path().join(COPY)))
        }
        _ => {
            for (name, content) in files {
                options.external_data(&name, content.into_bytes());
            }
            checked(|| options.load(model))
        }
    }
}

impl Rten {
    pub fn new(model: rten::Model, input: ImageInput, shape: InputShape, largest_batch: usize) -> Result<Self> {
        let images = input.batch.unwrap_or(largest_batch.min(LARGEST_BATCH));
        let mut rten = Self { model, input, images, classes: 0 };
        rten.classes = rten.logits(vec![0.0; shape.len()], shape.batch_dims(1))?.len();
        // Our own graph takes such a network one image at a time too.
        if images > 1
            && rten.input.batch.is_none()
            && mixes_images(shape, |pixels| rten.logits(pixels, shape.batch_dims(2)))?
        {
            rten.images = 1;
        }
        Ok(rten)
    }

    /// `pixels` are `[images, height, width, channels]`.
    fn input_value(&self, pixels: Vec<f32>, images: usize, given: InputShape) -> Result<Value> {
        let grey = |pixel: &[f32]| pixel.iter().zip(LUMA).map(|(value, share)| value * share).sum();
        let values = match self.input.channels {
            channels if channels.count() != given.channels => pixels.chunks(3).map(grey).collect(),
            Channels::First(count) => {
                let images = pixels.chunks(given.len());
                images
                    .flat_map(|image| (0..count).flat_map(move |channel| image[channel..].iter().step_by(count)))
                    .copied()
                    .collect()
            }
            Channels::Last(_) | Channels::None => pixels,
        };
        let shape = self.input.shape(images, given.size.sides());
        Ok(match self.input.takes_bytes {
            true => Value::from_shape(&shape[..], values.into_iter().map(|value| value.round() as u8).collect())?,
            false => Value::from_shape(&shape[..], values)?,
        })
    }
}

/// Its logits are the model's first output, as it is.
impl Classifier for Rten {
    fn computed_by(&self) -> ComputedBy {
        ComputedBy { engine: "rten", dtype: FloatType::Fp32, has_tf32: false }
    }

    fn classes(&self) -> usize {
        self.classes
    }

    /// One batch is prepared while the other is computed.
    fn batching(&self) -> Batching {
        Batching { images: self.images, workers: 2 }
    }

    fn logits(&self, mut pixels: Vec<f32>, dims @ [images, ..]: [usize; 4]) -> Result<Vec<f32>> {
        let shape @ InputShape { size, .. } = InputShape::of_batch(dims);
        let batch = self.input.batch.unwrap_or(images);
        pixels.resize(batch * shape.len(), 0.0);
        let options = RunOptions::default().with_thread_pool(Some(THREADS.clone()));
        let input = self.input_value(pixels, batch, shape)?;
        let output = catch_quietly(|| self.model.run_one(input.into(), Some(options)))
            .context("it is not a valid ONNX model")?;
        let output = output.map_err(|error| anyhow!("it fails on {batch} images of {size} pixels: {error}"))?;
        let mut values = output::rows(output, batch)?;
        values.truncate(values.len() / batch * images);
        Ok(values)
    }
}

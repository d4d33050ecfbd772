//! Any image classifier in ONNX, run by `rten`.

mod input;

use std::sync::{Arc, LazyLock};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_formats::onnx::Outline;
use dawnwatch_storage::{Storage, local_path};
use rten::{LoadError, LoadErrorKind, ModelOptions, RunOptions, ThreadPool};
use tempfile::TempDir;

use super::output::{self, Outputs};
use crate::checkpoint::weights::{ReadError, hash_all, read_file, read_parts};
use crate::checkpoint::{FormatError, MAX_BYTES, parts};
use crate::eval::classifier::{Batching, Classifier};
use crate::panics::catch_quietly;
use input::Input;

/// More would only spill the caches.
const LARGEST_BATCH: usize = 8;
const MAX_FIXED_BATCH: usize = 4096;
/// The name of a model that is copied from a bucket.
const COPY: &str = "model.onnx";

static THREADS: LazyLock<Arc<ThreadPool>> =
    LazyLock::new(|| Arc::new(ThreadPool::with_num_threads(rayon::current_num_threads())));

pub struct Onnx {
    model: rten::Model,
    input: Input,
    last_operator: Option<String>,
}

/// `rten` reads external data only under such names.
fn check_external_name(name: &str) -> Result<(), FormatError> {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    if extension.starts_with("data") || extension.starts_with("onnx_data") {
        return Ok(());
    }
    Err(FormatError::Unsuitable(format!(
        "its weights are in `{name}`; save it again in one file, or with its weights in one that ends in .data"
    )))
}

fn checked(load: impl FnOnce() -> Result<rten::Model, LoadError>) -> Result<rten::Model, FormatError> {
    match catch_quietly(load) {
        Some(Ok(model)) => Ok(model),
        Some(Err(error)) => Err(match error.kind() {
            LoadErrorKind::ParseError | LoadErrorKind::UnknownFileType | LoadErrorKind::ExternalDataError => {
                FormatError::Damaged(format!("it is cut short, or not an ONNX model ({error})"))
            }
            _ => FormatError::Unsuitable(error.to_string()),
        }),
        None => Err(FormatError::damaged("it is not a valid ONNX model")),
    }
}

fn write_copy(model: &[u8], outline: &Outline, external: &[Vec<u8>]) -> io::Result<TempDir> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(COPY), model)?;
    for (part, content) in outline.external_files().into_iter().zip(external) {
        fs::write(folder.path().join(part), content)?;
    }
    Ok(folder)
}

impl Onnx {
    /// Also returns a hash of the file and its external data.
    pub fn read(storage: &dyn Storage, name: &str) -> Result<(Self, String), ReadError> {
        let bytes = read_file(storage, name, MAX_BYTES)?;
        let outline = Outline::read(&bytes)?;
        let mut paths = Vec::new();
        for part in outline.external_files() {
            paths.push(parts::beside(name, part)?);
            check_external_name(part)?;
        }
        let external = read_parts(storage, &paths)?;
        let hash = hash_all([&bytes].into_iter().chain(&external));
        // Exporters do not align external tensors, and `rten` takes such ones only from a file.
        let options = ModelOptions::with_all_ops();
        let model = if external.is_empty() {
            checked(|| options.load(bytes))
        } else if let Some(path) = local_path(storage, name) {
            drop(external);
            checked(|| options.load_file(path))
        } else {
            let copy = write_copy(&bytes, &outline, &external);
            let copy = copy.context("cannot write to the temporary directory; set TMPDIR");
            let copy = copy.map_err(ReadError::Unreadable)?;
            checked(|| options.load_file(copy.path().join(COPY)))
        };
        let onnx = model.and_then(|model| Self::of_model(model, &outline)).map_err(|error| match error {
            FormatError::Unsuitable(cause) => FormatError::Unsuitable(format!("{cause}; score it with --eval_command")),
            damaged => damaged,
        })?;
        Ok((onnx, hash))
    }

    /// A described network's graph, with the weights that it leaves out.
    pub fn with_weights(graph: &[u8], weights: Vec<u8>) -> Result<Self, FormatError> {
        let outline = Outline::read(graph)?;
        let mut options = ModelOptions::with_all_ops();
        if let Some(part) = outline.external_files().into_iter().next() {
            options.external_data(part, weights);
        }
        Self::of_model(checked(|| options.load(graph.to_vec()))?, &outline)
    }

    fn of_model(model: rten::Model, outline: &Outline) -> Result<Self, FormatError> {
        let Some(input) = Input::of(&model) else {
            let cause = "it must have one input, a batch of RGB or grey images in floats or bytes";
            return Err(FormatError::unsuitable(cause));
        };
        Ok(Self { model, input, last_operator: outline.last_operator().map(String::from) })
    }

    pub fn fixed_height(&self) -> Option<usize> {
        self.input.height
    }

    pub fn takes_bytes(&self) -> bool {
        self.input.takes_bytes
    }

    pub fn check_size(&self, size: usize) -> Result<()> {
        let Input { height, width, .. } = self.input;
        if [height, width].iter().flatten().any(|&side| side != size) {
            bail!(
                "its input is fixed at {}×{} pixels, but it is to be scored at {size}. Export it at that size or with a \
                 dynamic height and width, or change --phases or --image_size",
                height.unwrap_or(size),
                width.unwrap_or(size)
            );
        }
        Ok(())
    }

    pub fn into_classifier(self, size: usize, largest_batch: usize) -> Result<OnnxClassifier> {
        let batch = self.input.batch;
        ensure!(
            batch <= Some(MAX_FIXED_BATCH),
            "its batch is fixed above the limit of {MAX_FIXED_BATCH}; export it with a dynamic one"
        );
        let sample = self.run(vec![0.0; size * size * 3], 1, size)?;
        Ok(OnnxClassifier {
            images: batch.unwrap_or(largest_batch.min(LARGEST_BATCH)),
            outputs: Outputs::of(self.last_operator.as_deref(), &sample),
            onnx: self,
        })
    }

    /// The graph's first output, as it is.
    pub fn run(&self, mut pixels: Vec<f32>, images: usize, size: usize) -> Result<Vec<f32>> {
        let batch = self.input.batch.unwrap_or(images);
        pixels.resize(batch * size * size * 3, 0.0);
        let options = RunOptions::default().with_thread_pool(Some(THREADS.clone()));
        let output = self.model.run_one(self.input.value(pixels, batch, size)?.into(), Some(options));
        let output = output.map_err(|error| anyhow!("it fails on {batch} images of {size} pixels: {error}"))?;
        let mut values = output::rows(output, batch)?;
        values.truncate(values.len() / batch * images);
        Ok(values)
    }
}

pub struct OnnxClassifier {
    onnx: Onnx,
    images: usize,
    outputs: Outputs,
}

impl Classifier for OnnxClassifier {
    fn engine(&self) -> &'static str {
        "rten"
    }

    fn classes(&self) -> usize {
        self.outputs.classes()
    }

    /// One batch is prepared while the other is computed.
    fn batching(&self) -> Batching {
        Batching { images: self.images, workers: 2 }
    }

    fn logits(&self, pixels: Vec<f32>, [images, size, ..]: [usize; 4]) -> Result<Vec<f32>> {
        self.outputs.logits(self.onnx.run(pixels, images, size)?, images)
    }
}

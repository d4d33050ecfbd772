//! Any image classifier in ONNX, run by `rten`.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rten::{Dimension, LoadErrorKind, RunOptions, ThreadPool, Value};

use crate::checkpoint::FormatError;
use crate::eval::classifier::{Batching, Classifier};

/// More would only spill the caches.
const LARGEST_BATCH: usize = 8;
const MAX_FIXED_BATCH: usize = 4096;

static THREADS: LazyLock<Arc<ThreadPool>> =
    LazyLock::new(|| Arc::new(ThreadPool::with_num_threads(rayon::current_num_threads())));

pub struct Onnx {
    model: rten::Model,
    input: InputShape,
}

/// An extent is `None` where the file leaves it dynamic.
struct InputShape {
    batch: Option<usize>,
    height: Option<usize>,
    width: Option<usize>,
    channels_last: bool,
}

impl InputShape {
    /// `None` unless the model's only input is a batch of RGB images.
    fn of(model: &rten::Model) -> Option<Self> {
        if model.input_ids().len() != 1 {
            return None;
        }
        let fixed_extent = |dimension: &Dimension| match *dimension {
            Dimension::Fixed(extent @ 1..) => Some(extent),
            _ => None,
        };
        let shape = model.input_shape(0).map_or(vec![None; 4], |shape| shape.iter().map(fixed_extent).collect());
        match shape[..] {
            [batch, height, width, Some(3)] => Some(Self { batch, height, width, channels_last: true }),
            [batch, Some(3) | None, height, width] => Some(Self { batch, height, width, channels_last: false }),
            _ => None,
        }
    }
}

impl Onnx {
    /// Takes a path, so that weights in a file beside it are found.
    pub fn read(path: &str) -> Result<Self, FormatError> {
        let model = match std::panic::catch_unwind(|| rten::Model::load_file(path)) {
            Ok(Ok(model)) => model,
            Ok(Err(error)) if matches!(error.kind(), LoadErrorKind::OperatorInvalid) => {
                return Err(FormatError::Unsuitable(format!("{error}; score it with --eval_command")));
            }
            Ok(Err(error)) => {
                return Err(FormatError::Damaged(format!("it is cut short, or not an ONNX model ({error})")));
            }
            Err(_panic) => return Err(FormatError::damaged("it is not a valid ONNX model")),
        };
        if model.output_ids().is_empty() {
            return Err(FormatError::damaged("it is cut short, or has no output"));
        }
        let Some(input) = InputShape::of(&model) else {
            let cause = "it must have one input, a batch of RGB images; score it with --eval_command";
            return Err(FormatError::Unsuitable(cause.into()));
        };
        Ok(Self { model, input })
    }

    pub fn fixed_height(&self) -> Option<usize> {
        self.input.height
    }

    pub fn check_size(&self, size: usize) -> Result<()> {
        let InputShape { height, width, .. } = self.input;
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
        let classes = self.run(vec![0.0; size * size * 3], [1, size, size, 3])?.len();
        ensure!(classes > 0, "its first output is empty");
        Ok(OnnxClassifier { images: batch.unwrap_or(largest_batch.min(LARGEST_BATCH)), classes, onnx: self })
    }

    fn run(&self, mut pixels: Vec<f32>, [images, height, width, _]: [usize; 4]) -> Result<Vec<f32>> {
        let batch = self.input.batch.unwrap_or(images);
        let area = height * width;
        pixels.resize(batch * area * 3, 0.0);
        let input = if self.input.channels_last {
            Value::from_shape([batch, height, width, 3], pixels)
        } else {
            let planes =
                pixels.chunks(3 * area).flat_map(|image| (0..3).flat_map(|channel| image[channel..].iter().step_by(3)));
            Value::from_shape([batch, 3, height, width], planes.copied().collect())
        };
        let options = RunOptions::default().with_thread_pool(Some(THREADS.clone()));
        let output = self.model.run_one(input?.into(), Some(options));
        let output = output.map_err(|error| anyhow!("it fails on {batch} images of {height} pixels: {error}"))?;
        let wanted = "its first output must be f32 logits, of shape [images, classes]";
        let ([rows, classes], mut logits) = output.into_shape_vec::<f32, 2>().context(wanted)?;
        ensure!(rows == batch, wanted);
        logits.truncate(images * classes);
        Ok(logits)
    }
}

pub struct OnnxClassifier {
    onnx: Onnx,
    images: usize,
    classes: usize,
}

impl Classifier for OnnxClassifier {
    fn classes(&self) -> usize {
        self.classes
    }

    /// One batch is prepared while the other is computed.
    fn batching(&self) -> Batching {
        Batching { images: self.images, workers: 2 }
    }

    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>> {
        let logits = self.onnx.run(pixels, dims)?;
        ensure!(logits.len() == dims[0] * self.classes, "its number of classes changes with the batch");
        Ok(logits)
    }
}

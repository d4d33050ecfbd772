//! From a checkpoint's content to something that gives logits.

use anyhow::{Result, bail};

use super::onnx::Onnx;
use crate::compute::{Compute, read_back};
use crate::config::Kernels;
use crate::model::{FrozenNetwork, Weights};
use crate::tflite::Interpreter;

pub enum Model {
    Network(Weights),
    Onnx(Box<Onnx>),
    Tflite(Box<Interpreter>),
    /// Left to `--eval_command`.
    Unread,
}

/// How the images are dealt out.
#[derive(Clone, Copy)]
pub struct Batching {
    pub images: usize,
    /// Batches in flight at once, each on its own thread.
    pub workers: usize,
}

pub trait Classifier: Sync {
    fn classes(&self) -> usize;

    fn batching(&self) -> Batching;

    /// `[images, classes]` for `[images, size, size, 3]`.
    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>>;
}

impl Model {
    pub fn prepare(self, compute: &Compute, size: usize, largest_batch: usize) -> Result<Box<dyn Classifier>> {
        match self {
            Self::Network(weights) => Ok(Box::new(Network::new(weights, compute, size, largest_batch))),
            Self::Onnx(onnx) => Ok(Box::new(onnx.prepare(size, largest_batch)?)),
            Self::Tflite(interpreter) if interpreter.size() == size => Ok(interpreter),
            Self::Tflite(interpreter) => bail!(
                "its input is fixed at {} pixels, but it is to be scored at {size}; export it with that --image_size",
                interpreter.size()
            ),
            Self::Unread => bail!("only --eval_command can score it"),
        }
    }
}

struct Network {
    network: FrozenNetwork,
    compute: Compute,
    classes: usize,
    batching: Batching,
}

impl Network {
    fn new(weights: Weights, compute: &Compute, size: usize, largest_batch: usize) -> Self {
        let classes = weights.architecture.classes;
        let network = FrozenNetwork::new(weights, compute, largest_batch, size);
        let workers = match compute.kernels {
            // Each core takes a few images through the whole network, which keeps them in its cache.
            Kernels::Tuned => rayon::current_num_threads(),
            // One batch is prepared while the other is computed.
            Kernels::Stock => 2,
        };
        let batching = Batching { images: network.best_batch(), workers };
        Self { network, compute: compute.clone(), classes, batching }
    }
}

impl Classifier for Network {
    fn classes(&self) -> usize {
        self.classes
    }

    fn batching(&self) -> Batching {
        self.batching
    }

    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>> {
        read_back(self.network.logits(self.compute.upload(pixels, dims)))
    }
}

impl Classifier for Interpreter {
    fn classes(&self) -> usize {
        self.classes()
    }

    fn batching(&self) -> Batching {
        Batching { images: 4, workers: rayon::current_num_threads() }
    }

    fn logits(&self, pixels: Vec<f32>, _: [usize; 4]) -> Result<Vec<f32>> {
        self.run(pixels, &mut |_, _| {})
    }
}

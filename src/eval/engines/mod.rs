//! The kinds of model that a checkpoint can hold, and what runs each.

pub mod described;
mod network;
mod onnx;
mod output;
mod tflite;
mod timed;

use std::sync::Arc;

use anyhow::{Result, bail};

pub use onnx::Onnx;
pub use timed::TimedClassifier;

use super::classifier::Classifier;
use crate::compute::Compute;
use crate::config::{ModelSpec, parse_image_size};
use crate::model::Weights;
use crate::tflite::Interpreter;
use described::DescribedNetwork;
use network::NetworkClassifier;

pub enum Model {
    /// A ResNet, which runs on our own kernels or on Burn, and can be exported.
    Network {
        weights: Weights,
        spec: ModelSpec,
    },
    Onnx(Box<Onnx>),
    Tflite(Box<Interpreter>),
    /// Any other network, which Python has built. `weights` are those of its slots.
    Described {
        network: Arc<DescribedNetwork>,
        weights: Vec<u8>,
    },
    /// Not read, because it is left to `--eval_command`.
    Opaque,
}

impl Model {
    /// The only size that it takes, if there is one.
    pub fn fixed_image_size(&self) -> Option<usize> {
        let size = match self {
            Self::Onnx(onnx) => onnx.fixed_height()?,
            Self::Tflite(interpreter) => interpreter.size(),
            Self::Network { .. } | Self::Described { .. } | Self::Opaque => return None,
        };
        parse_image_size(&size.to_string()).ok()
    }

    pub fn takes_bytes(&self) -> bool {
        matches!(self, Self::Onnx(onnx) if onnx.takes_bytes())
    }

    pub fn is_graph(&self) -> bool {
        matches!(self, Self::Onnx(_) | Self::Tflite(_) | Self::Described { .. })
    }

    pub fn into_classifier(self, compute: &Compute, size: usize, largest_batch: usize) -> Result<Box<dyn Classifier>> {
        match self {
            Self::Network { weights, .. } => {
                Ok(Box::new(NetworkClassifier::new(weights, compute, size, largest_batch)))
            }
            Self::Onnx(onnx) => Ok(Box::new(onnx.into_classifier(size, largest_batch)?)),
            Self::Tflite(interpreter) if interpreter.size() == size => Ok(interpreter),
            Self::Tflite(interpreter) => bail!(
                "its input is fixed at {} pixels, but it is to be scored at {size}; export it with that --image_size",
                interpreter.size()
            ),
            Self::Described { network, weights } => network.classifier(weights, size, largest_batch),
            Self::Opaque => bail!("only --eval_command can score it"),
        }
    }
}

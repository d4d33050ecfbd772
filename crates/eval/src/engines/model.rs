//! A checkpoint that has been read, in whichever form it came.

use anyhow::{Result, bail};
use dawnwatch_core::config::{ImageSize, InputShape, ModelSpec};
use dawnwatch_graph::tflite::Imported as Tflite;
use dawnwatch_models::builtin::Weights;
use dawnwatch_models::checkpoint::binding::BoundWeights;
use dawnwatch_models::checkpoint::logits::TrainerLogits;
use dawnwatch_models::export;
use std::sync::Arc;

use super::described::DescribedNetwork;
use super::graph::Planner;
use super::onnx::Onnx;
use crate::classifier::Classifier;

pub enum Model {
    /// A ResNet of ours.
    Network {
        weights: Weights,
        spec: ModelSpec,
    },
    Onnx(Box<Onnx>),
    Tflite(Box<Tflite>),
    /// Any other network, which Python has built.
    Described {
        network: Arc<DescribedNetwork>,
        weights: BoundWeights,
    },
    /// Not read, because the trainer has computed its logits.
    Validated(TrainerLogits),
    /// Not read, because it is left to `--eval_command`.
    LeftToCommand,
}

impl Model {
    /// The only size that it takes, if there is one.
    pub fn fixed_image_size(&self) -> Option<ImageSize> {
        let [height, width] = match self {
            Self::Onnx(onnx) => [onnx.input.height?, onnx.input.width?],
            Self::Tflite(tflite) => tflite.size,
            Self::Network { .. } | Self::Described { .. } | Self::Validated(_) | Self::LeftToCommand => return None,
        };
        ImageSize::checked(height, width)
    }

    pub fn takes_bytes(&self) -> bool {
        matches!(self, Self::Onnx(onnx) if onnx.input.takes_bytes)
    }

    /// Whether it is sure to run on whichever device and in whichever type it is given.
    pub fn follows_the_device(&self, size: ImageSize) -> bool {
        match self {
            Self::Network { .. } => true,
            Self::Onnx(onnx) => onnx.import(InputShape::rgb(size)).is_ok(),
            Self::Tflite(_) | Self::Described { .. } | Self::Validated(_) | Self::LeftToCommand => false,
        }
    }

    /// Whether it is an adapter with its base model.
    pub fn is_adapted(&self) -> bool {
        matches!(self, Self::Described { network, .. } if network.is_adapted())
    }

    /// `None` unless it [has weights](Self::tensors).
    pub fn into_exported(self, shape: InputShape) -> Result<Option<export::Network>> {
        Ok(match self {
            Self::Network { weights, spec } => Some(export::Network::Builtin { weights, spec }),
            Self::Described { network, weights } => {
                Some(export::Network::Described(Box::new(network.exported(weights, shape)?)))
            }
            Self::Onnx(_) | Self::Tflite(_) | Self::Validated(_) | Self::LeftToCommand => None,
        })
    }

    pub fn into_classifier(self, planner: &mut Planner, shape: InputShape) -> Result<Box<dyn Classifier>> {
        let InputShape { size, channels } = shape;
        match self {
            Self::Network { .. } | Self::Tflite(_) if channels != InputShape::RGB_CHANNELS => {
                bail!("it takes RGB images, and these have {channels} channels")
            }
            Self::Network { weights, .. } => {
                let (graph, weights) = weights.into_graph(size);
                Ok(Box::new(planner.classifier(graph, weights, 1)?))
            }
            Self::Onnx(onnx) => Ok(Box::new(onnx.into_classifier(planner, shape)?)),
            Self::Tflite(tflite) if tflite.size == size.sides() => {
                Ok(Box::new(planner.classifier(tflite.graph, tflite.weights, 1)?))
            }
            Self::Tflite(tflite) => bail!(
                "its input is fixed at {} pixels, but it is to be scored at {size}; export it with that --image_size",
                ImageSize::from(tflite.size)
            ),
            Self::Described { network, weights } => network.classifier(weights.values, planner, shape),
            Self::Validated(_) => bail!("only its logits have been read"),
            Self::LeftToCommand => bail!("only --eval_command can score it"),
        }
    }
}

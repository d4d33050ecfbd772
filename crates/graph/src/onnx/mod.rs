//! An ONNX model as a graph, for one image size.
//!
//! Every shape is then fixed, so the arithmetic that exporters do on shapes is done here, once. The graph that comes
//! out is naive: each convolution stands between two transpositions. The passes tidy that up.
//!
//! | Module | Operators |
//! |---|---|
//! | `constants` | those that make constants and shapes |
//! | `movement` | those that only move values |
//! | `arithmetic` | those that work value by value, and reductions |
//! | `layers` | products and normalisations |
//! | `windows` | convolution and pooling |
//! | `resize` | interpolation |

/// Gives up on the model unless the condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::onnx::ImportError::Unsupported(format!($($cause)+)));
        }
    };
}

mod arithmetic;
mod call;
mod constants;
mod importer;
mod input;
mod layers;
mod movement;
mod operators;
mod resize;
mod windows;

use std::borrow::Cow;

use dawnwatch_formats::onnx::{ExternalFiles, Model, Values};
pub use input::{Channels, ImageInput};

use crate::graph::{Graph, Shape};
use crate::plan::{TooLarge, Weight, Weights};
use importer::Importer;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    /// The graph lacks something that the model uses, or the model is wrong. Another engine may tell which.
    /// The text names the thing, such as `the operator Loop (it is not supported)`.
    #[error("{0}")]
    Unsupported(String),
    #[error(transparent)]
    TooLarge(#[from] TooLarge),
}

type Result<T, E = ImportError> = std::result::Result<T, E>;

fn unsupported(cause: impl Into<String>) -> ImportError {
    ImportError::Unsupported(cause.into())
}

pub struct Imported {
    pub graph: Graph,
    pub weights: Weights,
    /// The images in one item.
    pub images: usize,
    /// Of the model's first output, for one item.
    pub output_shape: Shape,
}

impl Weight for Values {
    fn values(&self) -> Cow<'_, [f32]> {
        self.floats()
    }
}

/// The graph takes images of `dims`: height, width and channels. If those are RGB and the model takes grey ones, it
/// weighs the colours by `luma`.
pub fn import(
    model: &Model,
    files: &ExternalFiles,
    input: &ImageInput,
    dims: [usize; 3],
    luma: [f32; 3],
) -> Result<Imported> {
    let with_images = |images| Importer::new(model, files, input, images, dims, luma)?.finish(&model.graph);
    // One image at a time stays in cache. Most models with a fixed batch allow that, as only reshapes depend on it.
    match (with_images(1), input.batch) {
        (Ok(imported), batch) if batch.is_none_or(|batch| batch == 1) || imported.output_shape.first() == Some(&1) => {
            Ok(imported)
        }
        (Ok(_) | Err(ImportError::Unsupported(_)), Some(batch @ 2..)) => with_images(batch),
        (outcome, _) => outcome,
    }
}

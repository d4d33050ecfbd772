//! A checkpoint as a model that other programs run.

mod config;
pub mod kept;
mod onnx;
mod tflite;

use anyhow::Result;

use crate::checkpoint::native::{self, Metadata};
use crate::model::Weights;

pub use config::config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    Onnx,
    Tflite,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Onnx => "onnx",
            Self::Tflite => "tflite",
        }
    }

    pub fn file_name(self) -> String {
        format!("model.{}", self.extension())
    }
}

fn safetensors(weights: &Weights, metadata: &Metadata) -> Result<Vec<u8>> {
    native::encode(&weights.architecture.slots(), |index| Ok(weights.slot(index).to_vec()), metadata)
}

/// Every format carries what is needed to score it. With `calibration` images, TFLite is in int8.
pub fn encode(
    format: Format,
    weights: Weights,
    metadata: &Metadata,
    calibration: Option<&[Vec<f32>]>,
) -> Result<Vec<u8>> {
    const LARGEST: usize = (1 << 31) - (16 << 20);
    anyhow::ensure!(
        format == Format::Safetensors || size_of::<f32>() * weights.architecture.parameter_count() < LARGEST,
        "the model is over {}'s limit of 2 GiB; use --format safetensors",
        format.extension()
    );
    match format {
        Format::Safetensors => safetensors(&weights, metadata),
        Format::Onnx => Ok(onnx::encode(weights.folded(), config(metadata))),
        Format::Tflite => {
            let graph = tflite::graph(weights.folded(), metadata.image_size, config(metadata));
            Ok(calibration.into_iter().try_fold(graph, crate::tflite::quantize)?.to_bytes())
        }
    }
}

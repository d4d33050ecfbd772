//! The formats that a model is exported in.

use anyhow::{Result, ensure};

use super::config::config;
use super::{onnx, tflite};
use crate::builtin::Weights;
use crate::checkpoint::native::{self, Metadata};

/// ONNX and TFLite files end at 2 GiB, and need some room for what is not weights.
const MAX_GRAPH_WEIGHT_BYTES: usize = (1 << 31) - (16 << 20);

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

pub fn safetensors(weights: &Weights, metadata: &Metadata) -> Result<Vec<u8>> {
    native::encode(&weights.architecture.slots(), |index| Ok(weights.slot(index).to_vec()), metadata)
}

/// Every format carries what is needed to score it. With `calibration` images, TFLite is in int8.
pub fn encode(
    format: Format,
    weights: Weights,
    metadata: &Metadata,
    calibration: Option<&[Vec<f32>]>,
) -> Result<Vec<u8>> {
    let weight_bytes = size_of::<f32>() * weights.architecture.parameter_count();
    ensure!(
        format == Format::Safetensors || weight_bytes < MAX_GRAPH_WEIGHT_BYTES,
        "the model is over {}'s limit of 2 GiB; use --format safetensors",
        format.extension()
    );
    match format {
        Format::Safetensors => safetensors(&weights, metadata),
        Format::Onnx => Ok(onnx::encode(weights.folded(), config(metadata))),
        Format::Tflite => {
            let mut graph = tflite::graph(weights.folded(), metadata.image_size, config(metadata));
            if let Some(images) = calibration {
                graph = tflite::quantize(graph, images)?;
            }
            Ok(graph.to_bytes())
        }
    }
}

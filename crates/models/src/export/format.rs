//! The formats that a model is exported in.

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::ModelSpec;

use super::model::{About, Export, Network};
use super::{onnx, tflite};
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

fn native_metadata(about: &About, model: &ModelSpec) -> Result<Metadata> {
    let About { run_id, step, epoch, image_size, saved_at, train_seconds, classes, assumed, .. } = about.clone();
    let (model, preprocessing) = (model.clone(), about.preprocessing.context("its preprocessing is not known")?);
    Ok(Metadata { run_id, step, epoch, image_size, saved_at, train_seconds, model, classes, preprocessing, assumed })
}

impl Export {
    /// Fails with the cause if it cannot be written so.
    pub fn check(&self, format: Format) -> Result<()> {
        match (&self.network, format) {
            (_, Format::Safetensors) => return Ok(()),
            (Network::Described(described), Format::Tflite) => bail!(
                "TFLite is only for plain ResNets that are read without Python, and Python has built {}; use --format \
                 onnx, or give a ResNet's file as --checkpoint",
                described.name
            ),
            (Network::Described(described), Format::Onnx) => {
                ensure!(described.graph.is_some(), "only PyTorch can run {}; use --format safetensors", described.name);
            }
            (Network::Builtin { .. }, _) => {}
        }
        let fits = self.network.weight_bytes() < MAX_GRAPH_WEIGHT_BYTES;
        ensure!(fits, "the model is over {}'s limit of 2 GiB; use --format safetensors", format.extension());
        Ok(())
    }

    pub fn safetensors(&self) -> Result<Vec<u8>> {
        match &self.network {
            Network::Builtin { weights, spec } => {
                let values = |index| Ok(weights.slot(index).to_vec());
                native::encode(&weights.architecture.slots(), values, &native_metadata(&self.about, spec)?)
            }
            Network::Described(described) => described.state_dict(),
        }
    }

    /// With `calibration` images, TFLite is in int8.
    pub fn encode(self, format: Format, calibration: Option<&[Vec<f32>]>) -> Result<Vec<u8>> {
        self.check(format)?;
        if format == Format::Safetensors {
            return self.safetensors();
        }
        let config = self.config();
        match self.network {
            Network::Described(described) => described.into_onnx(config),
            Network::Builtin { weights, .. } if format == Format::Onnx => Ok(onnx::encode(weights.folded(), config)),
            Network::Builtin { weights, .. } => {
                let mut graph = tflite::graph(weights.folded(), self.about.image_size, config);
                if let Some(images) = calibration {
                    graph = tflite::quantize(graph, images)?;
                }
                Ok(graph.to_bytes())
            }
        }
    }
}

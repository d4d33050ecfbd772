//! The `config.json` that our ONNX and TFLite exports carry inside.

use anyhow::Result;
use dawnwatch_formats::tflite::Graph;
use dawnwatch_storage::Storage;
use prost::Message;

use super::{Kind, MAX_BYTES};

/// Our entry among an ONNX model's metadata.
pub const ONNX_KEY: &str = "dawnwatch";

#[derive(Message)]
pub struct OnnxProperty {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

/// An ONNX model, of which only the metadata is decoded.
#[derive(Message)]
struct OnnxProperties {
    #[prost(message, repeated, tag = "14")]
    all: Vec<OnnxProperty>,
}

/// `None` for any other file, damaged ones too: reading the model says what is wrong with those.
pub fn config(storage: &dyn Storage, name: &str) -> Result<Option<String>> {
    let bytes = || storage.read_range(name, 0, MAX_BYTES).map(Option::unwrap_or_default);
    Ok(match Kind::of(name) {
        Kind::Onnx => {
            let properties = OnnxProperties::decode(&bytes()?[..]).unwrap_or_default();
            properties.all.into_iter().find(|property| property.key == ONNX_KEY).map(|property| property.value)
        }
        Kind::Tflite => Graph::read(&bytes()?).ok().and_then(|graph| graph.config),
        Kind::TensorFlow | Kind::Tensors => None,
    })
}

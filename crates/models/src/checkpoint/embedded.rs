//! The `config.json` that our ONNX and TFLite exports carry inside.

use anyhow::Result;
use dawnwatch_formats::onnx::Model;
use dawnwatch_formats::tflite::Graph;
use dawnwatch_storage::Storage;

use super::files::MAX_BYTES;
use super::kind::Kind;

/// Our entry among an ONNX model's metadata.
pub const ONNX_KEY: &str = "dawnwatch";

/// `None` for any other file, damaged ones too: reading the model says what is wrong with those.
pub fn config(storage: &dyn Storage, name: &str) -> Result<Option<String>> {
    let bytes = || storage.read_range(name, 0, MAX_BYTES).map(Option::unwrap_or_default);
    Ok(match Kind::of(name) {
        Kind::Onnx => Model::read(bytes()?).ok().and_then(|model| model.metadata(ONNX_KEY).map(String::from)),
        Kind::Tflite => Graph::read(&bytes()?).ok().and_then(|graph| graph.config),
        Kind::TensorFlow | Kind::Keras | Kind::Tensors => None,
    })
}

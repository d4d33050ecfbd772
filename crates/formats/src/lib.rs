//! The file formats of other training frameworks: bytes in, plain types out.
//!
//! Nothing here opens a file, runs a network or executes anything that a file contains.
//!
//! | Module | Format | Gives |
//! |---|---|---|
//! | [`pytorch`] | what `torch.save` writes, zipped or in the older format | [`StoredTensors`], or the plain data beside them |
//! | [`safetensors`] | any safetensors file | [`StoredTensors`] |
//! | [`keras`] | Keras 3's `.keras` and `.weights.h5` | [`StoredTensors`], and the model's configuration |
//! | [`tensorflow::bundle`] | TensorFlow's checkpoints | an index, then a [`StoredTensor`] for each variable |
//! | [`tensorflow::record`] | TFRecord framing, read and written | payloads |
//! | [`tensorflow::example`] | `tf.train.Example` | an encoded image and its label |
//! | [`tensorflow::event`] | TensorBoard's events, read and written | steps, times and scalars |
//! | [`cifar`] | CIFAR's pickled batches | pixels, labels and class names |
//! | [`onnx`] | ONNX models, read and written | an [`onnx::Model`] |
//! | [`tflite`] | TFLite models, read and written | a [`tflite::Graph`] |
//!
//! [`read`] tells the first two apart. A [`StoredTensor`] borrows the file's bytes where it can, and
//! [`StoredTensor::values`] converts them to `f32`.
//!
//! Files may be damaged or half written, so each reader checks every length and offset, limits how much
//! memory a small file can claim, and returns an error where it could panic. A reader for a new format does
//! the same, and gets a property test on damaged copies of a good file.

pub mod cifar;
mod error;
pub mod keras;
pub mod onnx;
mod pickle;
pub mod pytorch;
pub mod safetensors;
mod tensor;
pub mod tensorflow;
pub mod tflite;

pub use error::FormatError;
pub use tensor::{Element, PlainTensor, StoredTensor, StoredTensors, TensorError};

/// Reads a PyTorch or safetensors file, whichever the content shows it to be.
pub fn read(bytes: &[u8]) -> Result<StoredTensors<'_>, FormatError> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(FormatError::unsuitable("it is a Git LFS pointer, not the weights; run `git lfs pull`"));
    }
    // A safetensors file begins with an eight-byte length and then a JSON object.
    if bytes.get(8) == Some(&b'{') { safetensors::read(bytes) } else { pytorch::read(bytes) }
}

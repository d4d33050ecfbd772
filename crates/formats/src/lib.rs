//! Other trainers' file formats, as named tensors that still lie in the file's bytes.
//!
//! Nothing here imports more than `tf_format`, so that the fuzzers build without Burn.

mod pickle;
pub mod pytorch;
pub mod safetensors;
mod tensor;
pub mod tensorflow;

use std::collections::BTreeMap;

pub use tensor::{Element, StoredTensor};

pub type StoredTensors<'a> = BTreeMap<String, StoredTensor<'a>>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// Perhaps only not whole yet.
    #[error("{0}")]
    Damaged(String),
    /// Whole, but not something that can be used.
    #[error("{0}")]
    Unsuitable(String),
}

impl FormatError {
    pub fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

/// A PyTorch or safetensors file, told apart by content.
pub fn read(bytes: &[u8]) -> Result<StoredTensors<'_>, FormatError> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(FormatError::Unsuitable("it is a Git LFS pointer, not the weights; run `git lfs pull`".into()));
    }
    if bytes.get(8) == Some(&b'{') { safetensors::read(bytes) } else { pytorch::read(bytes) }
}

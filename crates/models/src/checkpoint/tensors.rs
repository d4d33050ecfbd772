//! The files that hold one checkpoint's named tensors.

use dawnwatch_core::panics::catch_quietly;
use dawnwatch_formats::{self as formats, FormatError, StoredTensors};
use dawnwatch_storage::Storage;

use super::files::{MAX_BYTES, ReadError, hash_all, read_file, read_parts};
use super::kind::Kind;
use super::naming::prefixes::without_wrappers;
use super::parts;

/// One file, or the shards that an index names.
pub struct TensorFiles {
    pub files: Vec<Vec<u8>>,
    kind: Kind,
}

impl TensorFiles {
    pub fn read(storage: &dyn Storage, name: &str) -> Result<Self, ReadError> {
        let files = if parts::is_shard_index(name) {
            read_parts(storage, &parts::shards(name, &read_file(storage, name, parts::MAX_INDEX_BYTES)?)?)?
        } else {
            vec![read_file(storage, name, MAX_BYTES)?]
        };
        Ok(Self { files, kind: Kind::of(name) })
    }

    pub fn tensors(&self) -> Result<StoredTensors<'_>, FormatError> {
        let mut tensors = StoredTensors::new();
        for bytes in &self.files {
            tensors.extend(if self.kind == Kind::Keras { read_keras(bytes)? } else { formats::read(bytes)? });
        }
        Ok(without_wrappers(tensors))
    }

    /// Tells these weights from any others.
    pub fn hash(&self) -> String {
        hash_all(&self.files)
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|bytes| bytes.len() as u64).sum()
    }
}

pub fn read_keras(bytes: &[u8]) -> Result<StoredTensors<'static>, FormatError> {
    catch_quietly(|| formats::keras::read(bytes)).unwrap_or_else(|| Err(FormatError::damaged("it is not valid HDF5")))
}

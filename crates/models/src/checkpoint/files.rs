//! Reading a checkpoint's files within the limit on their size, and hashing them.

use dawnwatch_formats::FormatError;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

/// The largest checkpoint that is read.
pub const MAX_BYTES: u64 = 8 << 30;

/// The folder in a relative path: empty, or ending in `/`.
pub fn folder_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it does not exist")]
    Gone,
    #[error(transparent)]
    Format(#[from] FormatError),
    /// The storage failed. That may pass.
    #[error(transparent)]
    Unreadable(#[from] anyhow::Error),
}

pub fn read_file(storage: &dyn Storage, name: &str, limit: u64) -> Result<Vec<u8>, ReadError> {
    let entry = storage.stat(name)?.ok_or(ReadError::Gone)?;
    if entry.is_folder || entry.size > limit {
        return Err(
            FormatError::Damaged(format!("it is a folder, or larger than the limit of {} MiB", limit >> 20)).into()
        );
    }
    storage.read_range(name, 0, limit)?.ok_or(ReadError::Gone)
}

/// The other files of a checkpoint. One that is missing may still be to come.
pub fn read_parts(storage: &dyn Storage, names: &[String]) -> Result<Vec<Vec<u8>>, ReadError> {
    let mut parts = Vec::new();
    let mut bytes_left = MAX_BYTES;
    for name in names {
        let part = read_file(storage, name, bytes_left).map_err(|error| match error {
            ReadError::Gone => FormatError::Damaged(format!("{name} is missing")).into(),
            ReadError::Format(_) => FormatError::Unsuitable(format!(
                "{name} is a folder, or takes it past the limit of {} GiB",
                MAX_BYTES >> 30
            ))
            .into(),
            unreadable => unreadable,
        })?;
        bytes_left -= (part.len() as u64).min(bytes_left);
        parts.push(part);
    }
    Ok(parts)
}

/// One hash for the content of several files.
pub fn hash_all(files: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = Xxh3::new();
    for bytes in files {
        hash.update(bytes.as_ref());
    }
    format!("{:016x}", hash.digest())
}

pub fn hash(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

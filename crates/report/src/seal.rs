//! A checksum at the end of the page and the workbook, which shows whether someone has saved over our file.

use anyhow::Result;
use dawnwatch_core::run::names::set_aside;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::xxh3_64;

const MAX_BYTES: u64 = 256 << 20;

/// An HTML comment, which in a zip archive serves as the archive's comment.
fn seal(content: &[u8]) -> String {
    format!("<!-- dawnwatch format 1 {:016x} -->\n", xxh3_64(content))
}

pub(super) fn len() -> usize {
    seal(&[]).len()
}

pub(super) fn sealed(mut content: Vec<u8>) -> Vec<u8> {
    content.extend(seal(&content).as_bytes());
    content
}

/// Replaces a file, but keeps it under another name unless it is as we wrote it.
pub fn publish(storage: &dyn Storage, name: &str, content: &[u8]) -> Result<()> {
    if let Some(found) = storage.read_range(name, 0, MAX_BYTES)? {
        let (body, ending) = found.split_at(found.len().saturating_sub(len()));
        if ending != seal(body).as_bytes() {
            let kept = set_aside(storage, name)?;
            log::warn!("{} was written by someone else; that is kept as {kept}", storage.locate(name));
        }
    }
    storage.publish(name, content)
}

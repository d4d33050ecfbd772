//! A checksum at the end of the page and the workbook, which shows whether someone has saved over our file.

use anyhow::Result;
use dawnwatch_core::run::edits;
use dawnwatch_storage::{Entry, Storage};
use xxhash_rust::xxh3::xxh3_64;

const FORMAT: u32 = 2;
/// That of releases 1 and 2, whose files hold pictures and paths.
const PRIVATE_FORMAT: u32 = 1;

fn opening(format: u32) -> String {
    format!("<!-- dawnwatch format {format} ")
}

/// An HTML comment, which in a zip archive serves as the archive's comment.
fn seal(content: &[u8]) -> String {
    format!("{}{:016x} -->\n", opening(FORMAT), xxh3_64(content))
}

pub(super) fn len() -> usize {
    seal(&[]).len()
}

pub(super) fn sealed(mut content: Vec<u8>) -> Vec<u8> {
    content.extend(seal(&content).as_bytes());
    content
}

/// Whether a file is a page or a workbook that is not fit to be passed on, even if someone has edited it since.
pub fn has_private_format(storage: &dyn Storage, file: &Entry) -> Result<bool> {
    let ending = storage.read_range(&file.name, file.size.saturating_sub(len() as u64), len() as u64)?;
    Ok(ending.is_some_and(|ending| ending.starts_with(opening(PRIVATE_FORMAT).as_bytes())))
}

/// Replaces a file, but keeps it under another name unless it is as we wrote it.
pub fn publish(storage: &dyn Storage, name: &str, content: &[u8]) -> Result<()> {
    edits::replace(storage, name, content, |found| {
        let (body, ending) = found.split_at(found.len().saturating_sub(len()));
        ending == seal(body).as_bytes()
    })
}

//! The unpacked copy of a compressed shard, since shuffling needs random access.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Mutex;

use dawnwatch_storage::{locked, unnamed_file};

use crate::files::read_range;

/// Its file has no name, so the user's images are not left behind however the process ends.
pub struct Unpacked(Mutex<File>);

impl Unpacked {
    /// Also returns the file to fill it through.
    pub fn new() -> io::Result<(Self, File)> {
        let file = unnamed_file()?;
        Ok((Self(Mutex::new(file.try_clone()?)), file))
    }
}

/// Bytes of a shard's copy, or of the shard itself if it needs none.
pub fn read_shard_range(shard: &Path, copy: Option<&Unpacked>, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    match copy {
        Some(Unpacked(file)) => read_range(&*locked(file), offset, len),
        None => read_range(File::open(shard)?, offset, len),
    }
}

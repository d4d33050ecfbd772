//! A stored file as a stream, for parsers that jump about in it.

use std::io::{self, Read, Seek, SeekFrom};

use crate::interface::{Entry, Storage};

/// In a bucket each block is a request.
const BLOCK: u64 = 256 << 10;

pub struct FileReader<'a> {
    storage: &'a dyn Storage,
    file: &'a Entry,
    position: u64,
    block_start: u64,
    block: Vec<u8>,
    failure: Option<anyhow::Error>,
}

impl<'a> FileReader<'a> {
    pub fn new(storage: &'a dyn Storage, file: &'a Entry) -> Self {
        Self { storage, file, position: 0, block_start: 0, block: Vec::new(), failure: None }
    }

    /// Fails if the storage did. A parser cannot tell that from damage.
    pub fn finish(self) -> anyhow::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl Read for FileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.file.size {
            return Ok(0);
        }
        if !(self.block_start..self.block_start + self.block.len() as u64).contains(&self.position) {
            let start = self.position - self.position % BLOCK;
            self.block = match self.storage.read_range(&self.file.name, start, BLOCK) {
                Ok(block) => block.unwrap_or_default(),
                Err(error) => return Err(io::Error::other(self.failure.insert(error).to_string())),
            };
            self.block_start = start;
        }
        let mut rest = self.block.get((self.position - self.block_start) as usize..).unwrap_or_default();
        let len = rest.read(buffer)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for FileReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.file.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LocalDisk;

    #[test]
    fn reads_cross_blocks_from_any_position() {
        let folder = tempfile::tempdir().unwrap();
        let disk = LocalDisk::new(folder.path());
        let content: Vec<u8> = (0..2 * BLOCK + 5).map(|at| (at % 251) as u8).collect();
        disk.publish("file", &content).unwrap();
        let file = disk.stat("file").unwrap().unwrap();
        let mut reader = FileReader::new(&disk, &file);
        for from_end in [3, BLOCK + 9, 0, 2 * BLOCK + 5] {
            reader.seek(SeekFrom::End(-(from_end as i64))).unwrap();
            let mut read = Vec::new();
            reader.read_to_end(&mut read).unwrap();
            assert_eq!(read, content[content.len() - from_end as usize..]);
        }
    }
}

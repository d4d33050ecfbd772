//! Random access to the records of one TFRecord file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dawnwatch_formats::tensorflow::record::{self, HEADER_LEN, RecordError};

use crate::files::Decompressed;
use crate::unpacked::{Unpacked, read_shard_range};

pub struct Shard {
    pub path: PathBuf,
    /// Where each record begins, and then where the last one ends.
    pub offsets: Vec<u64>,
    unpacked_copy: Option<Unpacked>,
}

impl Shard {
    pub fn index(path: &Path) -> Result<Self> {
        let content = Decompressed::open(path)?;
        if !content.was_compressed {
            let offsets = record_offsets(File::open(path)?)?;
            return Ok(Self { path: path.to_owned(), offsets, unpacked_copy: None });
        }
        let (copy, mut file) = Unpacked::new().context("cannot unpack it; set TMPDIR")?;
        let offsets = copy_records(content.reader, &mut file)?;
        Ok(Self { path: path.to_owned(), offsets, unpacked_copy: Some(copy) })
    }

    pub fn record_count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// A record's bytes, with their framing.
    pub fn record(&self, number: usize) -> Result<Vec<u8>> {
        let start = self.offsets[number];
        read_shard_range(&self.path, self.unpacked_copy.as_ref(), start, (self.offsets[number + 1] - start) as usize)
            .with_context(|| format!("cannot read {}", self.path.display()))
    }
}

/// Reads only the headers.
fn record_offsets(mut file: File) -> Result<Vec<u64>> {
    let mut offsets = vec![0];
    let mut end = 0;
    let mut header = Vec::new();
    while let Some(len) = read_header(&mut file, &mut header)? {
        end = file.seek(SeekFrom::Start(end + len))?;
        offsets.push(end);
    }
    ensure!(end == file.metadata()?.len(), RecordError::Truncated);
    Ok(offsets)
}

/// Returns the records' offsets in the copy.
fn copy_records(mut reader: impl Read, copy: &mut impl Write) -> Result<Vec<u64>> {
    let mut offsets = vec![0];
    let mut end = 0;
    let mut header = Vec::new();
    while let Some(len) = read_header(&mut reader, &mut header)? {
        copy.write_all(&header)?;
        let rest_len = len - HEADER_LEN as u64;
        let copied = io::copy(&mut reader.by_ref().take(rest_len), copy)?;
        ensure!(copied == rest_len, RecordError::Truncated);
        end += len;
        offsets.push(end);
    }
    Ok(offsets)
}

/// Reads the next record's header into `header`, and returns the record's whole length. `None` at the end.
fn read_header(reader: &mut impl Read, header: &mut Vec<u8>) -> Result<Option<u64>> {
    header.clear();
    reader.take(HEADER_LEN as u64).read_to_end(header)?;
    if header.is_empty() {
        return Ok(None);
    }
    Ok(Some(record::record_len(header)? as u64))
}

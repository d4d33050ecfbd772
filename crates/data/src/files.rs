//! Listing a data folder, and telling what its files are.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dawnwatch_formats::tensorflow::record;
use flate2::read::{MultiGzDecoder, ZlibDecoder};

use super::decode::{MAX_FILE_BYTES, looks_like_image};
use super::images::ReadError;
use super::leftovers::is_evaluators;

const IMAGE_EXTENSIONS: [&str; 16] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "heic", "heif",
    "avif",
];
/// What operating systems and tools leave in folders, besides hidden files.
const IGNORED_NAMES: [&str; 6] = ["thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "lost+found"];
/// How far below `--data_dir` a data set is looked for, as in `root/FashionMNIST/raw`.
pub const SEARCH_DEPTH: usize = 2;
pub const VALIDATION_FOLDERS: [&str; 4] = ["val", "valid", "validation", "test"];

/// Where a data set's training part and its validation part are.
pub struct Splits<T> {
    pub root: PathBuf,
    pub train: T,
    pub validation: T,
}

/// A folder's files and subfolders in name order, without the folders that an evaluator made.
pub struct Listing {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
}

impl Listing {
    /// Without what [is hidden](is_hidden).
    pub fn of(folder: &Path) -> Result<Self> {
        let mut listing = Self::with_hidden(folder)?;
        for paths in [&mut listing.files, &mut listing.folders] {
            paths.retain(|path| !is_hidden(path));
        }
        Ok(listing)
    }

    pub fn with_hidden(folder: &Path) -> Result<Self> {
        Self::read(folder).with_context(|| format!("cannot list {}", folder.display()))
    }

    fn read(folder: &Path) -> io::Result<Self> {
        let mut files = Vec::new();
        let mut folders = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            let mut file_type = entry.file_type()?;
            if file_type.is_symlink()
                && let Ok(target) = path.metadata()
            {
                file_type = target.file_type();
            }
            if file_type.is_dir() {
                folders.push(path);
            } else if file_type.is_file() || file_type.is_symlink() {
                // A broken link counts as a file, so that it is reported rather than left out.
                files.push(path);
            }
        }
        folders.retain(|folder| !is_evaluators(folder));
        files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        folders.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        Ok(Self { files, folders })
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.folders.is_empty()
    }

    /// `name` is in lower case, and matches any case.
    pub fn folder_named(&self, name: &str) -> Option<&PathBuf> {
        self.folders.iter().find(|folder| lower_name(folder) == name)
    }
}

/// Whether its own name is a hidden one, or that of something that tools leave.
pub fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".") || IGNORED_NAMES.iter().any(|ignored| name.eq_ignore_ascii_case(ignored))
}

/// The last part of a path, in lower case.
pub fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A file's content, decompressed if it is gzip or zlib.
pub struct Decompressed {
    pub reader: Box<dyn Read>,
    pub was_compressed: bool,
}

impl Decompressed {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut start = Vec::new();
        File::open(path)?.take(record::HEADER_LEN as u64).read_to_end(&mut start)?;
        let file = File::open(path)?;
        // A TFRecord's length may happen to begin like a compressed stream.
        let is_record = record::record_len(&start).is_ok();
        Ok(match start[..] {
            [0x1f, 0x8b, ..] if !is_record => {
                Self { reader: Box::new(MultiGzDecoder::new(file)), was_compressed: true }
            }
            [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] if !is_record => {
                Self { reader: Box::new(ZlibDecoder::new(file)), was_compressed: true }
            }
            _ => Self { reader: Box::new(file), was_compressed: false },
        })
    }
}

/// Up to `len` bytes from the start of a file's decompressed content; fewer if it cannot be read.
pub fn peek(path: &Path, len: u64) -> Vec<u8> {
    let mut start = Vec::new();
    if let Ok(content) = Decompressed::open(path) {
        let _short_is_fine = content.reader.take(len).read_to_end(&mut start);
    }
    start
}

pub fn has_image_extension(path: &Path) -> bool {
    has_extension_among(path, &IMAGE_EXTENSIONS)
}

pub fn has_extension_among(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// A file named like an image counts even if it is damaged, so that it is reported rather than left out.
pub fn is_image(path: &Path) -> bool {
    has_image_extension(path) || looks_like_image(&peek(path, 32))
}

/// Judged by the folder's first files.
pub fn holds_images(folder: &Path) -> bool {
    Listing::of(folder).is_ok_and(|listing| listing.files.iter().take(100).any(|file| is_image(file)))
}

pub fn read_image_file(path: &Path) -> Result<Vec<u8>, ReadError> {
    let bad_image = |cause: &str| ReadError::BadImage { place: path.display().to_string(), cause: cause.to_owned() };
    match read_within_limit(path) {
        Ok(Some(bytes)) => Ok(bytes),
        Ok(None) => Err(bad_image("the file is over the limit of 256 MiB")),
        Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
            Err(bad_image("it is a link to nothing"))
        }
        Err(error) => Err(anyhow::Error::new(error).context(format!("cannot read {}", path.display())).into()),
    }
}

/// `None` if the file is too large to be an image.
fn read_within_limit(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

pub fn read_range(mut file: impl Read + Seek, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = vec![0; len];
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// A damaged shard is known by a name like that of a sound one, so that it is reported rather than left out.
pub fn named_like_shards(files: Vec<&PathBuf>, is_shard: fn(&Path) -> bool) -> Vec<PathBuf> {
    let without_digits = |file: &Path| lower_name(file).replace(|c: char| c.is_ascii_digit(), "");
    let mut patterns = HashSet::new();
    for file in &files {
        if !patterns.contains(&without_digits(file)) && is_shard(file) {
            patterns.insert(without_digits(file));
        }
    }
    files.into_iter().filter(|file| patterns.contains(&without_digits(file))).cloned().collect()
}

/// For shards with names like `train-00000-of-00128`.
pub fn warn_of_missing_shards(shards: &[PathBuf]) {
    let Some(first) = shards.first() else { return };
    let name = lower_name(first);
    let count = name.split_once("-of-").and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next());
    if let Some(declared) = count.and_then(|count| count.parse::<usize>().ok())
        && declared != shards.len()
    {
        log::warn!("{} is one of {declared} shards, but {} are there", first.display(), shards.len());
    }
}

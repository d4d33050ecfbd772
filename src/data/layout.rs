//! Recognising a data set from what a directory holds.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{cifar, decode, idx, tfrecord};

const IMAGE_EXTENSIONS: [&str; 16] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "heic", "heif",
    "avif",
];
pub const VALIDATION_FOLDERS: [&str; 4] = ["val", "valid", "validation", "test"];
/// How far below `--data_dir` a data set is looked for, as in `root/FashionMNIST/raw`.
const SEARCH_DEPTH: usize = 2;
const EXPECTED: &str = "Give a folder with train/CLASS/IMAGE and val/CLASS/IMAGE, a folder of CLASS/IMAGE, \
                        CIFAR's binary files, IDX files, or TFRecord shards named train-* and validation-*";

/// Something for the training part and for the validation part.
#[derive(Default)]
pub struct Parts<T> {
    pub root: PathBuf,
    pub train: T,
    pub validation: T,
}

pub enum Folders {
    Split(Parts<Option<PathBuf>>),
    /// Classes with no validation set beside them.
    Bare(PathBuf),
}

pub enum Layout {
    Cifar(cifar::Files),
    Idx(idx::Files),
    Records(Parts<Vec<PathBuf>>),
    Folders(Folders),
}

/// A directory's files and folders in name order, without what systems and tools leave about.
pub struct Contents {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
}

impl Contents {
    pub fn of(folder: &Path) -> Result<Self> {
        let explain = || format!("cannot list {}", folder.display());
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(folder).with_context(explain)? {
            let entry = entry.with_context(explain)?;
            let (path, kind) = (entry.path(), entry.file_type().with_context(explain)?);
            let name = lower_name(&path);
            let is_litter = name.starts_with('.')
                || ["thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "lost+found"].contains(&&*name);
            if is_litter {
                continue;
            }
            // A link to nowhere stays a file, so that it is reported rather than left out.
            let kind = if kind.is_symlink() { path.metadata().map_or(kind, |target| target.file_type()) } else { kind };
            if kind.is_dir() {
                folders.push(path);
            } else if kind.is_file() || kind.is_symlink() {
                files.push(path);
            }
        }
        files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        folders.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        Ok(Self { files, folders })
    }

    fn folder_named(&self, name: &str) -> Option<&PathBuf> {
        self.folders.iter().find(|folder| lower_name(folder) == name)
    }
}

pub fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Up to `len` bytes from the start of a file, unpacked if it is gzip or zlib.
pub fn peek(path: &Path, len: u64) -> Vec<u8> {
    let mut start = Vec::new();
    if let Ok((reader, _)) = unpacked(path) {
        let _short_is_fine = reader.take(len).read_to_end(&mut start);
    }
    start
}

/// A file's content, and whether it had to be unpacked.
pub fn unpacked(path: &Path) -> std::io::Result<(Box<dyn Read>, bool)> {
    let mut start = Vec::new();
    File::open(path)?.take(12).read_to_end(&mut start)?;
    let file = File::open(path)?;
    Ok(match start[..] {
        // A record's length may happen to begin like a compressed stream.
        _ if dawnwatch_formats::tensorflow::record::record_len(&start).is_ok() => (Box::new(file), false),
        [0x1f, 0x8b, ..] => (Box::new(flate2::read::MultiGzDecoder::new(file)), true),
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => (Box::new(flate2::read::ZlibDecoder::new(file)), true),
        _ => (Box::new(file), false),
    })
}

pub fn has_image_extension(path: &Path) -> bool {
    path.extension().is_some_and(|found| IMAGE_EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// A file named like an image counts even if it is damaged, so that it cannot drop out unseen.
pub fn is_image(path: &Path) -> bool {
    has_image_extension(path) || decode::looks_like_image(&peek(path, 32))
}

fn holds_images(folder: &Path) -> bool {
    Contents::of(folder).is_ok_and(|contents| contents.files.iter().take(100).any(|file| is_image(file)))
}

/// Whether a folder's subfolders hold images, directly or one level further down.
fn holds_classes(folder: &Path) -> bool {
    let subfolders = |folder: &Path| Contents::of(folder).map_or(Vec::new(), |contents| contents.folders);
    subfolders(folder).iter().any(|class| holds_images(class) || subfolders(class).iter().any(|f| holds_images(f)))
}

fn as_files(root: &Path, contents: &Contents) -> Result<Option<Layout>> {
    let mut files = contents.files.clone();
    for name in ["train"].iter().chain(&VALIDATION_FOLDERS) {
        if let Some(folder) = contents.folder_named(name) {
            files.extend(Contents::of(folder)?.files);
        }
    }
    files.retain(|file| !has_image_extension(file));
    Ok(match cifar::recognise(root, &files)? {
        Some(found) => Some(Layout::Cifar(found)),
        None => idx::recognise(root, &files)?
            .map(Layout::Idx)
            .or_else(|| tfrecord::recognise(root, &files).map(Layout::Records)),
    })
}

fn as_folders(root: &Path, contents: &Contents) -> Result<Option<Folders>> {
    let with_classes = |name: &&str| contents.folder_named(name).filter(|folder| holds_classes(folder)).cloned();
    let (train, validation) = (
        with_classes(&"train").or_else(|| with_classes(&"training")),
        VALIDATION_FOLDERS.iter().find_map(with_classes),
    );
    Ok(match (train, validation) {
        (Some(train), None) => Some(Folders::Bare(train)),
        (None, None) => {
            if let Some(train) = contents.folder_named("train").filter(|train| holds_images(train)) {
                bail!("{} holds images but no class folders; move each into train/CLASS/", train.display());
            }
            contents.folders.iter().any(|class| holds_images(class)).then(|| Folders::Bare(root.to_owned()))
        }
        (train, validation) => Some(Folders::Split(Parts { root: root.to_owned(), train, validation })),
    })
}

fn search(folder: &Path, depth: usize, found: &mut Vec<(PathBuf, Layout)>) -> Result<()> {
    let contents = Contents::of(folder)?;
    let layout = match as_files(folder, &contents)? {
        None => as_folders(folder, &contents)?.map(Layout::Folders),
        layout => layout,
    };
    match layout {
        Some(layout) => found.push((folder.to_owned(), layout)),
        None if depth < SEARCH_DEPTH => {
            for child in contents.folders.iter().take(100) {
                if found.len() < 2 {
                    search(child, depth + 1, found)?;
                }
            }
        }
        None => {}
    }
    Ok(())
}

/// The data set in `path`, or the only one in the folders below it.
pub fn recognise(path: &Path) -> Result<Layout> {
    let shown = path.display();
    ensure!(path.exists(), "the data folder {shown} does not exist; check --data_dir");
    ensure!(path.is_dir(), "{shown} is a file; give --data_dir the folder that holds the data, unpacked");
    let mut found = Vec::new();
    search(path, 0, &mut found)?;
    if let [(first, _), (second, _), ..] = &found[..] {
        bail!(
            "{shown} holds several data sets, such as {} and {}; give --data_dir one of them",
            first.display(),
            second.display()
        );
    }
    match found.pop() {
        Some((_, layout)) => Ok(layout),
        None if holds_images(path) => {
            bail!("{shown} holds images but no class folders; move each into a folder named after its class")
        }
        None if Contents::of(path).is_ok_and(|c| c.files.is_empty() && c.folders.is_empty()) => {
            bail!("the data folder {shown} is empty. {EXPECTED}")
        }
        None => bail!("no images or data files were found in {shown}. {EXPECTED}"),
    }
}

//! Image files in a folder for each class.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::classes::{ClassList, canonical};
use super::decode::{MAX_FILE_BYTES, decode};
use super::layout::{Contents, Folders, is_image};
use super::{DEFAULT_VAL_SPLIT, DataSet, Example, Format, Images, Purpose, ReadError, Request, SharedImages, spread};

/// Folders within a class's folder; also what ends a loop of links.
const MAX_NESTING: usize = 8;

struct ImageFolder {
    root: PathBuf,
    /// Each image's path below the root, and its label.
    images: Vec<(Box<Path>, usize)>,
}

fn slashed(path: &Path) -> String {
    path.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/")
}

impl ImageFolder {
    fn list(root: &Path, classes: &ClassList) -> Result<Self> {
        let folders = Contents::of(root)?.folders;
        let labels = classes.labels(&names_of(&folders), root)?;
        let below_root = |path: PathBuf| Box::<Path>::from(path.strip_prefix(root).unwrap_or(&path));
        let list = |folder| {
            files_below(folder).map(|(images, others)| (Vec::from_iter(images.into_iter().map(below_root)), others))
        };
        let found: Vec<_> = folders.par_iter().map(|folder| list(folder)).collect::<Result<_>>()?;
        let (mut images, mut others) = (Vec::new(), Vec::new());
        for ((class_images, class_others), label) in found.into_iter().zip(labels) {
            images.extend(class_images.into_iter().map(|path| (path, label)));
            others.extend(class_others);
        }
        if let Some(first) = others.first() {
            log::info!("ignoring {} files that are not images, such as {}", others.len(), first.display());
        }
        ensure!(!images.is_empty(), "the class folders in {} hold no images; check --data_dir", root.display());
        Ok(Self { root: root.to_owned(), images })
    }

    /// Holds out `share` of each class: the images whose names hash lowest. A class keeps at
    /// least one image for training, and gives at least one if it has two.
    fn split(self, share: f64, seed: u64) -> [Self; 2] {
        let mut parts = [(); 2].map(|()| Self { root: self.root.clone(), images: Vec::new() });
        for class in self.images.chunk_by(|a, b| a.1 == b.1) {
            // Without the extension, so that re-encoded copies split in the same way.
            let key = |path: &Path| xxh3_64_with_seed(canonical(&slashed(&path.with_extension(""))).as_bytes(), seed);
            let mut order: Vec<usize> = (0..class.len()).collect();
            order.sort_by_cached_key(|&index| key(&class[index].0));
            let held = ((share * class.len() as f64).round() as usize).max(1).min(class.len() - 1);
            let (validation, train) = order.split_at_mut(held);
            for (part, indices) in parts.iter_mut().zip([train, validation]) {
                indices.sort_unstable();
                part.images.extend(indices.iter().map(|&index| class[index].clone()));
            }
        }
        parts
    }

    fn warn_of_empty_classes(&self, classes: &ClassList) {
        let mut present = vec![false; classes.names.len()];
        self.images.iter().for_each(|&(_, label)| present[label] = true);
        let empty: Vec<_> = classes.names.iter().zip(present).filter(|(_, present)| !present).collect();
        if let Some((first, _)) = empty.first() {
            log::warn!(
                "{} has no images of {} of the {} classes, such as `{first}`",
                self.root.display(),
                empty.len(),
                classes.names.len()
            );
        }
    }

    fn bytes(&self, index: usize) -> Result<Vec<u8>, ReadError> {
        let path = self.root.join(&self.images[index].0);
        let bad = |cause: &str| ReadError::BadImage { place: path.display().to_string(), cause: cause.into() };
        let read = |mut file: File| {
            let (len, mut bytes) = (file.metadata()?.len(), Vec::new());
            Ok((len <= MAX_FILE_BYTES).then(|| file.read_to_end(&mut bytes)).transpose()?.map(|_| bytes))
        };
        match File::open(&path).and_then(read) {
            Ok(bytes) => bytes.ok_or_else(|| bad("the file is over the limit of 256 MiB")),
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_symlink() => {
                Err(bad("it is a link to nothing"))
            }
            Err(error) => Err(anyhow::Error::new(error).context(format!("cannot read {}", path.display())).into()),
        }
    }
}

impl Images for ImageFolder {
    fn len(&self) -> usize {
        self.images.len()
    }

    fn name(&self, index: usize) -> String {
        slashed(&self.images[index].0)
    }

    fn read(&self, index: usize, upright: bool) -> Result<Example, ReadError> {
        let (path, label) = &self.images[index];
        let image = decode(&self.bytes(index)?, upright).map_err(|cause| ReadError::BadImage {
            place: self.root.join(path).display().to_string(),
            cause: cause.to_string(),
        })?;
        Ok(Example { image, label: *label })
    }

    fn identify(&self, hash: &mut Xxh3, thorough: bool) -> Result<()> {
        for (index, (path, label)) in self.images.iter().enumerate() {
            let size = if thorough { fs::metadata(self.root.join(path)).map_or(0, |found| found.len()) } else { 0 };
            hash.update(format!("{}\t{label}\t{size}\n", canonical(&self.name(index))).as_bytes());
        }
        for index in spread(self.len(), if thorough { 64 } else { 8 }) {
            match self.bytes(index) {
                Err(ReadError::Failed(error)) => return Err(error),
                bytes => hash.update(&bytes.unwrap_or_default()),
            }
        }
        Ok(())
    }
}

fn names_of(folders: &[PathBuf]) -> Vec<String> {
    folders.iter().map(|folder| canonical(&folder.file_name().unwrap_or_default().to_string_lossy())).collect()
}

/// A class's images in torchvision's order, and its other files.
fn files_below(class: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut files, mut pending) = (Vec::new(), vec![(class.to_owned(), 0)]);
    while let Some((folder, depth)) = pending.pop() {
        ensure!(
            depth <= MAX_NESTING,
            "{} is more than {MAX_NESTING} folders deep in its class; remove the link that loops, or flatten it",
            folder.display()
        );
        let contents = Contents::of(&folder)?;
        files.extend(contents.files);
        pending.extend(contents.folders.into_iter().rev().map(|folder| (folder, depth + 1)));
    }
    Ok(files.into_iter().partition(|file| is_image(file)))
}

/// The classes as `request` lists them, or else the folders of `root` in torchvision's order.
fn classes_of(root: &Path, request: &Request) -> Result<ClassList> {
    let mut folders = names_of(&Contents::of(root)?.folders);
    if let Some(given) = request.classes {
        let list = given.without_title(&folders);
        let mut labels = list.labels(&folders, root)?;
        labels.sort_unstable();
        if request.purpose == Purpose::Training && labels.iter().copied().eq(1..list.names.len()) {
            bail!(
                "the first line of {}, `{}`, is the only one without a folder in {}. If it is a title, remove \
                 it or begin it with #; if it is a class, make its folder",
                list.origin,
                list.names[0],
                root.display()
            );
        }
        return Ok(list);
    }
    folders.sort_unstable();
    let numbers: Option<Vec<u64>> = folders.iter().map(|name| name.parse().ok()).collect();
    if let Some(pair) = numbers.iter().flat_map(|numbers| numbers.windows(2)).find(|pair| pair[0] > pair[1]) {
        log::warn!(
            "the class folders are numbers but are ordered as text, as torchvision orders them, so {} gets its \
             label before {}. For another order, list them with --classes FILE",
            pair[0],
            pair[1]
        );
    }
    Ok(ClassList { names: folders, origin: root.display().to_string() })
}

pub fn open(folders: &Folders, request: &Request) -> Result<DataSet> {
    let training = request.purpose == Purpose::Training;
    let (root, classes, train, validation, val_split) = match folders {
        Folders::Split(parts) => {
            let named_by = parts.train.as_ref().or(parts.validation.as_ref()).context("no class folders")?;
            let classes = classes_of(named_by, request)?;
            let list = |folder: Option<&PathBuf>| folder.map(|folder| ImageFolder::list(folder, &classes)).transpose();
            let (train, validation) =
                (list(parts.train.as_ref().filter(|_| training))?, list(parts.validation.as_ref())?);
            (&parts.root, classes, train, validation, None)
        }
        Folders::Bare(root) => {
            let classes = classes_of(root, request)?;
            let all = ImageFolder::list(root, &classes)?;
            match request.val_split.or(training.then_some(DEFAULT_VAL_SPLIT)) {
                None => (root, classes, None, Some(all), None),
                Some(0.0) => (root, classes, Some(all), None, Some(0.0)),
                Some(share) => {
                    let [train, validation] = all.split(share, request.seed);
                    ensure!(
                        validation.len() > 0,
                        "no class in {} has two images, so none can be held out for validation; add images",
                        root.display()
                    );
                    (root, classes, Some(train), Some(validation), Some(share))
                }
            }
        }
    };
    if training {
        [&train, &validation].into_iter().flatten().for_each(|part| part.warn_of_empty_classes(&classes));
    }
    let shared = |part: ImageFolder| Arc::new(part) as SharedImages;
    Ok(DataSet {
        format: if matches!(folders, Folders::Bare(_)) { Format::BareFolder } else { Format::Folders },
        description: format!("the image folder {}", root.display()),
        classes: classes.names,
        train: train.map(shared),
        validation: validation.map(shared),
        val_split,
    })
}

//! Image files in a folder for each class.

mod images;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::classes::{ClassList, FolderRule, natural_key};
use crate::data_set::{DataSet, Format};
use crate::files::{Listing, Splits, holds_images};
use crate::hold_out::share_to_hold_out;
use crate::images::{Images, shared};
use crate::request::Request;
pub use images::ImageFolder;
use images::class_names;

pub enum Folders {
    /// A folder of classes for validation, and usually one for training.
    Split(Splits<Option<PathBuf>>),
    /// Classes with no validation set beside them.
    Bare(PathBuf),
}

/// A bare folder of classes. Folders for training and validation are found by [`super::labelled`].
pub fn recognise(root: &Path, listing: &Listing) -> Option<Folders> {
    listing.folders.iter().any(|class| holds_images(class)).then(|| Folders::Bare(root.to_owned()))
}

/// Whether a folder's subfolders hold images, directly or one level further down.
pub fn holds_classes(folder: &Path) -> bool {
    subfolders(folder).iter().any(|class| is_class(class))
}

fn is_class(folder: &Path) -> bool {
    holds_images(folder) || subfolders(folder).iter().any(|inner| holds_images(inner))
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    Listing::of(folder).map(|listing| listing.folders).unwrap_or_default()
}

/// The images of both parts.
struct Selection {
    classes: ClassList,
    train: Option<ImageFolder>,
    validation: Option<ImageFolder>,
    val_split: Option<f64>,
}

pub fn open(folders: &Folders, request: &Request) -> Result<DataSet> {
    let (format, root, selection) = match folders {
        Folders::Split(parts) => (Format::Folders, &parts.root, select_from_split(parts, request)?),
        Folders::Bare(root) => (Format::BareFolder, root, select_from_bare(root, request)?),
    };
    let Selection { classes, train, validation, val_split } = selection;
    if request.is_for_training() {
        for part in train.iter().chain(&validation) {
            part.warn_of_empty_classes(&classes);
        }
    }
    Ok(DataSet {
        format,
        description: format!("the image folder {}", root.display()),
        classes: classes.names,
        train: train.map(shared),
        validation: validation.map(shared),
        val_split,
    })
}

fn select_from_split(parts: &Splits<Option<PathBuf>>, request: &Request) -> Result<Selection> {
    let folder_of_classes = match request.folder_rule {
        FolderRule::Torchvision => parts.train.as_ref().or(parts.validation.as_ref()),
        // timm labels each split by itself.
        FolderRule::Timm => parts.validation.as_ref(),
    };
    let folder_of_classes = folder_of_classes.context("no class folders")?;
    let classes = class_list(folder_of_classes, request)?;
    let list = |folder: &Option<PathBuf>| {
        folder.as_ref().map(|folder| ImageFolder::list(folder, &classes, request.folder_rule)).transpose()
    };
    let train = if request.is_for_training() { list(&parts.train)? } else { None };
    let validation = list(&parts.validation)?;
    Ok(Selection { classes, train, validation, val_split: None })
}

fn select_from_bare(root: &Path, request: &Request) -> Result<Selection> {
    let classes = class_list(root, request)?;
    let all = ImageFolder::list(root, &classes, request.folder_rule)?;
    let val_split = share_to_hold_out(request);
    match val_split {
        None => Ok(Selection { classes, train: None, validation: Some(all), val_split }),
        Some(0.0) => Ok(Selection { classes, train: Some(all), validation: None, val_split: Some(0.0) }),
        Some(share) => {
            let mut train = all;
            let validation = train.hold_out(share, request.seed);
            ensure!(
                validation.len() > 0,
                "no class in {} has two images, so none can be held out for validation; add images",
                root.display()
            );
            Ok(Selection { classes, train: Some(train), validation: Some(validation), val_split })
        }
    }
}

/// The classes as `request` lists them, or else the folders of `root` in the order of its rule.
pub fn class_list(root: &Path, request: &Request) -> Result<ClassList> {
    let mut paths = Listing::of(root)?.folders;
    if request.folder_rule == FolderRule::Timm {
        paths.retain(|folder| is_class(folder));
        let mut names = class_names(&paths);
        names.sort_by_cached_key(|name| natural_key(name));
        return Ok(request.classes.cloned().unwrap_or(ClassList { names, origin: root.display().to_string() }));
    }
    let mut folders = class_names(&paths);
    let Some(given) = request.classes else {
        folders.sort_unstable();
        warn_of_numbers_in_text_order(&folders);
        return Ok(ClassList { names: folders, origin: root.display().to_string() });
    };
    let list = given.without_title(&folders);
    let mut labels = list.labels(&folders, root)?;
    labels.sort_unstable();
    let only_first_is_missing = labels.into_iter().eq(1..list.names.len());
    if request.is_for_training() && only_first_is_missing {
        bail!(
            "the first line of {}, `{}`, is the only one without a folder in {}. If it is a title, remove \
             it or begin it with #; if it is a class, make its folder",
            list.origin,
            list.names[0],
            root.display()
        );
    }
    Ok(list)
}

fn warn_of_numbers_in_text_order(folders: &[String]) {
    let Ok(numbers) = folders.iter().map(|name| name.parse()).collect::<Result<Vec<u64>, _>>() else { return };
    if let Some([larger, smaller]) = numbers.windows(2).find(|pair| pair[0] > pair[1]) {
        log::warn!(
            "the class folders are numbers but are ordered as text, as torchvision orders them, so {larger} gets its \
             label before {smaller}. For another order, list them with --classes FILE"
        );
    }
}

//! Image files in a folder for each class.

mod images;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::classes::{ClassList, FolderRule, natural_key};
use crate::data_set::{DataSet, Format};
use crate::files::{Listing, holds_images};
use crate::hold_out::share_to_hold_out;
use crate::images::{Images, shared};
use crate::request::Request;
use crate::roles::Role;
pub use images::ImageFolder;
use images::class_names;

/// Whether it is a bare folder of classes. Folders for training and validation are found by [`super::labelled`].
pub fn is_bare(listing: &Listing) -> bool {
    listing.folders.iter().any(|class| holds_images(class))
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

pub fn open_split(root: &Path, train: Option<&Path>, validation: &Path, request: &Request) -> Result<DataSet> {
    let classes = match request.folder_rule {
        FolderRule::Torchvision => class_list(train.unwrap_or(validation), request)?,
        // timm labels each split by itself.
        FolderRule::Timm => class_list(validation, request)?,
    };
    let list = |folder: &Path| ImageFolder::list(folder, &classes, request.folder_rule);
    let parts = [train.filter(|_| request.is_for_training()).map(list).transpose()?, Some(list(validation)?)];
    Ok(data_set(Format::Folders, root, classes, parts, request))
}

pub fn open_bare(root: &Path, request: &Request) -> Result<DataSet> {
    let classes = class_list(root, request)?;
    let mut all = ImageFolder::list(root, &classes, request.folder_rule)?;
    let val_split = share_to_hold_out(request);
    let parts = match val_split {
        None => [None, Some(all)],
        Some(0.0) => [Some(all), None],
        Some(share) => {
            let held_out = all.hold_out(share, request.seed);
            ensure!(
                held_out.len() > 0,
                "no class in {} has two images, so none can be held out for validation; add images",
                root.display()
            );
            [Some(all), Some(held_out)]
        }
    };
    Ok(DataSet {
        val_split,
        role: Role::of_folder(root),
        ..data_set(Format::BareFolder, root, classes, parts, request)
    })
}

fn data_set(
    format: Format,
    root: &Path,
    list: ClassList,
    parts: [Option<ImageFolder>; 2],
    request: &Request,
) -> DataSet {
    if request.is_for_training() {
        for part in parts.iter().flatten() {
            part.warn_of_empty_classes(&list);
        }
    }
    let [train, validation] = parts.map(|part| part.map(shared));
    let description = format!("the image folder {}", root.display());
    DataSet { format, description, classes: list.names, train, validation, val_split: None, role: None }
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

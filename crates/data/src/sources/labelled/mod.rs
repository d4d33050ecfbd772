//! Data sets whose parts are class folders, tables of names and labels, WebDataset shards or Parquet shards.
//!
//! | Module | Job |
//! |---|---|
//! | [`titles`] | what the titles of columns say |
//! | [`one_hot`], [`lists`] | labels as a column of 0 and 1 for each class, or as a list of classes |
//! | [`inventory`], [`tables`], [`layout`] | what a folder has, and which [`part`] each thing is |
//! | [`table`], [`webdataset`], [`parquet`] | each reads its files into a [`collection`] |
//! | [`labels`], [`images`] | matching a collection's labels to classes, and reading its images |

mod collection;
mod images;
mod inventory;
mod labels;
mod layout;
mod lists;
mod one_hot;
mod parquet;
mod part;
mod table;
mod tables;
mod titles;
mod webdataset;

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::folder::{self, ImageFolder};
use crate::classes::ClassList;
use crate::data_set::{DataSet, Format, LabelKind};
use crate::folder_rule::FolderRule;
use crate::hold_out::share_to_hold_out;
use crate::image_files::ImageFiles;
use crate::images::SharedImages;
use crate::request::Request;
use crate::roles::Role;
use collection::{Collection, NoLabels};
use images::ListedImages;
use layout::Candidate;
pub use layout::{Layout, NO_CLASS_FOLDERS, recognise};
use part::{LoadedPart, Part};

pub fn open(layout: Layout, request: &Request) -> Result<DataSet> {
    let Layout { root, train, is_train_named, validation } = layout;
    let has_train = train.as_ref().is_some_and(|part| !matches!(part, Part::Unusable(_)));
    // A run that has held images out is scored on those. With a share of 0 it has none.
    let holds_out = has_train && request.val_split.is_some_and(|share| share > 0.0 || request.is_for_training());
    let trains_on_folders = request.is_for_training() && matches!(train, Some(Part::ClassFolders(_)));
    let has_named_validation = validation.iter().any(|candidate| candidate.role == Role::Validation);
    let mut first_failure = None;
    for Candidate { role, part, is_usual } in validation {
        if holds_out && !is_usual {
            continue;
        }
        match part.load() {
            Ok(validation) => {
                if role == Role::Test && has_named_validation {
                    let cause = first_failure.map_or(String::new(), |error| format!(": {error:#}"));
                    log::warn!("{} is used in place of the validation images{cause}", validation.place().display());
                }
                return open_split(&root, train, validation, request);
            }
            // Class folders can be trained on whatever is beside them.
            Err(error) if error.is::<NoLabels>() || trains_on_folders => first_failure = first_failure.or(Some(error)),
            Err(error) => return Err(error),
        }
    }
    let train = match (train, first_failure) {
        (Some(train), None) => train,
        (Some(train), Some(error)) if request.is_for_training() => {
            log::warn!("the data's own validation images are not used: {error:#}");
            train
        }
        // Kaggle's test images. Another trainer's scores are withheld if nothing calls the rest validation images.
        (Some(train), Some(error)) if !has_named_validation && request.folder_rule != FolderRule::Dawnwatch => {
            log::info!("the test images are left out: {error:#}");
            train
        }
        (_, failure) => {
            let cause = failure.map_or("none was found".to_owned(), |error| format!("{error:#}"));
            return Err(anyhow!("{} has no validation images with labels: {cause}", root.display()));
        }
    };
    let train = train.load()?;
    let is_asked_for = Role::of_path(&root) == Some(Role::Training);
    if is_train_named && !is_asked_for && share_to_hold_out(request).is_none() {
        log::warn!("{} has no validation images, so the training images are scored", root.display());
    }
    let data = match train {
        LoadedPart::ClassFolders(folder) => folder::open_bare(&folder, request)?,
        LoadedPart::Collection(collection) => open_unsplit(*collection, request)?,
    };
    Ok(DataSet { role: if is_train_named { Some(Role::Training) } else { Role::of_folder(&root) }, ..data })
}

fn open_split(root: &Path, train: Option<Part>, mut validation: LoadedPart, request: &Request) -> Result<DataSet> {
    // For scoring, the training part only names the classes, and shards would take long to do that.
    let is_needed = |part: &Part| request.is_for_training() || matches!(part, Part::ClassFolders(_) | Part::Rows(_));
    let mut train = train.filter(is_needed).map(Part::load).transpose()?;
    if let (LoadedPart::ClassFolders(validation), None) = (&validation, train.as_ref().and_then(LoadedPart::collection))
    {
        return folder::open_split(root, train.as_ref().map(LoadedPart::place), validation, request);
    }
    if let (Some(train), Some(validation)) = (&train, validation.collection()) {
        warn_of_overlap(train, validation);
    }
    labels::read_lists(
        train.iter_mut().chain([&mut validation]).filter_map(LoadedPart::collection_mut).collect(),
        request,
    )?;
    let (classes, labels) = match train.as_ref().unwrap_or(&validation) {
        LoadedPart::ClassFolders(folder) => (folder::class_list(&[folder], request)?, LabelKind::Names),
        LoadedPart::Collection(main) => {
            (labels::class_list(main, validation.collection(), request)?, labels::kind(main))
        }
    };
    let description = describe(validation.place());
    let train =
        train.filter(|_| request.is_for_training()).map(|part| images_of(part, &classes, request)).transpose()?;
    let validation = Some(images_of(validation, &classes, request)?);
    let format = Format::Labelled { labels, is_split: true };
    Ok(DataSet { format, description, classes: classes.names, train, validation, val_split: None, role: None })
}

fn open_unsplit(mut collection: Collection, request: &Request) -> Result<DataSet> {
    labels::read_lists(vec![&mut collection], request)?;
    let format = Format::Labelled { labels: labels::kind(&collection), is_split: false };
    let description = describe(&collection.place);
    let classes = labels::class_list(&collection, None, request)?;
    let mut all = listed_images(collection, &classes, request)?;
    let val_split = share_to_hold_out(request);
    let (train, validation) = match val_split {
        None => (None, Some(all)),
        Some(0.0) => (Some(all), None),
        Some(share) => {
            let held_out = all.hold_out(&classes, share, request.seed);
            ensure!(
                held_out.len() > 0,
                "no class of {description} has two images, so none can be held out; add images"
            );
            (Some(all), Some(held_out))
        }
    };
    let decoding = request.folder_rule.decoding_outside_folders();
    let [train, validation] = [train, validation].map(|part| part.map(|part| part.decoded(decoding)));
    Ok(DataSet { format, description, classes: classes.names, train, validation, val_split, role: None })
}

fn describe(place: &Path) -> String {
    format!("the data set of {}", place.display())
}

fn listed_images(collection: Collection, classes: &ClassList, request: &Request) -> Result<ListedImages> {
    let class_of_label = labels::classes_of(&collection, classes)?;
    let images = ListedImages::new(collection, &class_of_label);
    if request.is_for_training() {
        images.warn_of_empty_classes(classes);
    }
    Ok(images)
}

fn images_of(part: LoadedPart, classes: &ClassList, request: &Request) -> Result<SharedImages> {
    let rule = request.folder_rule;
    Ok(match part {
        LoadedPart::ClassFolders(folder) => ImageFolder::list(&folder, classes, rule)?.decoded(rule.decoding()),
        LoadedPart::Collection(collection) => {
            listed_images(*collection, classes, request)?.decoded(rule.decoding_outside_folders())
        }
    })
}

fn warn_of_overlap(train: &LoadedPart, validation: &Collection) {
    let count = match train {
        LoadedPart::ClassFolders(folder) => validation.files().filter(|(file, _)| file.starts_with(folder)).count(),
        LoadedPart::Collection(train) => validation.files_in_common(train),
    };
    if count > 0 {
        log::warn!(
            "{count} of the validation images in {} are also among the training images of {}",
            validation.place.display(),
            train.place().display()
        );
    }
}

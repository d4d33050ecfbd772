//! Reading the images of a [`Collection`] once its labels are classes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::Xxh3;

use super::collection::{Collection, Container, Item};
use crate::classes::{ClassList, canonical};
use crate::files::read_image_file;
use crate::hold_out::hold_out;
use crate::image_files::{ImageFiles, LabelledFile};
use crate::images::{ReadError, hash_sample};
use crate::unpacked::read_shard_range;

pub struct ListedImages {
    place: PathBuf,
    containers: Arc<[Container]>,
    /// By class and then by name, as class folders would list them, so that training sees the same batches.
    items: Vec<Item>,
    /// For multi-label data: the sets of classes that the items' labels stand for, in order.
    sets: Option<Arc<[Vec<usize>]>>,
}

impl ListedImages {
    /// `classes` has the class of each of the collection's labels.
    pub fn new(collection: Collection, classes: &[usize]) -> Self {
        let mut items = collection.items;
        let set_of =
            |parts: Vec<usize>| Vec::from_iter(BTreeSet::from_iter(parts.into_iter().map(|part| classes[part])));
        let written = collection.sets.map(|sets| Vec::from_iter(sets.into_iter().map(set_of)));
        let sets = written.clone().map(|sets| BTreeSet::from_iter(sets).into_iter().collect::<Arc<[_]>>());
        for item in &mut items {
            let label = item.label as usize;
            item.label = match written.as_ref().zip(sets.as_ref()) {
                Some((written, sets)) => sets.partition_point(|set| *set < written[label]),
                None => classes[label],
            } as u32;
        }
        items.sort_unstable_by(|a, b| {
            let position = |item: &Item| (item.location.container, item.location.offset);
            (a.label, &a.name, position(a)).cmp(&(b.label, &b.name, position(b)))
        });
        Self { place: collection.place, containers: collection.containers.into(), items, sets }
    }

    /// Removes and returns the images that the same files in class folders would hold out.
    pub fn hold_out(&mut self, classes: &ClassList, share: f64, seed: u64) -> Self {
        let name_in_class_folder = |item: &Item| {
            let stem = Path::new(&*item.name).file_stem().unwrap_or_default().to_string_lossy();
            format!("{}/{stem}", classes.names[item.label as usize])
        };
        let items = hold_out(&mut self.items, |item| item.label as usize, name_in_class_folder, share, seed);
        Self { place: self.place.clone(), containers: self.containers.clone(), items, sets: None }
    }

    pub fn warn_of_empty_classes(&self, classes: &ClassList) {
        classes.warn_of_missing(self.items.iter().map(|item| item.label as usize), &self.place);
    }

    fn container(&self, item: &Item) -> &Container {
        &self.containers[item.location.container as usize]
    }

    fn bytes(&self, item: &Item) -> Result<Vec<u8>, ReadError> {
        match self.container(item) {
            Container::Folder(folder) => read_image_file(&folder.join(&*item.name)),
            Container::Shard { path, copy } => {
                let bytes = read_shard_range(path, copy.as_ref(), item.location.offset, item.location.len as usize);
                Ok(bytes.with_context(|| format!("cannot read {} from {}", item.name, path.display()))?)
            }
        }
    }

    fn size(&self, item: &Item) -> u64 {
        match self.container(item) {
            Container::Folder(folder) => fs::metadata(folder.join(&*item.name)).map_or(0, |file| file.len()),
            Container::Shard { .. } => item.location.len.into(),
        }
    }
}

impl ImageFiles for ListedImages {
    fn len(&self) -> usize {
        self.items.len()
    }

    fn name(&self, index: usize) -> String {
        self.items[index].name.to_string()
    }

    fn place(&self, index: usize) -> String {
        let item = &self.items[index];
        match self.container(item) {
            Container::Folder(folder) => folder.join(&*item.name).display().to_string(),
            Container::Shard { path, .. } => format!("{} in {}", item.name, path.display()),
        }
    }

    fn file(&self, index: usize) -> Result<LabelledFile, ReadError> {
        let item = &self.items[index];
        Ok(LabelledFile { bytes: self.bytes(item)?, label: item.label as usize })
    }

    fn version(&self, index: usize) -> Option<u64> {
        let item = &self.items[index];
        let Container::Folder(folder) = self.container(item) else { return None };
        dawnwatch_storage::file_version(&folder.join(&*item.name))
    }

    fn classes_of(&self, index: usize) -> Option<&[usize]> {
        Some(&self.sets.as_ref()?[self.items[index].label as usize])
    }

    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()> {
        self.sets.iter().for_each(|sets| hash.update(format!("{sets:?}").as_bytes()));
        for item in &self.items {
            let size = if thorough { self.size(item) } else { 0 };
            hash.update(format!("{}\t{}\t{size}\n", canonical(&item.name), item.label).as_bytes());
        }
        hash_sample(hash, self.len(), thorough, |index| self.bytes(&self.items[index]))
    }
}

//! Images with their labels as a table or a shard wrote them, before those are matched to classes.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use dawnwatch_core::config::MAX_CLASSES;
use xxhash_rust::xxh3::xxh3_64;

use super::lists::{ListSyntax, has_brackets};
use crate::classes::{MAX_NAME_BYTES, canonical};
use crate::unpacked::Unpacked;

/// What Hugging Face's data sets give an image that has no label.
const NO_LABEL: &str = "-1";
const MAX_LIST_BYTES: usize = 1 << 20;

/// Images that are there, but cannot be scored. Kaggle's test sets are like this, so it need not end a command.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoLabels(pub String);

/// Where images' bytes are.
pub enum Container {
    /// Each image is the file of its name in this folder.
    Folder(PathBuf),
    /// Each image is a range of `copy`, or of `path` if there is no copy.
    Shard { path: PathBuf, copy: Option<Unpacked> },
}

#[derive(Clone, Copy)]
pub struct Location {
    pub container: u32,
    pub offset: u64,
    pub len: u32,
}

#[derive(Clone)]
pub struct Item {
    pub name: Box<str>,
    /// An index into [`Collection::labels`], and later into the classes or their sets.
    pub label: u32,
    pub location: Location,
}

#[derive(Default)]
pub struct Collection {
    /// The table, or the first shard.
    pub place: PathBuf,
    pub containers: Vec<Container>,
    pub items: Vec<Item>,
    /// Each label once, as text.
    pub labels: Vec<String>,
    /// The names that the files give to labels that are numbers.
    pub declared_names: Option<Vec<String>>,
    /// Once labels that are lists have been split: each one's parts, as indices into `labels`. An item's label is then an
    /// index into this.
    pub sets: Option<Vec<Vec<usize>>>,
    label_indices: HashMap<String, u32>,
}

impl Collection {
    pub fn new(place: &Path) -> Self {
        Self { place: place.to_owned(), ..Self::default() }
    }

    /// The number that the next container will have.
    pub fn next_container(&self) -> u32 {
        self.containers.len() as u32
    }

    /// The location of a file in `folder`.
    pub fn in_folder(&mut self, folder: &Path) -> Location {
        let is_it = |container: &Container| matches!(container, Container::Folder(known) if known == folder);
        let container = self.containers.iter().position(is_it).unwrap_or_else(|| {
            self.containers.push(Container::Folder(folder.to_owned()));
            self.containers.len() - 1
        });
        Location { container: container as u32, offset: 0, len: 0 }
    }

    /// An empty `label` is a missing one, or an empty list.
    pub fn add(&mut self, name: &str, label: &str, location: Location) -> Result<()> {
        let limit = if has_brackets(label) { MAX_LIST_BYTES } else { MAX_NAME_BYTES };
        ensure!(label.len() <= limit, "the label of {name} is over the limit of {limit} bytes");
        let mut label = canonical(without_zero_decimals(label.trim()));
        if ["nan", "NaN", "NA", "<NA>", "N/A", "#N/A", "null", "NULL"].contains(&label.as_str()) {
            label.clear();
        }
        let label = match self.label_indices.get(&label) {
            Some(&index) => index,
            None => {
                ensure!(self.labels.len() < MAX_CLASSES, "it has more than {MAX_CLASSES} different labels, the limit");
                let index = self.labels.len() as u32;
                self.label_indices.insert(label.clone(), index);
                self.labels.push(label);
                index
            }
        };
        self.items.push(Item { name: name.into(), label, location });
        Ok(())
    }

    /// Fails with [`NoLabels`] if no image has a label, and with another error if only some have.
    pub fn checked(mut self) -> Result<Self> {
        let place = self.place.display();
        if self.labels.iter().all(|label| ["", NO_LABEL].contains(&label.as_str())) {
            bail!(NoLabels(format!("the images of {place} have no labels")));
        }
        let are_signs = self.labels.iter().all(|label| label == NO_LABEL || label == "1");
        if !are_signs || self.declared_names.is_some() {
            self.ensure_none_has(NO_LABEL)?;
        }
        if ListSyntax::of(&Vec::from_iter(self.labels.iter().map(String::as_str)), None).is_none() {
            self.ensure_none_has("")?;
        }
        self.items.shrink_to_fit();
        Ok(self)
    }

    fn first_with(&self, is_wanted: impl Fn(&str) -> bool) -> Option<&Item> {
        let label = self.labels.iter().position(|label| is_wanted(label))?;
        self.items.iter().find(|item| item.label as usize == label)
    }

    fn ensure_none_has(&self, mark_of_no_label: &str) -> Result<()> {
        let Some(Item { name, .. }) = self.first_with(|label| label == mark_of_no_label) else { return Ok(()) };
        let place = self.place.display();
        bail!("{place} has no label for {name}, though it has for other images; give it one, or take it out")
    }

    /// For labels that are taken as they are. `lists` is what they would otherwise be read as.
    pub fn ensure_one_class_each(&self, lists: Option<ListSyntax>) -> Result<()> {
        self.ensure_none_has("")?;
        let is_list = |label: &str| has_brackets(label) && lists.is_some_and(|it| it.parts(label).len() != 1);
        let Some(Item { name, .. }) = self.first_with(is_list) else { return Ok(()) };
        bail!(
            "{} gives {name} several classes or none. That is multi-label data, and this run has one class for each \
             image; give each one",
            self.place.display()
        )
    }

    /// Makes its labels the parts of its lists. Returns whether any list has more or fewer than one.
    pub fn split_lists(&mut self, syntax: ListSyntax) -> bool {
        let lists = std::mem::take(&mut self.labels);
        let width = lists.first().and_then(|list| syntax.width(list));
        if let Some(width) = width.filter(|_| self.declared_names.is_none()) {
            self.labels = (0..width).map(|class| class.to_string()).collect();
        }
        self.label_indices = self.labels.iter().cloned().zip(0..).collect();
        let mut index_of = |part: String| {
            *self.label_indices.entry(part).or_insert_with_key(|part| {
                self.labels.push(part.clone());
                self.labels.len() as u32 - 1
            }) as usize
        };
        let sets = lists.iter().map(|list| syntax.parts(list).into_iter().map(&mut index_of).collect());
        self.sets.insert(sets.collect()).iter().any(|set| set.len() != 1)
    }

    /// For lists that each have one part.
    pub fn unwrap_sets(&mut self) {
        for (item, sets) in self.items.iter_mut().zip(self.sets.take().iter().cycle()) {
            item.label = sets[item.label as usize][0] as u32;
        }
    }

    /// Keeps one of the items that name the same file.
    pub fn remove_repeats(&mut self) -> Result<()> {
        let is_same_file = |a: &Item, b: &Item| a.location.container == b.location.container && a.name == b.name;
        self.items.sort_unstable_by(|a, b| (a.location.container, &a.name).cmp(&(b.location.container, &b.name)));
        let conflict = self.items.array_windows().find(|[a, b]| is_same_file(a, b) && a.label != b.label);
        if let Some([a, b]) = conflict {
            let [first, second] = [a, b].map(|item| &self.labels[item.label as usize]);
            bail!("it gives {} two labels, `{first}` and `{second}`; keep one row for each image", a.name);
        }
        self.items.dedup_by(|a, b| is_same_file(a, b));
        Ok(())
    }

    pub fn files_in_common(&self, other: &Self) -> usize {
        let hash = |file: &Path| xxh3_64(file.as_os_str().as_encoded_bytes());
        let own: HashSet<u64> = self.files().map(|(file, _)| hash(&file)).collect();
        other.files().filter(|(file, _)| own.contains(&hash(file))).count()
    }

    /// Whether `whole` has each of its files, with the same label.
    pub fn is_part_of(&self, whole: &Self) -> bool {
        let all: HashSet<_> = whole.files().collect();
        self.files().all(|file| all.contains(&file))
    }

    /// The path and the label of each image that is a file of its own. It is for before any lists are split.
    pub fn files(&self) -> impl Iterator<Item = (PathBuf, &str)> {
        self.items.iter().filter_map(|item| match &self.containers[item.location.container as usize] {
            Container::Folder(folder) => Some((folder.join(&*item.name), self.labels[item.label as usize].as_str())),
            Container::Shard { .. } => None,
        })
    }
}

/// pandas writes whole numbers as `3.0` once a column has had a gap.
fn without_zero_decimals(label: &str) -> &str {
    label.strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok()).unwrap_or(label)
}

//! Class names, and matching folders to them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{MAX_CLASSES, text};
use unicode_normalization::UnicodeNormalization;

pub(super) const MAX_NAME_BYTES: usize = 2000;

/// Column titles that people put above a list of classes.
const TITLES: [&str; 12] = [
    "class",
    "classes",
    "classname",
    "classnames",
    "name",
    "names",
    "label",
    "labels",
    "category",
    "categories",
    "synset",
    "wnid",
];

/// Class names in label order.
#[derive(Clone, Debug, PartialEq)]
pub struct ClassList {
    pub names: Vec<String>,
    /// Where they came from, for messages.
    pub origin: String,
}

/// What sorts names in timm's natural order: each run of other characters, with the number that follows it.
pub(super) fn natural_key(name: &str) -> Vec<(String, Option<(usize, String)>)> {
    let lower = name.to_lowercase();
    let mut key = Vec::new();
    let mut rest = lower.as_str();
    loop {
        let (text, from_digits) = rest.split_at(rest.find(|c: char| c.is_ascii_digit()).unwrap_or(rest.len()));
        rest = from_digits.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &from_digits[..from_digits.len() - rest.len()];
        if digits.is_empty() {
            key.push((text.to_owned(), None));
            return key;
        }
        // By length and then as text, so that a number may have any length.
        let number = digits.trim_start_matches('0');
        key.push((text.to_owned(), Some((number.len(), number.to_owned()))));
    }
}

/// `None` unless a label is written as a class's number would be.
pub(super) fn number(label: &str) -> Option<usize> {
    label.parse().ok().filter(|&number: &usize| number < MAX_CLASSES && number.to_string() == label)
}

/// A name in Unicode's composed form. macOS stores accents apart from their letters, and Linux as they were typed.
pub fn canonical(name: &str) -> String {
    name.nfc().collect()
}

impl ClassList {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?, format!("--classes {}", path.display()))
    }

    /// Takes each name as it is.
    pub fn of_names<'a>(names: impl IntoIterator<Item = &'a str>, origin: String) -> Result<Self> {
        let names: Vec<&str> = names.into_iter().take(MAX_CLASSES + 1).collect();
        if let Some(index) = names.iter().position(|name| name.len() > MAX_NAME_BYTES) {
            bail!(
                "name {} in {origin} has {} bytes, and the limit is {MAX_NAME_BYTES}; write one name a line",
                index + 1,
                names[index].len()
            );
        }
        let names: Vec<String> = names.into_iter().map(canonical).collect();
        ensure!(!names.is_empty(), "{origin} names no class; write one name a line, in label order");
        ensure!(names.len() <= MAX_CLASSES, "{origin} names more than {MAX_CLASSES} classes, the limit");
        Ok(Self { names, origin })
    }

    fn parse(text: &str, origin: String) -> Result<Self> {
        let cells = text.lines().map(text::only_cell);
        Self::of_names(cells.filter(|cell| !cell.is_empty() && !cell.starts_with('#') && *cell != "sep="), origin)
    }

    /// The list without a column title, unless a folder shows that to be a class.
    pub(super) fn without_title(&self, folders: &[String]) -> Self {
        let first = &self.names[0];
        let word = first.to_lowercase().replace(['_', ' ', '-', ':'], "");
        let is_title = TITLES.contains(&word.as_str()) && !folders.contains(first) && self.names.len() > 1;
        let names = if is_title { &self.names[1..] } else { &self.names[..] };
        Self { names: names.to_vec(), origin: self.origin.clone() }
    }

    /// The label of each name: by its exact spelling, or else in another letter case.
    pub(super) fn find_each(&self, names: &[String]) -> Result<Vec<Option<usize>>> {
        let mut by_name: HashMap<&str, Vec<usize>> = HashMap::new();
        let mut by_lower_name: HashMap<String, Vec<usize>> = HashMap::new();
        for (label, name) in self.names.iter().enumerate() {
            by_name.entry(name).or_default().push(label);
            by_lower_name.entry(name.to_lowercase()).or_default().push(label);
        }
        let label = |name: &String| {
            let found = by_name.get(name.as_str()).or_else(|| by_lower_name.get(&name.trim().to_lowercase()));
            match found.map(Vec::as_slice) {
                Some(&[label]) => Ok(Some(label)),
                Some(_) => bail!("{} names the class `{name}` more than once; name it once", self.origin),
                None => Ok(None),
            }
        };
        names.iter().map(label).collect()
    }

    /// The label of each folder in `parent`.
    pub(super) fn labels(&self, folders: &[String], parent: &Path) -> Result<Vec<usize>> {
        let required = |(label, folder): (Option<usize>, &String)| {
            label.with_context(|| {
                format!(
                    "the folder {} is not among the classes of {} (the first is `{}`). Rename or remove it, or give \
                     --classes a file with one folder name a line and nothing else",
                    parent.join(folder).display(),
                    self.origin,
                    self.names[0]
                )
            })
        };
        self.find_each(folders)?.into_iter().zip(folders).map(required).collect()
    }

    /// Warns of the classes that are not among the labels of the images in `place`.
    pub(super) fn warn_of_missing(&self, labels: impl Iterator<Item = usize>, place: &Path) {
        let mut has_images = vec![false; self.names.len()];
        for label in labels {
            has_images[label] = true;
        }
        let empty: Vec<usize> = (0..has_images.len()).filter(|&label| !has_images[label]).collect();
        if let Some(&first) = empty.first() {
            log::warn!(
                "{} has no images of {} of the {} classes, such as `{}`",
                place.display(),
                empty.len(),
                self.names.len(),
                self.names[first]
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn labels(text: &str) -> Result<Vec<usize>> {
        let folders = ["café".to_owned(), "Dog".to_owned()];
        ClassList::parse(text, "the list".into())?.without_title(&folders).labels(&folders, Path::new("data"))
    }

    #[test]
    fn lists_are_read_as_people_save_them() {
        for text in ["Dog\ncafé", "\n Dog \n\ncafe\u{301}\n\n", "Class name\n\"dog\",,\nCAFÉ;", "# mine\nDog\ncafé\n"]
        {
            assert_eq!(labels(text).unwrap(), [1, 0], "{text:?}");
        }
    }

    #[test]
    fn natural_order_is_timms() {
        // As `sorted(names, key=timm.utils.natural_key)` gives them.
        let expected = ["9", "10", "ant", "Bee", "c", "c02", "c2x", "C10", "c_1", "cat"];
        let mut names = expected;
        names.sort_unstable();
        names.sort_by_key(|name| natural_key(name));
        assert_eq!(names, expected);
    }

    #[test]
    fn other_shapes_are_refused_with_the_cause() {
        for (text, cause) in [
            ("Dog,café", "one folder name a line"),
            ("0 Dog\n1 café", "`0 Dog`"),
            ("Dog\nDog\ncafé", "more than once"),
            ("\n", "no class"),
        ] {
            let message = labels(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_list_never_gives_two_folders_one_label(bytes in damaged("name\nDog\ncafé\n".into())) {
            prop_assert!(labels(&text::decode(&bytes)).map_or(true, |labels| labels[0] != labels[1]));
        }
    }
}

//! `--slices`: accuracy by groups of images that a table names.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::xxh3_64;

use super::predictions::Prediction;
use crate::config::text;
use crate::progress::counted;
use crate::run::score::Slice;
use crate::table::{Table, key};

/// In order of preference.
const IMAGE_TITLES: [&str; 12] = [
    "image",
    "images",
    "imagename",
    "imagepath",
    "imageid",
    "file",
    "filename",
    "filepath",
    "path",
    "img",
    "name",
    "id",
];
const MAX_GROUPS: usize = 1000;
const BLANK: &str = "(blank)";
const UNLISTED: &str = "(not listed)";

pub struct Slices {
    /// Without counts.
    groups: Vec<Slice>,
    /// For each attribute, each image's group.
    members: Vec<Vec<u16>>,
    pub fingerprint: String,
}

fn plain(name: &str) -> String {
    name.nfc().collect::<String>().replace('\\', "/")
}

/// Finds images by their names, or by as much of them as is unambiguous.
struct Index(HashMap<String, Option<usize>>);

impl Index {
    fn new(names: &[String]) -> Self {
        let mut index = HashMap::new();
        for (at, name) in names.iter().map(|name| plain(name).to_lowercase()).enumerate() {
            let file = name.rsplit('/').next().unwrap_or_default();
            for form in [&*name, file, file.rsplit_once('.').map_or(file, |(stem, _)| stem)] {
                index
                    .entry(form.to_owned())
                    .and_modify(|only: &mut Option<_>| *only = only.filter(|&only| only == at))
                    .or_insert(Some(at));
            }
        }
        // A name as it really is always finds its image.
        index.extend(names.iter().enumerate().map(|(at, name)| (plain(name), Some(at))));
        Self(index)
    }

    /// `Err` if several images fit.
    fn find(&self, cell: &str) -> Result<Option<usize>, ()> {
        let path = plain(cell);
        let path = path.trim_start_matches("./");
        // Folders above the class are dropped, unless they show a training image.
        let tails = std::iter::once(0)
            .chain(path.match_indices('/').map(|(at, _)| at + 1).filter(|&at| path[at..].contains('/')));
        let found = tails
            .into_iter()
            .find_map(|at| Some((at, self.0.get(&path[at..]).or(self.0.get(&path[at..].to_lowercase()))?)));
        match found {
            Some((at, _))
                if path[..at].to_lowercase().rsplit('/').nth(1).is_some_and(|folder| folder.starts_with("train")) =>
            {
                Ok(None)
            }
            Some((_, only)) => only.map(Some).ok_or(()),
            None => Ok(None),
        }
    }
}

impl Slices {
    /// `names` are the validation images'.
    pub fn read(path: &Path, names: &[String]) -> Result<Self> {
        Self::parse(&text::read(path).context("--slices")?, names)
            .with_context(|| format!("cannot use --slices {}", path.display()))
    }

    fn parse(text: &str, names: &[String]) -> Result<Self> {
        let image_column =
            |keys: &[String]| IMAGE_TITLES.iter().find_map(|title| keys.iter().position(|key| key == title));
        let is_header =
            |keys: &[String]| image_column(keys).is_some() && keys.iter().filter(|key| !key.is_empty()).count() > 1;
        let table = Table::find(text, is_header)?
            .context("no line near its top is a header with a column `image` and one or more others; add one")?;
        let keys: Vec<_> = table.header.iter().map(|title| key(title)).collect();
        let images = image_column(&keys).unwrap_or_default();
        let attributes: Vec<_> =
            (0..keys.len()).filter(|&column| column != images && !keys[column].is_empty()).collect();

        let (index, mut rows, mut strangers) = (Index::new(names), vec![None; names.len()], Vec::new());
        for row in &table.rows {
            let (cell, line) = (row.cell(images), row.line);
            let Ok(found) = index.find(cell) else {
                bail!("line {line}: several images are called `{cell}`; write CLASS/FILE")
            };
            let Some(at) = found else {
                strangers.push(row);
                continue;
            };
            let earlier = *rows[at].get_or_insert(row);
            let agrees = attributes.iter().all(|&column| earlier.cell(column).eq_ignore_ascii_case(row.cell(column)));
            ensure!(agrees, "lines {} and {line} say different things of {}; remove one", earlier.line, names[at]);
        }
        let unlisted = rows.iter().filter(|row| row.is_none()).count();
        ensure!(
            unlisted < names.len(),
            "it names no validation image; they are called like `{}`",
            names.first().map_or("", String::as_str)
        );
        if let Some(first) = strangers.first() {
            let rows = counted(strangers.len(), "row");
            log::warn!(
                "--slices: {rows} not of a validation image, such as `{}` in line {}",
                first.cell(images),
                first.line
            );
        }
        if unlisted > 0 {
            log::warn!("--slices leaves out {}, grouped as {UNLISTED}", counted(unlisted, "validation image"));
        }

        let (mut groups, mut members) = (Vec::new(), Vec::new());
        for column in attributes {
            let attribute = &table.header[column];
            ensure!(
                keys.iter().filter(|key| **key == keys[column]).count() == 1,
                "it has two columns `{attribute}`; rename one"
            );
            let mut known = HashMap::new();
            let group_of = |row: &Option<&crate::table::Row>| {
                let value =
                    row.map_or(UNLISTED, |row| Some(row.cell(column)).filter(|cell| !cell.is_empty()).unwrap_or(BLANK));
                let group = *known.entry(value.nfc().collect::<String>().to_lowercase()).or_insert_with(|| {
                    groups.push(Slice {
                        attribute: attribute.clone(),
                        value: value.nfc().collect(),
                        ..Slice::default()
                    });
                    groups.len() - 1
                });
                ensure!(
                    group < MAX_GROUPS,
                    "with the column `{attribute}` it has more than the limit of {MAX_GROUPS} groups; remove or bin that"
                );
                Ok(group as u16)
            };
            members.push(rows.iter().map(group_of).collect::<Result<Vec<_>>>()?);
        }
        let fingerprint = format!("{:016x}", xxh3_64(&serde_json::to_vec(&(&groups, &members))?));
        Ok(Self { groups, members, fingerprint })
    }

    pub fn count(&self, predictions: &[Prediction]) -> Vec<Slice> {
        let mut groups = self.groups.clone();
        for (prediction, members) in
            predictions.iter().flat_map(|prediction| self.members.iter().map(move |members| (prediction, members)))
        {
            let (group, [top1, top5]) = (&mut groups[usize::from(members[prediction.index])], prediction.hits());
            group.images += 1;
            group.top1_correct += top1;
            group.top5_correct += top5;
        }
        groups
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const PLAIN: &str = "image,light,site\ncat/a.png,day,x\ncat/b.png,night,x\ndog/b.png,day,\n";

    fn parse(text: &str) -> Result<Vec<String>> {
        let slices = Slices::parse(text, &["cat/a.png", "cat/b.png", "dog/b.png", "dog/c.png"].map(String::from))?;
        // Only the first image is right.
        let predictions: Vec<_> = (0..4).map(|index| Prediction::new(index, index.min(1), &[1.0, 0.0])).collect();
        let describe = |slice: Slice| {
            format!("{}={} {}/{}", slice.attribute, slice.value, slice.top1_correct, slice.images).to_lowercase()
        };
        Ok(slices.count(&predictions).into_iter().map(describe).collect())
    }

    #[test]
    fn every_spelling_gives_the_same_groups() {
        let expected = [
            "light=day 1/2",
            "light=night 0/1",
            "light=(not listed) 0/1",
            "site=x 1/2",
            "site=(blank) 0/1",
            "site=(not listed) 0/1",
        ];
        for text in [
            PLAIN.to_owned(),
            PLAIN.to_uppercase().replace(',', "\t"),
            format!("Image slices, by hand\n\n{};;\n", PLAIN.replace(',', "; ")),
            PLAIN.replace("cat/", "C:\\data\\val\\cat\\").replace("dog/", "./dog/") + "train/cat/a.png,night,y\n",
            PLAIN.replace("cat/a.png", "a").replace("day,\n", "Day\n"),
            "light,File name,site\nday,dog/b.png,\nday,a.png,x\nnight,cat/b.png,x\nday,cat/a.png,x".into(),
        ] {
            assert_eq!(parse(&text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn what_is_doubtful_is_refused() {
        for (text, cause) in [
            (PLAIN.replace("dog/b", "b"), "line 4: several images"),
            (PLAIN.replace("dog/b", "cat/b"), "lines 3 and 4"),
            (PLAIN.replace(".png", ".gif"), "like `cat/a.png`"),
            (PLAIN.replace("image,light,site\n", ""), "header"),
            (PLAIN.replace("site", "Light"), "two columns"),
            (PLAIN.replace(",night", ",\"night"), "line 3 opens a quotation"),
        ] {
            let message = parse(&text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_table_is_refused_or_has_groups(bytes in damaged(PLAIN.into())) {
            prop_assert!(parse(&text::decode(&bytes)).map_or(true, |groups| !groups.is_empty()));
        }
    }
}

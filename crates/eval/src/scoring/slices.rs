//! `--slices`: accuracy by groups of images that a table names.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::text;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::tally::Slice;
use dawnwatch_core::table::{Row, Table, key};
use dawnwatch_metrics::Answers;
use serde::Serialize;
use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::xxh3_64;

use super::counting;

/// What the column of images may be called, in order of preference.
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
    /// Each value of each attribute.
    groups: Vec<(String, String)>,
    /// For each attribute, each image's group.
    members: Vec<Vec<u16>>,
    pub fingerprint: String,
}

fn normalized(name: &str) -> String {
    name.nfc().collect::<String>().replace('\\', "/")
}

#[derive(Clone, Copy, PartialEq)]
enum Match {
    Image(usize),
    Several,
    None,
}

/// Finds images by their names, or by as much of a name as is unambiguous.
struct ImageIndex(HashMap<String, Match>);

impl ImageIndex {
    fn new(names: &[String]) -> Self {
        let mut index = HashMap::new();
        for (image, name) in names.iter().enumerate() {
            let path = normalized(name).to_lowercase();
            let file = path.rsplit('/').next().unwrap_or_default();
            let stem = file.rsplit_once('.').map_or(file, |(stem, _)| stem);
            for form in [&*path, file, stem] {
                let found = index.entry(form.to_owned()).or_insert(Match::Image(image));
                if *found != Match::Image(image) {
                    *found = Match::Several;
                }
            }
        }
        // An exact name always finds its image.
        for (image, name) in names.iter().enumerate() {
            index.insert(normalized(name), Match::Image(image));
        }
        Self(index)
    }

    fn find(&self, cell: &str) -> Match {
        let path = normalized(cell);
        let path = path.trim_start_matches("./");
        // Folders above the class are dropped one at a time.
        let after_each_folder = path.match_indices('/').map(|(slash, _)| slash + 1);
        for start in std::iter::once(0).chain(after_each_folder.filter(|&start| path[start..].contains('/'))) {
            let (dropped, rest) = path.split_at(start);
            if let Some(&found) = self.0.get(rest).or(self.0.get(&rest.to_lowercase())) {
                let split_folder = dropped.rsplit('/').nth(1).unwrap_or_default();
                let is_training_image = split_folder.to_lowercase().starts_with("train");
                return if is_training_image { Match::None } else { found };
            }
        }
        Match::None
    }
}

fn image_column(keys: &[String]) -> Option<usize> {
    IMAGE_TITLES.iter().find_map(|title| keys.iter().position(|key| key == title))
}

fn is_header(keys: &[String]) -> bool {
    image_column(keys).is_some() && keys.iter().filter(|key| !key.is_empty()).count() > 1
}

/// Each validation image's row, if the table has one.
fn rows_by_image<'a>(
    table: &'a Table,
    image_column: usize,
    attributes: &[usize],
    names: &[String],
) -> Result<Vec<Option<&'a Row>>> {
    let index = ImageIndex::new(names);
    let mut rows = vec![None; names.len()];
    let mut unmatched = Vec::new();
    for row in &table.rows {
        let cell = row.cell(image_column);
        match index.find(cell) {
            Match::Several => bail!("line {}: several images are called `{cell}`; write CLASS/FILE", row.line),
            Match::None => unmatched.push(row),
            Match::Image(image) => {
                let earlier = *rows[image].get_or_insert(row);
                ensure!(
                    attributes.iter().all(|&column| earlier.cell(column).eq_ignore_ascii_case(row.cell(column))),
                    "lines {} and {} say different things of {}; remove one",
                    earlier.line,
                    row.line,
                    names[image]
                );
            }
        }
    }
    let unlisted = rows.iter().filter(|row| row.is_none()).count();
    ensure!(
        unlisted < names.len(),
        "it names no validation image; they are called like `{}`",
        names.first().map_or("", String::as_str)
    );
    if let Some(first) = unmatched.first() {
        let count = counted(unmatched.len(), "row");
        let example = first.cell(image_column);
        log::warn!("--slices: {count} not of a validation image, such as `{example}` in line {}", first.line);
    }
    if unlisted > 0 {
        log::warn!("--slices leaves out {}, grouped as {UNLISTED}", counted(unlisted, "validation image"));
    }
    Ok(rows)
}

/// Adds a group for each of an attribute's values, and returns each image's group.
fn group_by(
    attribute: &str,
    column: usize,
    rows: &[Option<&Row>],
    groups: &mut Vec<(String, String)>,
) -> Result<Vec<u16>> {
    let mut group_of_value = HashMap::new();
    let mut members = Vec::with_capacity(rows.len());
    for row in rows {
        let value: String = match row.map(|row| row.cell(column)) {
            None => UNLISTED.to_owned(),
            Some("") => BLANK.to_owned(),
            Some(cell) => cell.nfc().collect(),
        };
        let group = *group_of_value.entry(value.to_lowercase()).or_insert(groups.len());
        if group == groups.len() {
            ensure!(
                group < MAX_GROUPS,
                "with the column `{attribute}` it has more than the limit of {MAX_GROUPS} groups; remove or bin that"
            );
            groups.push((attribute.to_owned(), value));
        }
        members.push(group as u16);
    }
    Ok(members)
}

/// Scores store it, so what is hashed must stay as it is.
fn fingerprint(groups: &[(String, String)], members: &[Vec<u16>]) -> Result<String> {
    #[derive(Default, Serialize)]
    struct Group<'a> {
        attribute: &'a str,
        value: &'a str,
        images: u64,
        top1_correct: u64,
        top5_correct: u64,
    }
    let groups = Vec::from_iter(groups.iter().map(|(attribute, value)| Group { attribute, value, ..Group::default() }));
    Ok(format!("{:016x}", xxh3_64(&serde_json::to_vec(&(groups, members))?)))
}

impl Slices {
    /// `names` are those of the validation images.
    pub fn read(path: &Path, names: &[String]) -> Result<Self> {
        let text = text::read(path).context("--slices")?;
        Self::parse(&text, names).with_context(|| format!("cannot use --slices {}", path.display()))
    }

    fn parse(text: &str, names: &[String]) -> Result<Self> {
        let table = Table::find(text, is_header)?
            .context("no line near its top is a header with a column `image` and one or more others; add one")?;
        let keys: Vec<_> = table.header.iter().map(|title| key(title)).collect();
        let image_column = image_column(&keys).unwrap_or_default();
        let attributes: Vec<_> =
            (0..keys.len()).filter(|&column| column != image_column && !keys[column].is_empty()).collect();
        let rows = rows_by_image(&table, image_column, &attributes, names)?;

        let mut groups = Vec::new();
        let mut members = Vec::new();
        for column in attributes {
            let attribute = &table.header[column];
            let is_unique = keys.iter().filter(|key| **key == keys[column]).count() == 1;
            ensure!(is_unique, "it has two columns `{attribute}`; rename one");
            members.push(group_by(attribute, column, &rows, &mut groups)?);
        }
        Ok(Self { fingerprint: fingerprint(&groups, &members)?, groups, members })
    }

    pub fn measure(&self, answers: &Answers) -> Vec<Slice> {
        let mut rows = vec![Vec::new(); self.groups.len()];
        for (row, members) in (0..answers.len()).flat_map(|row| self.members.iter().map(move |it| (row, it))) {
            rows[usize::from(members[answers.index(row)])].push(row);
        }
        let measured = |((attribute, value), rows): ((String, String), Vec<usize>)| {
            let [top1_correct, top5_correct] =
                counting::correct(answers, rows.iter().copied()).map_or([None; 2], |it| it.map(Some));
            let images = rows.len() as u64;
            Slice { attribute, value, images, top1_correct, top5_correct, metrics: counting::metrics(answers, rows) }
        };
        self.groups.iter().cloned().zip(rows).map(measured).collect()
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
        let answers =
            Answers::of_logits(&[0, 1, 1, 1].map(dawnwatch_metrics::Label::One), 2, [1.0, 0.0].repeat(4), 0.5);
        let describe = |slice: Slice| {
            format!("{}={} {}/{}", slice.attribute, slice.value, slice.top1_correct.unwrap(), slice.images)
                .to_lowercase()
        };
        Ok(slices.measure(&answers).into_iter().map(describe).collect())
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

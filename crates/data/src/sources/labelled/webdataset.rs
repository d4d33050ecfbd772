//! WebDataset's tar shards: an image and its label are neighbours whose names agree up to the first dot.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::json;
use serde_json::Value;
use tar::{Archive, Entries, Entry};

use super::collection::{Collection, Container, Location};
use crate::decode::MAX_FILE_BYTES;
use crate::files::{Decompressed, has_image_extension, lower_name, warn_of_missing_shards};
use crate::unpacked::Unpacked;

/// How many members are looked at to tell a shard from another archive.
const PROBED_MEMBERS: usize = 16;
const MAX_LABEL_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: u64 = 512;
/// The extensions that WebDataset decodes as a whole number.
const LABEL_EXTENSIONS: [&str; 4] = ["cls", "cls2", "class", "label"];
const LABEL_KEYS: [&str; 6] = ["label", "cls", "class", "class_id", "target", "labels"];

pub fn has_tar_extension(path: &Path) -> bool {
    let name = lower_name(path);
    [".tar", ".tar.gz", ".tgz"].iter().any(|extension| name.ends_with(extension))
}

/// Whether an archive begins with an image that has a label beside it.
pub fn is_shard(path: &Path) -> bool {
    let probe = || -> Result<bool> {
        let mut archive = Archive::new(Decompressed::open(path)?.reader);
        let mut sample = Sample::default();
        for entry in archive.entries()?.take(PROBED_MEMBERS) {
            sample.add(entry?, 0)?;
            if sample.image.is_some() && sample.label.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    };
    probe().unwrap_or(false)
}

pub fn read(shards: &[PathBuf]) -> Result<Collection> {
    warn_of_missing_shards(shards);
    let mut collection = Collection::new(&shards[0]);
    for path in shards {
        read_shard(path, &mut collection).with_context(|| format!("cannot use {}", path.display()))?;
    }
    collection.checked()
}

fn read_shard(path: &Path, collection: &mut Collection) -> Result<()> {
    const DAMAGED: &str = "it is damaged or cut short; copy it again";
    let mut content = Decompressed::open(path)?;
    let (copy, file) = if content.was_compressed {
        let (copy, mut file) = Unpacked::new().context("cannot unpack it; set TMPDIR")?;
        io::copy(&mut content.reader, &mut file).context("cannot unpack it; copy it again, or set TMPDIR")?;
        file.rewind()?;
        (Some(copy), file)
    } else {
        (None, File::open(path)?)
    };
    let mut archive = Archive::new(file);
    let end =
        read_members(archive.entries_with_seek()?, collection).map_err(|error| match error.is::<io::Error>() {
            true => anyhow::anyhow!(DAMAGED),
            false => error,
        })?;
    // An archive ends with a block of zeros, so one that was cut between two members shows it too.
    ensure!(archive.into_inner().seek(io::SeekFrom::End(0))? >= end + BLOCK_BYTES, DAMAGED);
    collection.containers.push(Container::Shard { path: path.to_owned(), copy });
    Ok(())
}

/// Returns where the last member ends.
fn read_members(entries: Entries<File>, collection: &mut Collection) -> Result<u64> {
    let mut sample = Sample::default();
    let mut end = 0;
    for entry in entries {
        let entry = entry?;
        end = entry.raw_file_position().saturating_add(entry.size());
        if let Some(finished) = sample.add(entry, collection.next_container())? {
            finished.add_to(collection)?;
        }
    }
    sample.add_to(collection)?;
    Ok(end)
}

/// The members that have one key.
#[derive(Default)]
struct Sample {
    key: String,
    image: Option<(String, Location)>,
    label: Option<String>,
}

impl Sample {
    /// Returns the sample so far, if `entry` begins the next one.
    fn add(&mut self, mut entry: Entry<impl Read>, container: u32) -> Result<Option<Self>> {
        let path = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        let file_name = path.rsplit('/').next().unwrap_or_default();
        let Some((stem, extension)) = file_name.split_once('.') else { return Ok(None) };
        if stem.is_empty() || !entry.header().entry_type().is_file() {
            return Ok(None);
        }
        let key = &path[..path.len() - extension.len() - 1];
        let next = || Self { key: key.to_owned(), ..Self::default() };
        let finished = (key != self.key).then(|| std::mem::replace(self, next()));
        let kind = extension.rsplit('.').next().unwrap_or_default().to_lowercase();
        if has_image_extension(Path::new(file_name)) {
            ensure!(entry.size() <= MAX_FILE_BYTES, "{path} is over the limit of 256 MiB for an image");
            if let Some((first, _)) = &self.image {
                bail!("{first} and {path} are one sample, since their names agree up to the first dot; keep one image");
            }
            let location = Location { container, offset: entry.raw_file_position(), len: entry.size() as u32 };
            self.image = Some((path, location));
        } else if LABEL_EXTENSIONS.contains(&kind.as_str()) {
            self.label = Some(read_text(&mut entry, &path)?);
        } else if kind == "json" && self.label.is_none() {
            let value = json::parse(&read_text(&mut entry, &path)?).with_context(|| format!("cannot read {path}"))?;
            self.label = LABEL_KEYS.iter().find_map(|key| label_text(&value[key]));
        }
        Ok(finished)
    }

    fn add_to(self, collection: &mut Collection) -> Result<()> {
        match (self.image, self.label) {
            (Some((name, location)), label) => collection.add(&name, &label.unwrap_or_default(), location),
            (None, Some(_)) => bail!(
                "the sample {} has a label and no image file. Write it with a JPEG or PNG, next to its label",
                self.key
            ),
            (None, None) => Ok(()),
        }
    }
}

fn read_text(entry: &mut Entry<impl Read>, path: &str) -> Result<String> {
    ensure!(entry.size() <= MAX_LABEL_BYTES, "{path} is over the limit of 1 MiB for a label");
    Ok(io::read_to_string(entry)?)
}

fn label_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Array(_) => Some(value.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn shard() -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, content) in [("a.cls", "3"), ("a.png", "A"), ("b.jpg", "B"), ("b.json", r#"{"label": "cat"}"#)] {
            let mut header = tar::Header::new_ustar();
            header.set_size(content.len() as u64);
            builder.append_data(&mut header, name, content.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn names_and_labels(bytes: &[u8]) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let Collection { items, labels, .. } = read(&[file.path().to_owned()])?;
        Ok(items.iter().map(|item| format!("{} {}", item.name, labels[item.label as usize])).collect())
    }

    #[test]
    fn a_shard_that_is_cut_anywhere_is_refused() {
        assert_eq!(names_and_labels(&shard()).unwrap(), ["a.png 3", "b.jpg cat"]);
        for len in (0..=4096).step_by(128) {
            assert!(names_and_labels(&shard()[..len]).is_err(), "{len}");
        }
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn a_damaged_shard_never_loses_an_image(bytes in damaged(shard())) {
            prop_assert!(names_and_labels(&bytes).map_or(true, |items| items.len() == 2));
        }
    }
}

//! `audit/labels.tsv` and `audit/duplicates.tsv`. People note their verdicts in them, so an edited one is kept.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::names::set_aside;
use dawnwatch_core::run::private::GITIGNORE;
use dawnwatch_core::run::{parse_versioned, versioned};
use dawnwatch_models::checkpoint::weights::hash;
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};

pub const LABELS: &str = "labels.tsv";
pub const DUPLICATES: &str = "duplicates.tsv";
const RECORD: &str = "audit.json";
const MAX_BYTES: u64 = 4 << 30;

/// A stored format.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The hash of each table as it was written.
    files: BTreeMap<String, String>,
}

/// A spreadsheet would run some names as formulas.
pub fn text_cell(text: String) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text }
}

pub fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().delimiter(b'\t').from_writer(Vec::new());
    writer.write_record(titles)?;
    for row in rows {
        writer.write_record(row)?;
    }
    Ok(writer.into_inner()?)
}

/// A table without content is removed. If an earlier audit had it, that one knew more, and its tables are set aside.
pub fn publish(storage: &dyn Storage, folder: &str, tables: [(&str, Option<Vec<u8>>); 2]) -> Result<()> {
    let path = |name: &str| format!("{folder}/{name}");
    if storage.stat(folder)?.is_none() {
        storage.publish(&path(GITIGNORE), b"*\n")?;
    }
    let earlier = storage.read(&path(RECORD), MAX_BYTES)?.and_then(|bytes| parse_versioned::<Record>(&bytes).ok());
    let (earlier, mut record) = (earlier.unwrap_or_default(), Record::default());
    let knows_less = tables.iter().any(|(name, content)| content.is_none() && earlier.files.contains_key(*name));
    for (name, content) in tables {
        let found = storage.read(&path(name), MAX_BYTES)?;
        if knows_less && found.is_some() {
            let kept = set_aside(storage, &path(name))?;
            log::warn!("the earlier {name} had the training images too, and is kept as {}", storage.locate(&kept));
        } else if found
            .is_some_and(|found| earlier.files.get(name) != Some(&hash(&found)) && content.as_ref() != Some(&found))
        {
            let kept = set_aside(storage, &path(name))?;
            log::warn!("{} is not as an audit wrote it, and is kept as {kept}", storage.locate(&path(name)));
        }
        match content {
            Some(content) => {
                storage.publish(&path(name), &content)?;
                record.files.insert(name.to_owned(), hash(&content));
            }
            None => storage.delete(&path(name))?,
        }
    }
    storage.publish(&path(RECORD), &serde_json::to_vec(&versioned(&record))?)
}

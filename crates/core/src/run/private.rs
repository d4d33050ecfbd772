//! Keeping pictures, checkpoints and paths out of what a trainer uploads, or git adds.

use anyhow::Result;
use dawnwatch_storage::Storage;

use super::basis::{Basis, Topic};
use super::names::PRIVATE;
use crate::config::Origin;

pub const GITIGNORE: &str = ".gitignore";

/// To be called before anything is written in [`PRIVATE`].
pub fn make_folder(storage: &dyn Storage) -> Result<()> {
    let name = format!("{PRIVATE}/{GITIGNORE}");
    if storage.stat(&name)?.is_some() {
        return Ok(());
    }
    // Another evaluator may be writing it too.
    storage.publish(&name, b"*\n").or_else(|error| storage.stat(&name)?.map(drop).ok_or(error))
}

/// Names a folder in the `.gitignore` above it, which is the only one that the Hugging Face Hub reads.
pub fn keep_from_hub(storage: &dyn Storage, folder: &str) -> Result<()> {
    let (present, line) = (storage.read(GITIGNORE, u64::MAX)?.unwrap_or_default(), format!("/{folder}/"));
    if String::from_utf8_lossy(&present).lines().any(|it| it == line) {
        return Ok(());
    }
    let gap = if present.is_empty() { "" } else { "\n" };
    storage.publish(GITIGNORE, &[present, format!("{gap}# dawnwatch\n{line}\n").into_bytes()].concat())
}

/// The text with an absolute path or an address cut down to its last name. A path may hold spaces, so all goes from
/// the start of the first to the last separator.
pub fn without_folders(text: &str) -> String {
    let is_absolute = |rest: &str| {
        let word = rest.split(' ').next().unwrap_or_default();
        (word.len() > 1 && word.starts_with(['/', '\\'])) || word.contains("://") || word.get(1..3) == Some(":\\")
    };
    let mut word_starts = [0].into_iter().chain(text.match_indices([' ', '`', '(']).map(|(index, _)| index + 1));
    let Some(start) = word_starts.find(|&start| is_absolute(&text[start..])) else { return text.to_owned() };
    let path = text[start..].trim_end_matches(['/', '\\']);
    format!("{}{}", &text[..start], path.rsplit(['/', '\\']).next().unwrap_or_default())
}

impl Basis {
    /// As a score stores it.
    pub fn without_folders(mut self) -> Self {
        for statement in &mut self.statements {
            if statement.topic == Topic::Data {
                statement.value = without_folders(&statement.value);
            }
            if let Origin::Recorded(place) = &mut statement.origin {
                *place = without_folders(place);
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_name_of_an_absolute_path_stays() {
        for (text, expected) in [
            ("the image folder /home/a b/scans/val/", "the image folder val"),
            ("the class map C:\\Users\\me\\map.txt", "the class map map.txt"),
            ("cannot read s3://runs/a/epoch_1.pt: 403 Forbidden", "cannot read epoch_1.pt: 403 Forbidden"),
            ("tensorflow/tpu's ResNet, 1 / 2", "tensorflow/tpu's ResNet, 1 / 2"),
        ] {
            assert_eq!(without_folders(text), expected);
        }
    }
}

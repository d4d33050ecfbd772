//! What a checkpoint holds besides its weights, and the trainer that wrote it.

use std::io::Cursor;

use anyhow::Result;
use dawnwatch_formats::FormatError;
use dawnwatch_formats::pytorch::read_plain_data;
use dawnwatch_models::checkpoint::parts::is_shard_index;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::TrainerNotes;
use dawnwatch_models::checkpoint::{Kind, MAX_BYTES, folder_of};
use dawnwatch_storage::{Entry, FileReader, Storage};
use serde_json::Value;

use crate::trainers::interface::{Facts, FoundRecord, Trainer};
use crate::trainers::{TRAINERS, UNKNOWN};

pub struct Record {
    pub trainer: &'static dyn Trainer,
    pub content: Value,
}

/// Optimisers' states hold a number for each tensor, and none of them is needed.
fn is_wanted(key: &str) -> bool {
    !key.starts_with("optimizer") && !["state_dict", "state_dict_ema"].contains(&key)
}

/// From the very bytes that hold the weights, since the trainer may have replaced the file since it was listed.
pub fn notes(files: &TensorFiles) -> TrainerNotes {
    let content = files.files.last().and_then(|bytes| read_plain_data(Cursor::new(bytes), is_wanted).ok());
    let Record { trainer, content } = Record::of_pickle(content.unwrap_or_default());
    TrainerNotes {
        validated_weights: trainer.validated_weights(&content),
        unsupported_feature: trainer.unsupported_feature(&content),
    }
}

impl Record {
    pub const EMPTY: Self = Self { trainer: UNKNOWN, content: Value::Null };

    pub fn of_pickle(content: Value) -> Self {
        Self { trainer: TRAINERS.into_iter().find(|trainer| trainer.recognises(&content)).unwrap_or(UNKNOWN), content }
    }

    /// `None` if the checkpoint is damaged, or not whole yet.
    pub fn read(storage: &dyn Storage, file: &Entry) -> Result<Option<Self>> {
        for trainer in TRAINERS {
            match trainer.find_record(storage, file)? {
                FoundRecord::NotItsFile => {}
                FoundRecord::Unfinished => return Ok(None),
                FoundRecord::Whole(content) => return Ok(Some(Self { trainer, content })),
            }
        }
        let is_other_format =
            Kind::of(&file.name) != Kind::Tensors || file.name.ends_with(".safetensors") || is_shard_index(&file.name);
        if file.is_folder || is_other_format || file.size > MAX_BYTES {
            return Ok(Some(Self::EMPTY));
        }
        let mut reader = FileReader::new(storage, file);
        let content = read_plain_data(&mut reader, is_wanted);
        reader.finish()?;
        Ok(match content {
            Ok(content) => Some(Self::of_pickle(content)),
            Err(FormatError::Unsuitable(_)) => Some(Self::EMPTY),
            Err(FormatError::Damaged(_)) => None,
        })
    }

    /// `name` is the checkpoint's path.
    pub fn facts(&self, name: &str) -> Facts {
        self.trainer.facts(&self.content, &name[folder_of(name).len()..])
    }
}

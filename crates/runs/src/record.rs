//! What a checkpoint holds besides its weights, and the trainer that wrote it.

use std::io::Cursor;

use anyhow::Result;
use dawnwatch_formats::FormatError;
use dawnwatch_formats::pytorch::read_plain_data;
use dawnwatch_models::checkpoint::parts::is_shard_index;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::TrainerNotes;
use dawnwatch_models::checkpoint::{Kind, MAX_BYTES};
use dawnwatch_storage::{Entry, FileReader, Storage};
use serde_json::Value;

use crate::trainers::interface::{Facts, FoundRecord, Trainer};
use crate::trainers::{TRAINERS, UNKNOWN};

pub struct Record {
    pub trainer: &'static dyn Trainer,
    pub content: Value,
}

pub enum Reading {
    Whole(Record),
    /// Or not whole yet. If that is for a record in a file of its own, this names it and says what is wrong.
    Damaged(Option<String>),
}

/// Optimisers' states hold a number for each tensor, and so do batch norms. None of them is needed.
fn is_wanted(key: &str) -> bool {
    let is_counter = key.starts_with("optimizer") || key.ends_with("num_batches_tracked");
    !is_counter && !["state_dict", "state_dict_ema"].contains(&key)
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

    pub fn read(storage: &dyn Storage, file: &Entry) -> Result<Reading> {
        for trainer in TRAINERS {
            match trainer.find_record(storage, file)? {
                FoundRecord::NotItsFile => {}
                FoundRecord::Unfinished => return Ok(Reading::Damaged(None)),
                FoundRecord::Unusable(cause) => return Ok(Reading::Damaged(Some(cause))),
                FoundRecord::Whole(content) => return Ok(Reading::Whole(Self { trainer, content })),
            }
        }
        let is_other_format =
            Kind::of(&file.name) != Kind::Tensors || file.name.ends_with(".safetensors") || is_shard_index(&file.name);
        if file.is_folder || is_other_format || file.size > MAX_BYTES {
            return Ok(Reading::Whole(Self::EMPTY));
        }
        let mut reader = FileReader::new(storage, file);
        let content = read_plain_data(&mut reader, is_wanted);
        reader.finish()?;
        Ok(match content {
            Ok(content) => Reading::Whole(Self::of_pickle(content)),
            Err(FormatError::Unsuitable(_)) => Reading::Whole(Self::EMPTY),
            Err(FormatError::Damaged(_)) => Reading::Damaged(None),
        })
    }

    /// `name` is the checkpoint's path.
    pub fn facts(&self, name: &str) -> Facts {
        self.trainer.facts(&self.content, name)
    }
}

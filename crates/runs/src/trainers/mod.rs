//! What other trainers record of their runs. Each module is written against one trainer's source.
//!
//! To support another, implement [`Trainer`] in a module here and add it to [`TRAINERS`].

mod files;
mod hugging_face;
mod imagenet_example;
mod interface;
mod keras;
mod lightning;
mod metrics;
mod own_loop;
mod python_run;
mod timm;
mod timm_defaults;
mod torchvision;

use std::io::Cursor;

use anyhow::Result;
use dawnwatch_formats::FormatError;
use dawnwatch_formats::pytorch::read_plain_data;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::TrainerNotes;
use dawnwatch_storage::{Entry, FileReader, Storage};
use serde_json::Value;

use hugging_face::TRAINER_STATE;
pub use hugging_face::TRAINING_ARGS;
use interface::Places;
pub use interface::{Description, Epoch, Facts, Habits, Measured, RecordedView, StartTrace, Trainer};
pub use metrics::{is_validation_metric, measured_among};

use dawnwatch_core::config::WeightSet;
use dawnwatch_core::config::json::SyntaxError;
use dawnwatch_models::checkpoint::parts::is_shard_index;
use dawnwatch_models::checkpoint::sidecar::read_json;
use dawnwatch_models::checkpoint::{Kind, MAX_BYTES, folder_of};

/// The last recognises anything.
const TRAINERS: [&dyn Trainer; 7] = [
    &python_run::PythonRun,
    &timm::Timm,
    &hugging_face::HuggingFace,
    &lightning::Lightning,
    &torchvision::Torchvision,
    &imagenet_example::ImagenetExample,
    &own_loop::OwnLoop,
];

/// What a checkpoint holds besides its weights, and the trainer that wrote it.
pub struct Record {
    pub trainer: &'static dyn Trainer,
    content: Value,
}

/// Optimisers' states hold a number for each tensor, and none of them is needed.
fn is_wanted(key: &str) -> bool {
    !key.starts_with("optimizer") && !["state_dict", "state_dict_ema"].contains(&key)
}

pub fn notes(files: &TensorFiles) -> TrainerNotes {
    let record = files.files.last().map_or_else(Record::empty, |bytes| Record::of_bytes(bytes));
    TrainerNotes { validated_weights: record.validated_weights(), unsupported_feature: record.unsupported_feature() }
}

impl Record {
    fn new(content: Value) -> Self {
        let trainer = TRAINERS.into_iter().find(|trainer| trainer.recognises(&content));
        Self { trainer: trainer.unwrap_or(&own_loop::OwnLoop), content }
    }

    pub fn empty() -> Self {
        Self::new(Value::Null)
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self::new(read_plain_data(Cursor::new(bytes), is_wanted).unwrap_or_default())
    }

    /// `None` if the checkpoint is damaged, or not whole yet.
    pub fn read(storage: &dyn Storage, file: &Entry) -> Result<Option<Self>> {
        let folder = if file.is_folder { &format!("{}/", file.name) } else { folder_of(&file.name) };
        // A state in any other folder is the whole run's, and not this checkpoint's.
        if folder.contains(|c: char| c.is_ascii_digit()) {
            match read_json(storage, &format!("{folder}{TRAINER_STATE}")) {
                Ok(Value::Null) => {}
                Ok(state) => return Ok(Some(Self { trainer: &hugging_face::HuggingFace, content: state })),
                Err(error) if error.is::<SyntaxError>() => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        if Kind::of(&file.name) == Kind::Keras && !file.is_folder && file.size <= MAX_BYTES {
            let bytes = storage.read_range(&file.name, 0, MAX_BYTES)?.unwrap_or_default();
            return Ok(match keras::record(&bytes) {
                Err(FormatError::Damaged(_)) => None,
                config => Some(Self { trainer: &keras::Keras, content: config.unwrap_or_default() }),
            });
        }
        let is_other_format =
            Kind::of(&file.name) != Kind::Tensors || file.name.ends_with(".safetensors") || is_shard_index(&file.name);
        if file.is_folder || is_other_format || file.size > MAX_BYTES {
            return Ok(Some(Self::empty()));
        }
        let mut reader = FileReader::new(storage, file);
        let content = read_plain_data(&mut reader, is_wanted);
        reader.finish()?;
        Ok(match content {
            Ok(content) => Some(Self::new(content)),
            Err(FormatError::Unsuitable(_)) => Some(Self::empty()),
            Err(FormatError::Damaged(_)) => None,
        })
    }

    /// Whether a trainer with a module of its own wrote it.
    pub fn is_of_known_trainer(&self) -> bool {
        self.trainer.name() != own_loop::OwnLoop.name()
    }

    pub fn facts(&self, name: &str) -> Facts {
        self.trainer.facts(&self.content, &name[folder_of(name).len()..])
    }

    /// `run` is the run's folder, and `name` the checkpoint's path in `files`.
    pub fn describe(&self, run: &dyn Storage, files: &dyn Storage, name: &str) -> Description {
        self.trainer.describe(&self.content, Places { run, files, folder: folder_of(name) })
    }

    pub fn check(&self) -> Result<()> {
        self.trainer.check(&self.content)
    }

    pub fn unsupported_feature(&self) -> Option<String> {
        self.trainer.unsupported_feature(&self.content)
    }

    pub fn validated_weights(&self) -> Option<WeightSet> {
        self.trainer.validated_weights(&self.content)
    }
}

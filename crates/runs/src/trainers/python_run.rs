//! Our Python package's `dawnwatch.Run`, and `dawnwatch run`.
//!
//! The first keeps all that is known of a checkpoint under its key `dawnwatch`, and the second in a file beside it.

use std::io::Cursor;

use anyhow::{Context, Error, Result, ensure};
use dawnwatch_core::config::{Fit, Framing, ImageSize, Interpolation, Normalization, Preprocessing, Resizing, Sourced};
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::run::watched::{self, RECORD_SUFFIX};
use dawnwatch_core::run::{MAX_JSON_BYTES, parse_versioned};
use dawnwatch_core::units::WallTime;
use dawnwatch_data::FolderRule;
use dawnwatch_formats::pytorch::read_plain_data;
use dawnwatch_models::checkpoint::sidecar::processor::Processor;
use dawnwatch_models::checkpoint::sidecar::values;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_storage::{Entry, Storage};
use serde::Deserialize;
use serde_json::{Value, json};

use super::interface::{Conventions, Epoch, Facts, FoundRecord, Places, RecordedTransform, RunRecord, Trainer};
use super::metrics::{accuracy_among, metrics_among, numbers_in};

const KEY: &str = "dawnwatch";
const PLACE: &str = "dawnwatch.Run";

pub struct PythonRun;

/// `dawnwatch run`.
pub struct Watched;

/// What a checkpoint says of its network and its images, which may change during a run. The names are a stored format.
#[derive(Default, Deserialize)]
pub struct OwnRecord {
    /// The id of its description.
    pub network: Option<String>,
    /// The size that it is described at.
    pub image_size: Option<ImageSize>,
    /// Why it has no description.
    pub undescribed: Option<String>,
    /// Why not even the user's code can score it.
    pub unscorable: Option<String>,
    /// The id of the model without its weights, in the user's cache.
    pub pickled: Option<String>,
    pub validation_set: Option<ValidationSet>,
}

impl OwnRecord {
    /// Any other trainer's checkpoint says nothing.
    pub fn of(files: &TensorFiles) -> Self {
        let read = |bytes| read_plain_data(Cursor::new(bytes), |key| key != "state_dict").ok();
        let record = files.files.last().and_then(read).filter(|record| PythonRun.recognises(record));
        record.and_then(|record| Self::deserialize(&record[KEY]).ok()).unwrap_or_default()
    }

    /// That of `dawnwatch run`, if it wrote the checkpoint `name`.
    pub fn beside(storage: &dyn Storage, name: &str) -> Result<Option<Self>> {
        record_beside(storage, name)?.map(|bytes| Ok(parse_versioned(&bytes)?)).transpose()
    }
}

fn record_beside(storage: &dyn Storage, name: &str) -> Result<Option<Vec<u8>>> {
    let record = format!("{name}{RECORD_SUFFIX}");
    if watched::owner(&record).is_some() { storage.read(&record, MAX_JSON_BYTES) } else { Ok(None) }
}

/// A snapshot's images may have any size.
fn image_size(record: &Value) -> Result<Option<ImageSize>> {
    match record.get("validation_set") {
        Some(_) => Ok(Deserialize::deserialize(&record["image_size"])?),
        None => values::image_size(&record["image_size"]),
    }
}

/// A callback may share its folder with its trainer, whose checkpoints and JSON files are then not the run's.
pub fn is_it(trainer: &dyn Trainer) -> bool {
    [PLACE, Watched.name()].contains(&trainer.name())
}

/// Whether a file that is too damaged to say so may be one of its checkpoints.
pub fn is_checkpoint_name(name: &str) -> bool {
    name.starts_with("model.ckpt-") && name.ends_with(".pt")
}

/// `steps` has what `_transforms.py` has read from a torchvision or timm transform. `size` is the network's.
fn framing(steps: &Value, size: Option<ImageSize>) -> Result<Framing> {
    let Some(resized) = values::image_size(&steps["resize"])? else { return Ok(Framing::Centre { crop_pct: 1.0 }) };
    let by_torchvision = if steps["keeps_aspect"] == false { Fit::Squash } else { Fit::ShorterSide };
    let fit = serde_json::from_value::<Option<Fit>>(steps["fit"].clone())?.unwrap_or(by_torchvision);
    let crop = match (values::image_size(&steps["crop"])?, size) {
        (Some(crop), _) => crop,
        // The images all have one shape, which the resize keeps, so nothing is cut off.
        (None, Some(size)) if fit == Fit::ShorterSide && !size.is_square() => {
            return Ok(Framing::Squash { crop_pct: 1.0 });
        }
        (None, _) => resized,
    };
    Ok(match serde_json::from_value(steps["fill"].clone())? {
        Some(fill) => Framing::Resized(Resizing { fill, ..Resizing::between(fit, resized, crop) }),
        None => Framing::resize_and_crop(fit, resized, crop),
    })
}

fn of_transform(steps: &Value, size: Option<ImageSize>) -> Result<Preprocessing> {
    let mean = values::per_channel(steps, "mean")?.unwrap_or([0.0; 3]);
    let std = values::per_channel(steps, "std")?.unwrap_or([1.0; 3]);
    Ok(Preprocessing {
        framing: framing(steps, size)?,
        interpolation: values::interpolation(&steps["interpolation"])?.unwrap_or(Interpolation::Bilinear),
        normalization: Normalization::checked(mean, std).map_err(Error::msg)?,
        ..Preprocessing::TORCHVISION
    })
}

fn preprocessing(record: &Value, size: Option<ImageSize>) -> Result<Sourced<Preprocessing>> {
    let Some(processor) = record.get("processor") else {
        return Ok(Sourced::recorded(of_transform(&record["transform"], size)?, PLACE));
    };
    let Processor { preprocessing, is_of_known_type, .. } = Processor::parse(processor, &Value::Null)?;
    Ok(if is_of_known_type { Sourced::recorded(preprocessing, PLACE) } else { Sourced::assumed(preprocessing) })
}

impl Trainer for PythonRun {
    fn name(&self) -> &'static str {
        PLACE
    }

    fn recognises(&self, record: &Value) -> bool {
        record[KEY]["format_version"].is_u64()
    }

    fn facts(&self, record: &Value, _file_name: &str) -> Facts {
        let record = &record[KEY];
        Facts {
            epoch: record["epoch"].as_f64().filter(|epoch| *epoch >= 0.0).map(Epoch::Done),
            saved_at: record["saved_at"].as_f64().map(WallTime::from_unix_seconds),
            image_size: image_size(record).ok().flatten(),
            accuracy: accuracy_among(&numbers_in(&record["metrics"])),
            metrics: metrics_among(numbers_in(&record["metrics"])),
            is_self_contained: true,
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, _places: Places) -> Result<RunRecord> {
        let record = &record[KEY];
        ensure!(record["format_version"] == 1, "it has a later format version; upgrade dawnwatch");
        let (size, classes) = (image_size(record)?, serde_json::from_value(record["classes"].clone()).ok());
        let hyperparameters = Hyperparameters::of_json(&record["hyperparameters"]);
        let common = RunRecord { is_described: true, classes, hyperparameters, ..RunRecord::default() };
        if let Some(set) = record.get("validation_set") {
            return Ok(RunRecord { validation_set: Some(ValidationSet::deserialize(set)?), ..common });
        }
        let Sourced { value, origin } = preprocessing(record, size).context("its transform cannot be followed")?;
        Ok(RunRecord {
            names_validation_data: true,
            transform: RecordedTransform::of(value, size, &origin),
            data: record["val_dir"].as_str().map(|folder| Sourced::recorded(folder.to_owned(), PLACE)),
            folder_rule: Some(FolderRule::Torchvision),
            ..common
        })
    }

    fn conventions(&self) -> Conventions {
        Conventions { replaces_files: true, ..Conventions::USUAL }
    }
}

impl Trainer for Watched {
    fn name(&self) -> &'static str {
        "dawnwatch run"
    }

    fn find_record(&self, storage: &dyn Storage, file: &Entry) -> Result<FoundRecord> {
        Ok(match record_beside(storage, &file.name)?.map(|bytes| parse_versioned::<Value>(&bytes)) {
            None => FoundRecord::NotItsFile,
            Some(Ok(record)) => FoundRecord::Whole(json!({KEY: record})),
            Some(Err(error)) => FoundRecord::Unusable(format!("{}{RECORD_SUFFIX} is unusable: {error}", file.name)),
        })
    }

    fn facts(&self, record: &Value, file_name: &str) -> Facts {
        let facts = PythonRun.facts(record, file_name);
        Facts { epoch: facts.epoch.or(Some(Epoch::Unknown)), ..facts }
    }

    fn describe(&self, record: &Value, places: Places) -> Result<RunRecord> {
        let text = |key: &str| record[KEY][key].as_str().map(str::to_owned);
        Ok(RunRecord {
            pickled_model: text("model").map(|name| Sourced::recorded(name, self.name())),
            logits_are_for: text("evaluation"),
            threshold: record[KEY]["threshold"].as_f64(),
            hyperparameters: Hyperparameters::deserialize(&record[KEY]["settings"]).unwrap_or_default(),
            ..PythonRun.describe(record, places)?
        })
    }

    fn conventions(&self) -> Conventions {
        PythonRun.conventions()
    }
}

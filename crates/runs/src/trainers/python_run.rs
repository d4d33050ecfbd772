//! Our Python package's `dawnwatch.Run`. Each checkpoint has all that is known of it under the key `dawnwatch`.

use anyhow::{Context, Error, Result, ensure};
use dawnwatch_core::config::{Framing, Interpolation, Normalization, Preprocessing, Sourced};
use dawnwatch_core::units::WallTime;
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::sidecar::processor::Processor;
use dawnwatch_models::checkpoint::sidecar::values;
use serde_json::Value;

use super::interface::{Conventions, Epoch, Facts, Places, RecordedTransform, RunRecord, Trainer};
use super::metrics::{accuracy_among, numbers_in};

const KEY: &str = "dawnwatch";
const PLACE: &str = "dawnwatch.Run";

pub struct PythonRun;

/// `steps` has what `_transforms.py` has read from a torchvision or timm transform.
fn of_transform(steps: &Value) -> Result<Preprocessing> {
    let resized = values::image_size(&steps["resize"])?.unwrap_or(1);
    let size = values::image_size(&steps["crop"])?.unwrap_or(resized);
    let framing = match steps["keeps_aspect"] == false {
        true => Framing::Squash { crop_pct: size as f64 / resized as f64 },
        false => Framing::resize_and_crop(resized, size),
    };
    let mean = values::per_channel(steps, "mean")?.unwrap_or([0.0; 3]);
    let std = values::per_channel(steps, "std")?.unwrap_or([1.0; 3]);
    Ok(Preprocessing {
        framing,
        interpolation: values::interpolation(&steps["interpolation"])?.unwrap_or(Interpolation::Bilinear),
        normalization: Normalization::checked(mean, std).map_err(Error::msg)?,
        ..Preprocessing::TORCHVISION
    })
}

fn preprocessing(record: &Value) -> Result<Sourced<Preprocessing>> {
    let Some(processor) = record.get("processor") else {
        return Ok(Sourced::recorded(of_transform(&record["transform"])?, PLACE));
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
            image_size: values::image_size(&record["image_size"]).ok().flatten(),
            accuracy: accuracy_among(&numbers_in(&record["metrics"])),
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, _places: Places) -> Result<RunRecord> {
        let record = &record[KEY];
        ensure!(record["format_version"] == 1, "it has a later format version; upgrade dawnwatch");
        let size = values::image_size(&record["image_size"])?;
        let Sourced { value, origin } = preprocessing(record).context("its transform cannot be followed")?;
        Ok(RunRecord {
            is_described: true,
            classes: serde_json::from_value(record["classes"].clone()).ok(),
            transform: RecordedTransform::of(value, size, &origin),
            data: record["val_dir"].as_str().map(|folder| Sourced::recorded(folder.to_owned(), PLACE)),
            folder_rule: Some(FolderRule::Torchvision),
            ..RunRecord::default()
        })
    }

    fn conventions(&self) -> Conventions {
        Conventions { replaces_files: true, ..Conventions::USUAL }
    }
}

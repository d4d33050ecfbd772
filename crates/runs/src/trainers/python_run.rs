//! Our Python package's `dawnwatch.Run`. Each checkpoint has all that is known of it under the key `dawnwatch`.

use anyhow::{Context, Error, Result, ensure};
use dawnwatch_core::config::{Framing, Interpolation, Normalization, Preprocessing, Sourced};
use dawnwatch_core::units::WallTime;
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::sidecar::processor::Processor;
use dawnwatch_models::checkpoint::sidecar::values;
use serde_json::Value;

use super::interface::{Description, Epoch, Facts, Habits, Places, RecordedView, Trainer};
use super::metrics::{measured_among, numbers_in};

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

fn image_size(record: &Value) -> Option<usize> {
    values::image_size(&record["image_size"]).ok()?
}

impl Trainer for PythonRun {
    fn name(&self) -> &'static str {
        PLACE
    }

    fn recognises(&self, record: &Value) -> bool {
        record[KEY]["format_version"].is_u64()
    }

    fn check(&self, record: &Value) -> Result<()> {
        ensure!(record[KEY]["format_version"] == 1, "it has a later format version; upgrade dawnwatch");
        values::image_size(&record[KEY]["image_size"])?;
        preprocessing(&record[KEY]).context("its transform cannot be followed").map(drop)
    }

    fn facts(&self, record: &Value, _file_name: &str) -> Facts {
        let record = &record[KEY];
        Facts {
            epoch: record["epoch"].as_f64().filter(|epoch| *epoch >= 0.0).map(Epoch::Done),
            saved_at: record["saved_at"].as_f64().map(WallTime::from_unix_seconds),
            image_size: image_size(record),
            measured: measured_among(&numbers_in(&record["metrics"]), "the checkpoint"),
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, _places: Places) -> Description {
        let record = &record[KEY];
        let view = |Sourced { value, origin }| RecordedView::of(value, image_size(record), &origin);
        Description {
            is_described: true,
            classes: serde_json::from_value(record["classes"].clone()).ok(),
            view: preprocessing(record).map(view).unwrap_or_default(),
            data: record["val_dir"].as_str().map(|folder| Sourced::recorded(folder.to_owned(), PLACE)),
            folder_rule: Some(FolderRule::Torchvision),
            ..Description::default()
        }
    }

    fn habits(&self) -> Habits {
        Habits { replaces_files: true, ..Habits::default() }
    }
}

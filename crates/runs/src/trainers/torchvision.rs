//! torchvision's `references/classification/train.py`. It pickles its arguments, and records no accuracy.

use anyhow::Result;
use dawnwatch_core::config::{Fit, Framing, Normalization, Sourced};
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::sidecar::values;
use dawnwatch_models::checkpoint::{NetworkRecipe, architecture};
use serde_json::Value;

use super::interface::{Conventions, Epoch, Facts, Places, RecordedTransform, RunRecord, StartTrace, Trainer};
use super::logs::usable;

const ARGS: &str = "the checkpoint's args";

pub struct Torchvision;

fn framing(args: &Value) -> Result<Option<Framing>> {
    let sides = values::image_size(&args["val_resize_size"])?.zip(values::image_size(&args["val_crop_size"])?);
    Ok(sides.map(|(resized, size)| Framing::resize_and_crop(Fit::ShorterSide, resized, size)))
}

impl Trainer for Torchvision {
    fn name(&self) -> &'static str {
        "torchvision's reference script"
    }

    fn recognises(&self, record: &Value) -> bool {
        let args = &record["args"];
        record["epoch"].is_u64() && args["model"].is_string() && args["val_crop_size"].is_u64()
    }

    fn facts(&self, record: &Value, _file_name: &str) -> Facts {
        Facts { epoch: record["epoch"].as_f64().map(|index| Epoch::Done(index + 1.0)), ..Facts::default() }
    }

    fn describe(&self, record: &Value, _places: Places) -> Result<RunRecord> {
        fn recorded<T>(value: Result<Option<T>>) -> Option<Sourced<T>> {
            usable(ARGS, value).map(|value| Sourced::recorded(value, ARGS))
        }
        let args = &record["args"];
        let text = |key: &str| args[key].as_str().map(|text| Sourced::recorded(text.to_owned(), ARGS));
        let is_fine_tuned = Some(!args["weights"].is_null() || args["pretrained"] == true);
        // Only `train_quantization.py` has a backend.
        let recipe = |name| match args["qbackend"].as_str() {
            Some(backend) => NetworkRecipe::FakeQuantized { name, is_fine_tuned, backend: backend.into() },
            None => NetworkRecipe::Torchvision { name, is_fine_tuned },
        };
        Ok(RunRecord {
            architecture: text("model"),
            recipe: text("model").map(|name| name.map(recipe)),
            transform: RecordedTransform {
                interpolation: recorded(values::interpolation(&args["interpolation"])),
                normalization: Some(Sourced::recorded(Normalization::IMAGENET, "that script's fixed settings")),
                ..RecordedTransform::default()
            }
            .with_geometry(values::image_size(&args["val_crop_size"]), framing(args), ARGS),
            data: text("data_path"),
            folder_rule: Some(FolderRule::Torchvision),
            planned_epochs: args["epochs"].as_f64(),
            save_interval: Some(1.0),
            ..RunRecord::default()
        })
    }

    fn unsupported_feature(&self, record: &Value) -> Option<String> {
        architecture::unsupported_name(record["args"]["model"].as_str()?)
    }

    fn conventions(&self) -> Conventions {
        Conventions { start: StartTrace::Folder, ..Conventions::USUAL }
    }
}

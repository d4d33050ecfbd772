//! torchvision's `references/classification/train.py`. It pickles its arguments, and records no accuracy.

use anyhow::{Result, ensure};
use dawnwatch_core::config::{Fit, Framing, ImageSize, Interpolation, Normalization, Sourced};
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::sidecar::values;
use dawnwatch_models::checkpoint::{NetworkRecipe, architecture};
use serde_json::Value;

use super::interface::{Conventions, Epoch, Facts, Places, RecordedTransform, RunRecord, StartTrace, Trainer};
use super::unsupported::{Setting, Unsupported};

const ARGS: &str = "the checkpoint's args";

pub struct Torchvision;

fn framing(args: &Value) -> Result<Option<Framing>> {
    let sides = values::image_size(&args["val_resize_size"])?.zip(values::image_size(&args["val_crop_size"])?);
    Ok(sides.map(|(resized, size)| Framing::resize_and_crop(Fit::ShorterSide, resized, size)))
}

/// On tensors, PyTorch's filters are Pillow's but for their rounding. Only its nearest neighbours are other pixels.
fn interpolation(args: &Value) -> Result<Option<Interpolation>> {
    let interpolation = values::interpolation(&args["interpolation"])?;
    ensure!(
        args["backend"] != "tensor" || interpolation != Some(Interpolation::Nearest),
        "with --backend tensor, its nearest neighbours are not Pillow's, and are not supported"
    );
    Ok(interpolation)
}

fn transform(args: &Value, unsupported: &mut Unsupported) -> RecordedTransform {
    fn recorded<T>(value: Option<T>) -> Option<Sourced<T>> {
        value.map(|value| Sourced::recorded(value, ARGS))
    }
    let size = unsupported.follow(Setting::Size, ARGS, values::image_size(&args["val_crop_size"]));
    let framing = unsupported.follow(Setting::Crop, ARGS, framing(args));
    let interpolation = unsupported.follow(Setting::Interpolation, ARGS, interpolation(args));
    if let (Some(size), Some(framing), true) = (size, framing, args["cache_dataset"] == true) {
        unsupported.add(of_cache(args, size, framing), &[Setting::Size, Setting::Crop, Setting::Interpolation]);
    }
    RecordedTransform {
        size: recorded(size),
        framing: recorded(framing),
        interpolation: recorded(interpolation),
        normalization: Some(Sourced::recorded(Normalization::IMAGENET, "that script's fixed settings")),
        ..RecordedTransform::default()
    }
}

fn of_cache(args: &Value, size: ImageSize, framing: Framing) -> String {
    format!(
        "--cache-dataset in {ARGS}, with which the script keeps the transform of the first run on its data. This run \
         asked for `--image_size {size} --crop_pct {} --interpolation {}`",
        framing.crop_pct(size),
        args["interpolation"].as_str().unwrap_or("bilinear")
    )
}

impl Trainer for Torchvision {
    fn name(&self) -> &'static str {
        "torchvision's reference script"
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    fn recognises(&self, record: &Value) -> bool {
        let args = &record["args"];
        record["epoch"].is_u64() && args["model"].is_string() && args["val_crop_size"].is_u64()
    }

    fn facts(&self, record: &Value, _path: &str) -> Facts {
        let epoch = record["epoch"].as_f64().map(|index| Epoch::Done(index + 1.0));
        Facts { epoch, is_self_contained: true, ..Facts::default() }
    }

    fn describe(&self, record: &Value, _places: Places) -> Result<RunRecord> {
        let mut unsupported = Unsupported::default();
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
            transform: transform(args, &mut unsupported),
            data: text("data_path"),
            folder_rule: Some(FolderRule::Torchvision),
            planned_epochs: args["epochs"].as_f64(),
            save_interval: Some(1.0),
            hyperparameters: Hyperparameters {
                has_random_seed: args["seed"].is_null(),
                ..Hyperparameters::of_json(args)
            },
            unsupported,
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

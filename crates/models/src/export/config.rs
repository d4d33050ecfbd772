//! An export's `config.json`: our exact preprocessing, and the nearest that timm's keys can express.

use dawnwatch_core::config::{Fit, Interpolation, Normalization};
use serde_json::{Value, json};

use crate::checkpoint::native::Metadata;

pub fn config(metadata: &Metadata) -> String {
    let mut preprocessing = json!(metadata.preprocessing);
    set_mean_and_std(&mut preprocessing["normalization"], metadata.preprocessing.normalization);
    let mut config = json!({
        "format_version": 1,
        "run_id": metadata.run_id,
        "step": metadata.step,
        "epoch": metadata.epoch,
        "image_size": metadata.image_size,
        "preprocessing": preprocessing,
        "classes": metadata.classes,
        "architecture": metadata.model.to_string(),
        "num_classes": metadata.classes.len(),
        "label_names": metadata.classes,
        "pretrained_cfg": timm_config(metadata),
    });
    if !metadata.assumed.is_empty() {
        config["assumed"] = json!(metadata.assumed);
    }
    format!("{config:#}\n")
}

fn timm_config(metadata: &Metadata) -> Value {
    let Metadata { image_size, preprocessing, classes, .. } = metadata;
    let interpolation = match preprocessing.interpolation {
        Interpolation::TfBicubic => Interpolation::Bicubic,
        Interpolation::TfBilinear | Interpolation::OpencvLinear => Interpolation::Bilinear,
        other => other,
    };
    let crop_mode = match preprocessing.framing.resizing(*image_size).map(|resizing| resizing.fit) {
        Some(Fit::Squash) => "squash",
        Some(Fit::Inside) => "border",
        Some(Fit::ShorterSide | Fit::Cover) | None => "center",
    };
    let mut config = json!({
        "input_size": [3, image_size.height, image_size.width],
        "interpolation": interpolation,
        "crop_pct": preprocessing.framing.crop_pct(*image_size),
        "crop_mode": crop_mode,
        "num_classes": classes.len(),
        "first_conv": "conv1",
        "classifier": "fc",
    });
    set_mean_and_std(&mut config, preprocessing.normalization);
    config
}

fn set_mean_and_std(object: &mut Value, normalization: Normalization) {
    if let Normalization::Fixed { mean, std } = normalization {
        object["mean"] = json!(mean.map(shortest_decimal));
        object["std"] = json!(std.map(shortest_decimal));
    }
}

/// 0.485, and not the 0.48500001430511475 that a plain conversion gives.
fn shortest_decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

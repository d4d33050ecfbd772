//! An export's `config.json`: exactly what we do, and the same in timm's terms as far as it has them.

use serde_json::json;

use crate::checkpoint::native::Metadata;
use crate::config::{Framing, Interpolation, Normalization};

/// As it was typed, without the digits that widening adds.
fn decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

pub fn config(metadata @ Metadata { image_size, preprocessing, classes, .. }: &Metadata) -> String {
    let interpolation = match preprocessing.interpolation {
        Interpolation::TfBicubic => Interpolation::Bicubic,
        other => other,
    };
    let mut for_timm = json!({
        "input_size": [3, image_size, image_size],
        "interpolation": interpolation,
        "crop_pct": preprocessing.framing.crop_pct(*image_size),
        "crop_mode": if matches!(preprocessing.framing, Framing::Squash { .. }) { "squash" } else { "center" },
        "num_classes": classes.len(),
        "first_conv": "conv1",
        "classifier": "fc",
    });
    let mut exact = json!(preprocessing);
    if let Normalization::Fixed { mean, std } = preprocessing.normalization {
        for (key, values) in [("mean", mean), ("std", std)] {
            for_timm[key] = json!(values.map(decimal));
            exact["normalization"][key] = for_timm[key].clone();
        }
    }
    let config = json!({
        "format_version": 1,
        "run_id": metadata.run_id,
        "step": metadata.step,
        "epoch": metadata.epoch,
        "image_size": image_size,
        "preprocessing": exact,
        "classes": classes,
        "architecture": metadata.model.to_string(),
        "num_classes": classes.len(),
        "label_names": classes,
        "pretrained_cfg": for_timm,
    });
    format!("{config:#}\n")
}

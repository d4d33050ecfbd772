//! timm's keys for preprocessing, with the defaults that it applies.

use anyhow::{Error, Result, bail};
use dawnwatch_core::config::{Framing, Interpolation, Normalization, Preprocessing};
use serde_json::Value;

use super::values;

/// What timm does where neither the arguments nor the architecture say otherwise.
pub const DEFAULT: Preprocessing =
    Preprocessing { interpolation: Interpolation::Bicubic, ..Preprocessing::TORCHVISION };

pub fn has_keys(keys: &Value) -> bool {
    ["crop_pct", "interpolation", "mean", "std"].iter().any(|key| !keys[key].is_null())
}

/// `input_size` is one number, or `[channels, height, width]`.
pub fn image_size(keys: &Value) -> Result<Option<usize>> {
    let input_size = &keys["input_size"];
    let width = input_size.as_array().and_then(|shape| shape.last());
    values::image_size(width.unwrap_or(input_size))
}

pub fn framing(keys: &Value, crop_pct: f64) -> Result<Framing> {
    match keys["crop_mode"].as_str().unwrap_or("center") {
        "center" => Ok(Framing::Centre { crop_pct }),
        "squash" => Ok(Framing::Squash { crop_pct }),
        other => bail!("the crop mode `{other}` is not supported"),
    }
}

pub fn preprocessing(keys: &Value) -> Result<Preprocessing> {
    let [default_mean, default_std] = Normalization::IMAGENET_MOMENTS;
    let mean = values::per_channel(keys, "mean")?.unwrap_or(default_mean);
    let std = values::per_channel(keys, "std")?.unwrap_or(default_std);
    Ok(Preprocessing {
        framing: framing(keys, values::crop_pct(&keys["crop_pct"])?.unwrap_or(0.875))?,
        interpolation: values::interpolation(&keys["interpolation"])?.unwrap_or(DEFAULT.interpolation),
        normalization: Normalization::checked(mean, std).map_err(Error::msg)?,
        ..DEFAULT
    })
}

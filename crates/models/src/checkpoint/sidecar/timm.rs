//! timm's keys for preprocessing, with the defaults that it applies.

use anyhow::{Error, Result, bail};
use dawnwatch_core::config::{Fit, Framing, ImageSize, Interpolation, Normalization, Preprocessing, Resizing};
use dawnwatch_core::run::basis::Topic;
use serde_json::Value;

use super::values;

/// What timm does where neither the arguments nor the architecture say otherwise.
pub const DEFAULT: Preprocessing =
    Preprocessing { interpolation: Interpolation::Bicubic, ..Preprocessing::TORCHVISION };

pub fn has_keys(keys: &Value) -> bool {
    ["crop_pct", "interpolation", "mean", "std"].iter().any(|key| !keys[key].is_null())
}

/// The parts that [`preprocessing`] takes from timm's defaults, wholly or in part.
pub fn unstated(keys: &Value) -> Vec<Topic> {
    let parts = [
        (Topic::Crop, &["crop_pct"][..]),
        (Topic::Interpolation, &["interpolation"]),
        (Topic::Normalization, &["mean", "std"]),
    ];
    let lacks_any = |names: &[&str]| names.iter().any(|name| keys[name].is_null());
    parts.into_iter().filter(|(_, names)| lacks_any(names)).map(|(topic, _)| topic).collect()
}

/// `input_size` is one number, or `[channels, height, width]`.
pub fn image_size(keys: &Value) -> Result<Option<ImageSize>> {
    values::image_size(&keys["input_size"])
}

fn framing(keys: &Value, mean: [f32; 3]) -> Result<Framing> {
    let crop_pct = values::crop_pct(&keys["crop_pct"])?.unwrap_or(0.875);
    match keys["crop_mode"].as_str().unwrap_or("center") {
        "center" => Ok(Framing::Centre { crop_pct }),
        "squash" => {
            // timm rounds down even a quotient that is a hair under a whole number, such as 33 / 1.1.
            let (plain, exact) = (Framing::Squash { crop_pct }, Resizing::by_share(Fit::Squash, crop_pct));
            let differs = |size| plain.resizing(size).is_some_and(|plain| plain.target(size) != exact.target(size));
            Ok(if image_size(keys)?.is_some_and(differs) { Framing::Resized(exact) } else { plain })
        }
        "border" => {
            let fill = mean.map(|mean| (255.0 * mean).round_ties_even() as u8);
            Ok(Framing::Resized(Resizing { fill, ..Resizing::by_share(Fit::Inside, crop_pct) }))
        }
        other => bail!("the crop mode `{other}` is not supported"),
    }
}

pub fn preprocessing(keys: &Value) -> Result<Preprocessing> {
    let [default_mean, default_std] = Normalization::IMAGENET_MOMENTS;
    let mean = values::per_channel(keys, "mean")?.unwrap_or(default_mean);
    let std = values::per_channel(keys, "std")?.unwrap_or(default_std);
    Ok(Preprocessing {
        framing: framing(keys, mean)?,
        interpolation: values::interpolation(&keys["interpolation"])?.unwrap_or(DEFAULT.interpolation),
        normalization: Normalization::checked(mean, std).map_err(Error::msg)?,
        ..DEFAULT
    })
}

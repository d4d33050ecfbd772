//! timm's and Hugging Face's keys for preprocessing, with the defaults that those libraries apply.

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::Value;

use crate::config::{Framing, Interpolation, Normalization, Preprocessing, parse_image_size};

pub fn has_timm_keys(keys: &Value) -> bool {
    ["crop_pct", "interpolation", "mean", "std"].iter().any(|key| !keys[key].is_null())
}

/// `input_size` is one number, or `[channels, height, width]`.
pub fn timm_image_size(keys: &Value) -> Result<Option<usize>> {
    let input_size = &keys["input_size"];
    let width = input_size.as_array().and_then(|shape| shape.last());
    image_size(width.unwrap_or(input_size))
}

pub fn timm_preprocessing(keys: &Value) -> Result<Preprocessing> {
    let crop_pct = crop_pct(keys)?.unwrap_or(0.875);
    let framing = match keys["crop_mode"].as_str().unwrap_or("center") {
        "center" => Framing::Centre { crop_pct },
        "squash" => Framing::Squash { crop_pct },
        other => bail!("the crop mode `{other}` is not supported"),
    };
    let name = keys["interpolation"].as_str().unwrap_or("bilinear");
    let Ok(interpolation) = serde_json::from_value(name.to_lowercase().into()) else {
        bail!("the interpolation `{name}` is not supported");
    };
    let [default_mean, default_std] = Normalization::IMAGENET_MOMENTS;
    let mean = per_channel(keys, "mean", default_mean)?;
    let std = per_channel(keys, "std", default_std)?;
    let normalization = Normalization::checked(mean, std).map_err(Error::msg)?;
    Ok(Preprocessing { framing, interpolation, normalization, upright: false })
}

/// An image processor's preprocessing, and the image size that it gives.
pub fn hugging_face_preprocessing(keys: &Value) -> Result<(Preprocessing, usize)> {
    let resized = square_side(&keys["size"])?.context("it has no `size`")?;
    let crop_size = square_side(&keys["crop_size"])?;
    let cropped = if keys["do_center_crop"] == false { None } else { crop_size };
    let size = cropped.unwrap_or(resized);
    ensure!(size <= resized && keys["do_resize"] != false, "images must be resized, to no less than `crop_size`");
    let share = size as f64 / resized as f64;
    let keeps_aspect = !keys["size"]["shortest_edge"].is_null() || (cropped.is_some() && !keys["size"].is_object());
    let framing = match crop_pct(keys)? {
        // ConvNeXt's processor, which ResNets use, stops cropping at this size.
        Some(_) if size >= 384 => Framing::Squash { crop_pct: 1.0 },
        Some(crop_pct) => Framing::CentreRoundedDown { crop_pct },
        None if keeps_aspect => Framing::CentreRoundedDown { crop_pct: share },
        None => Framing::Squash { crop_pct: share },
    };
    // Pillow's numbers for its filters.
    let interpolation = match keys["resample"].as_u64().unwrap_or(2) {
        0 => Interpolation::Nearest,
        1 => Interpolation::Lanczos,
        2 => Interpolation::Bilinear,
        3 => Interpolation::Bicubic,
        other => bail!("`resample` {other} is not supported"),
    };
    let normalization = hugging_face_normalization(keys)?;
    Ok((Preprocessing { framing, interpolation, normalization, upright: false }, size))
}

fn hugging_face_normalization(keys: &Value) -> Result<Normalization> {
    let factor = keys["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0);
    ensure!(keys["do_rescale"] != false && (factor * 255.0 - 1.0).abs() < 1e-6, "pixels must be rescaled by 1/255");
    if keys["do_normalize"] == false {
        return Ok(Normalization::Fixed { mean: [0.0; 3], std: [1.0; 3] });
    }
    let mean = per_channel(keys, "image_mean", [0.5; 3])?;
    let std = per_channel(keys, "image_std", [0.5; 3])?;
    Normalization::checked(mean, std).map_err(Error::msg)
}

/// `size` is one number, or an object with `shortest_edge` or with `height` and `width`.
fn square_side(size: &Value) -> Result<Option<usize>> {
    if !size.is_object() {
        return image_size(size);
    }
    ensure!(size["height"] == size["width"], "only square inputs are supported");
    image_size(size.get("shortest_edge").unwrap_or(&size["height"]))
}

pub fn image_size(value: &Value) -> Result<Option<usize>> {
    if value.is_null() {
        return Ok(None);
    }
    let size = parse_image_size(&value.to_string()).map_err(Error::msg)?;
    Ok(Some(size))
}

fn crop_pct(keys: &Value) -> Result<Option<f64>> {
    let value = &keys["crop_pct"];
    let share = value.as_f64().filter(|share| (0.1..=1.0).contains(share));
    ensure!(value.is_null() || share.is_some(), "`crop_pct` must be from 0.1 to 1");
    Ok(share)
}

/// Three numbers, or one for all three channels.
fn per_channel(keys: &Value, name: &str, default: [f32; 3]) -> Result<[f32; 3]> {
    let value = &keys[name];
    if value.is_null() {
        return Ok(default);
    }
    if let Some(number) = value.as_f64() {
        return Ok([number as f32; 3]);
    }
    serde_json::from_value(value.clone()).ok().with_context(|| format!("`{name}` must be three numbers"))
}

//! Sizes, shares and colours as configuration files write them. Each reader gives `None` for `Null`.

use anyhow::{Context, Error, Result, ensure};
use dawnwatch_core::config::{CROP_PCTS, ImageSize, Interpolation};
use serde_json::Value;

/// The side of a square, or a shape that ends in a height and a width.
pub fn image_size(value: &Value) -> Result<Option<ImageSize>> {
    // As a float, 32.0 is shown as 32.
    let side = |side: &Value| side.as_f64().map_or_else(|| side.to_string(), |number| number.to_string());
    let text = match value.as_array().map(Vec::as_slice) {
        Some([.., height, width]) => format!("{}x{}", side(height), side(width)),
        Some([only]) => side(only),
        None if value.is_null() => return Ok(None),
        _ => side(value),
    };
    text.parse().map(Some).map_err(Error::msg)
}

pub fn crop_pct(value: &Value) -> Result<Option<f64>> {
    let share = value.as_f64().filter(|share| CROP_PCTS.contains(share));
    let (least, most) = CROP_PCTS.into_inner();
    ensure!(value.is_null() || share.is_some(), "`crop_pct` is {value}, and must be from {least} to {most}");
    Ok(share)
}

/// timm's scripts leave it empty when it is not set.
pub fn interpolation(value: &Value) -> Result<Option<Interpolation>> {
    let Some(name) = value.as_str().filter(|name| !name.is_empty()) else { return Ok(None) };
    // PyTorch has a name of its own for what Pillow calls nearest.
    let interpolation = serde_json::from_value(name.to_lowercase().replace("nearest-exact", "nearest").into());
    interpolation.ok().with_context(|| format!("the interpolation `{name}` is not supported")).map(Some)
}

/// Three numbers, or one for all three channels.
pub fn per_channel(keys: &Value, name: &str) -> Result<Option<[f32; 3]>> {
    let value = match keys[name].as_array().map(Vec::as_slice) {
        Some([only]) => only,
        _ => &keys[name],
    };
    if let Some(number) = value.as_f64() {
        return Ok(Some([number as f32; 3]));
    }
    serde_json::from_value(value.clone()).ok().with_context(|| format!("`{name}` must be three numbers"))
}

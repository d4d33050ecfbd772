//! Sizes, shares and colours as configuration files write them. Each reader gives `None` for `Null`.

use anyhow::{Context, Error, Result, bail, ensure};
use dawnwatch_core::config::{Interpolation, parse_image_size};
use serde_json::Value;

pub fn image_size(value: &Value) -> Result<Option<usize>> {
    if value.is_null() {
        return Ok(None);
    }
    // As a float, 32.0 is shown as 32.
    let text = value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
    let size = parse_image_size(&text).map_err(Error::msg)?;
    Ok(Some(size))
}

/// One number, or a shape that ends in a height and a width.
pub fn square_side(value: &Value) -> Result<Option<usize>> {
    match value.as_array().map(Vec::as_slice) {
        Some([.., height, width]) if height != width => bail!("only square inputs are supported, not {value}"),
        Some([.., width]) => image_size(width),
        _ => image_size(value),
    }
}

pub fn crop_pct(value: &Value) -> Result<Option<f64>> {
    let share = value.as_f64().filter(|share| (0.1..=1.0).contains(share));
    ensure!(value.is_null() || share.is_some(), "`crop_pct` must be from 0.1 to 1");
    Ok(share)
}

/// timm's scripts leave it empty when it is not set.
pub fn interpolation(value: &Value) -> Result<Option<Interpolation>> {
    let Some(name) = value.as_str().filter(|name| !name.is_empty()) else { return Ok(None) };
    let interpolation = serde_json::from_value(name.to_lowercase().into());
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

//! Hugging Face's image processors. The same keys mean different things to each type, and each has its own defaults.

use anyhow::{Context, Error, Result, bail, ensure};
use dawnwatch_core::config::{Fit, Framing, ImageSize, Interpolation, Normalization, Preprocessing, Resizing};
use serde_json::{Value, json};

use super::values;

/// ConvNeXt's processor, which ResNets use, stops cropping at this size.
const CONVNEXT_SQUASHES_FROM: usize = 384;
const LEVIT_ENLARGEMENT: f64 = 256.0 / 224.0;
const PADDING_DIFFERS: &str = "the backends of transformers differ in where they then pad it";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Beit,
    Clip,
    ConvNext,
    DeiT,
    EfficientNet,
    Levit,
    MobileNet,
    MobileViT,
    PoolFormer,
    ViT,
    /// Its keys are taken at their most usual meaning.
    Unknown,
}

pub struct Processor {
    pub preprocessing: Preprocessing,
    pub image_size: ImageSize,
    pub is_of_known_type: bool,
}

impl Kind {
    /// Old files name a feature extractor, or leave the type to the model's `config`.
    fn of(keys: &Value, config: &Value) -> Self {
        let named = [&keys["image_processor_type"], &keys["feature_extractor_type"], &config["model_type"]];
        let name = named.into_iter().find_map(Value::as_str).unwrap_or_default().to_lowercase().replace('_', "");
        let stem = name.split("imageprocessor").next().and_then(|name| name.split("featureextractor").next());
        match stem.unwrap_or_default() {
            "beit" => Self::Beit,
            "bit" | "clip" => Self::Clip,
            "convnext" | "convnextv2" | "cvt" | "regnet" | "resnet" => Self::ConvNext,
            "deit" => Self::DeiT,
            "efficientnet" => Self::EfficientNet,
            "levit" => Self::Levit,
            "mobilenetv1" | "mobilenetv2" => Self::MobileNet,
            "mobilevit" | "mobilevitv2" => Self::MobileViT,
            "poolformer" => Self::PoolFormer,
            "vit" | "swin" | "swinv2" => Self::ViT,
            _ => Self::Unknown,
        }
    }

    /// For the keys that a file leaves out, as in transformers 5.27.
    fn defaults(self) -> Value {
        let [mean, std] = Normalization::IMAGENET_MOMENTS;
        match self {
            Self::Beit => json!({"size": 224, "default_to_square": true, "crop_size": 224, "resample": 3}),
            Self::Clip => json!({
                "size": 224, "do_center_crop": true, "crop_size": 224, "resample": 3,
                "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711],
            }),
            Self::ConvNext => json!({"size": 384, "crop_pct": 0.875, "resample": 3}),
            Self::DeiT => {
                json!({"size": 256, "default_to_square": true, "do_center_crop": true, "crop_size": 224, "resample": 3})
            }
            Self::EfficientNet => {
                json!({"size": 346, "default_to_square": true, "crop_size": 289, "resample": 3, "include_top": true})
            }
            Self::Levit => json!({
                "size": 224, "do_center_crop": true, "crop_size": 224, "resample": 3,
                "image_mean": mean, "image_std": std,
            }),
            Self::MobileNet => json!({"size": 256, "do_center_crop": true, "crop_size": 224}),
            Self::MobileViT => json!({
                "size": 224, "do_center_crop": true, "crop_size": 256, "resample": 3, "do_flip_channel_order": true,
            }),
            Self::PoolFormer => json!({
                "size": 224, "do_center_crop": true, "crop_size": 224, "crop_pct": 0.9, "resample": 3,
                "image_mean": mean, "image_std": std,
            }),
            Self::ViT => json!({"size": 224, "default_to_square": true}),
            Self::Unknown => json!({"do_center_crop": true}),
        }
    }
}

impl Processor {
    /// `saved` is the object in `preprocessor_config.json`.
    pub fn parse(saved: &Value, config: &Value) -> Result<Self> {
        let kind = Kind::of(saved, config);
        let mut keys = kind.defaults();
        for (key, value) in saved.as_object().into_iter().flatten() {
            keys[key] = value.clone();
        }
        let (framing, image_size) = geometry(kind, &keys)?;
        let preprocessing = Preprocessing {
            framing,
            interpolation: interpolation(&keys)?,
            normalization: normalization(kind, &keys)?,
            // The loaders of `datasets` and of the pipelines both do this.
            exif_transpose: true,
            blue_first: kind == Kind::MobileViT && keys["do_flip_channel_order"] == true,
        };
        Ok(Self { preprocessing, image_size, is_of_known_type: kind != Kind::Unknown })
    }
}

/// The framing, and the image size that it gives.
fn geometry(kind: Kind, keys: &Value) -> Result<(Framing, ImageSize)> {
    let given = size_in(&keys["size"])?.context("it has no `size`")?;
    let crop = if keys["do_center_crop"] == true { size_in(&keys["crop_size"])? } else { None };
    let crop_pct = values::crop_pct(&keys["crop_pct"])?;
    let keeps_shape = if keys["size"].is_number() {
        keys["default_to_square"] != true && (kind != Kind::Unknown || crop.is_some())
    } else {
        !keys["size"]["shortest_edge"].is_null()
    };
    let size = crop.unwrap_or(given);
    let scaled = |scale: &dyn Fn(f64) -> f64| ImageSize::from(given.sides().map(|side| scale(side as f64) as usize));
    let (resized, keeps_shape) = match (kind, crop_pct) {
        (Kind::ConvNext | Kind::Unknown, Some(_)) if size.shorter_side() >= CONVNEXT_SQUASHES_FROM => (size, false),
        (Kind::ConvNext | Kind::Unknown, Some(crop_pct)) => {
            ensure!(size.is_square(), "`crop_pct` cannot be followed together with a size of {size}");
            ensure!(crop_pct <= 1.0, "`crop_pct` is over 1, and {PADDING_DIFFERS}");
            return Ok((Framing::CentreRoundedDown { crop_pct }, size));
        }
        (Kind::PoolFormer, Some(crop_pct)) => (scaled(&|side| side / crop_pct), given.is_square()),
        (Kind::Levit, _) if keeps_shape => (scaled(&|side| LEVIT_ENLARGEMENT * side), true),
        _ => (given, keeps_shape),
    };
    ensure!(keys["do_resize"] != false, "images must be resized, and `do_resize` is false");
    ensure!(size.fits_within(resized), "`crop_size` can be larger than a resized image, and {PADDING_DIFFERS}");
    let fit = if keeps_shape { Fit::ShorterSide } else { Fit::Squash };
    let crop_pct = size.height as f64 / resized.height as f64;
    let framing = match Framing::resize_and_crop(fit, resized, size) {
        Framing::Resized(resizing) => Framing::Resized(Resizing { rounds_down: true, ..resizing }),
        _ if keeps_shape => Framing::CentreRoundedDown { crop_pct },
        // Only with such a margin does this rounding differ from torchvision's.
        _ if (resized.height - size.height) % 4 == 3 => Framing::SquashRoundedDown { crop_pct },
        squash => squash,
    };
    Ok((framing, size))
}

/// `size` is one number, a pair, or an object with `shortest_edge` or with `height` and `width`.
fn size_in(size: &Value) -> Result<Option<ImageSize>> {
    match size.get("shortest_edge").filter(|side| !side.is_null()) {
        Some(side) => values::image_size(side),
        None if !size.is_object() => values::image_size(size),
        None if size["height"].is_null() && size["width"].is_null() => Ok(None),
        None => values::image_size(&json!([size["height"], size["width"]])),
    }
}

/// `resample` holds Pillow's number for the filter.
fn interpolation(keys: &Value) -> Result<Interpolation> {
    Ok(match keys["resample"].as_u64().unwrap_or(2) {
        0 => Interpolation::Nearest,
        1 => Interpolation::Lanczos,
        2 => Interpolation::Bilinear,
        3 => Interpolation::Bicubic,
        other => bail!("`resample` {other} is not supported"),
    })
}

/// Rescaling, normalising and EfficientNet's extra steps are all linear, so one mean and deviation express them.
fn normalization(kind: Kind, keys: &Value) -> Result<Normalization> {
    let mean = values::per_channel(keys, "image_mean")?.unwrap_or([0.5; 3]);
    let std = values::per_channel(keys, "image_std")?.unwrap_or([0.5; 3]);
    let is_rescaled = keys["do_rescale"] != false;
    let factor = if is_rescaled { keys["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0) } else { 1.0 };
    // What a white pixel is rescaled to.
    let range = if (factor * 255.0 - 1.0).abs() < 1e-6 { 1.0 } else { (factor * 255.0) as f32 };
    let is_efficient_net = kind == Kind::EfficientNet;
    let offset = if is_efficient_net && is_rescaled && keys["rescale_offset"] == true { 1.0 } else { 0.0 };
    // MobileViT's files may have a mean, but its processor never applies one.
    let is_normalized = keys["do_normalize"] != false && kind != Kind::MobileViT;
    let is_divided_again = is_efficient_net && keys["include_top"] == true;
    let divisions = i32::from(is_normalized) + i32::from(is_divided_again);
    let mean = mean.map(|mean| (offset + if is_normalized { mean } else { 0.0 }) / range);
    Normalization::checked(mean, std.map(|std| std.powi(divisions) / range)).map_err(Error::msg)
}

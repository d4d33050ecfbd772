//! How an image becomes a network's input.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Which part of an image is scored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Framing {
    /// torchvision's and timm's: the shorter side is resized to size / `crop_pct`, and the
    /// centre cut out.
    Centre { crop_pct: f64 },
    /// tensorflow/tpu's: a centre square of size / (size + 32) of the shorter side is resized.
    Tpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Interpolation {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
    // TensorFlow 1's, which does not antialias; the others are Pillow's.
    TfBicubic,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Normalization {
    /// Each image by its own mean and deviation.
    PerImage,
    /// By channel, on a scale of 0 to 1.
    Fixed { mean: [f32; 3], std: [f32; 3] },
}

impl Normalization {
    pub const IMAGENET: Self = Self::Fixed { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    pub framing: Framing,
    pub interpolation: Interpolation,
    pub normalization: Normalization,
    /// Whether a photograph is first turned upright by its EXIF orientation.
    pub upright: bool,
}

impl Preprocessing {
    pub const SMALL_IMAGES: Self = Self {
        framing: Framing::Centre { crop_pct: 1.0 },
        interpolation: Interpolation::Bilinear,
        normalization: Normalization::PerImage,
        upright: true,
    };
    pub const TORCHVISION: Self = Self {
        framing: Framing::Centre { crop_pct: 0.875 },
        interpolation: Interpolation::Bilinear,
        normalization: Normalization::IMAGENET,
        upright: false,
    };
    pub const TPU: Self = Self { framing: Framing::Tpu, interpolation: Interpolation::TfBicubic, ..Self::TORCHVISION };
}

impl fmt::Display for Preprocessing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.framing {
            Framing::Centre { crop_pct } => write!(f, "centre crop of {crop_pct}")?,
            Framing::Tpu => write!(f, "centre crop of size/(size+32)")?,
        }
        let filter = match self.interpolation {
            Interpolation::Nearest => "nearest-neighbour",
            Interpolation::Bilinear => "bilinear",
            Interpolation::Bicubic => "bicubic",
            Interpolation::Lanczos => "Lanczos",
            Interpolation::TfBicubic => "TensorFlow 1 bicubic",
        };
        write!(f, ", {filter} resize, ")?;
        match self.normalization {
            Normalization::PerImage => write!(f, "each image standardised")?,
            Normalization::Fixed { mean, std } => write!(f, "mean {mean:?}, std {std:?}")?,
        }
        write!(f, ", EXIF rotation {}", if self.upright { "applied" } else { "ignored" })
    }
}

/// The random changes made to training images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Augmentation {
    None,
    Shift,
    ShiftFlip,
    MildCropFlip,
    CropFlip,
}

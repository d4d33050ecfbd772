//! How an image becomes a network's input.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::framing::Framing;

/// The shares of red, green and blue in a grey value, as in Pillow and torchvision.
pub const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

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
    // TensorFlow 2's and Keras's, which does not antialias either.
    TfBilinear,
    // OpenCV's default, and so albumentations'. It does not antialias, and gives bytes.
    OpencvLinear,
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
    pub const IMAGENET_MOMENTS: [[f32; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];
    pub const IMAGENET: Self = Self::Fixed { mean: Self::IMAGENET_MOMENTS[0], std: Self::IMAGENET_MOMENTS[1] };

    /// Leaves the values from 0 to 255.
    pub const BYTES: Self = Self::Fixed { mean: [0.0; 3], std: [1.0 / 255.0; 3] };

    pub fn checked(mean: [f32; 3], std: [f32; 3]) -> Result<Self, String> {
        let mean_fits = mean.iter().all(|mean| (0.0..=1.0).contains(mean));
        let std_fits = std.iter().all(|std| (1e-4..=1.0).contains(std));
        if !(mean_fits && std_fits) {
            return Err(format!("the mean {mean:?} and std {std:?} must be on a scale of 0 to 1, with std above 0"));
        }
        Ok(Self::Fixed { mean, std })
    }

    /// With another mean, another deviation or both. If it has none of its own to keep, ImageNet's is taken.
    pub fn with_moments(self, new_mean: Option<[f32; 3]>, new_std: Option<[f32; 3]>) -> Result<Self, String> {
        let [mean, std] = match self {
            Self::Fixed { mean, std } => [mean, std],
            Self::PerImage => Self::IMAGENET_MOMENTS,
        };
        Self::checked(new_mean.unwrap_or(mean), new_std.unwrap_or(std))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    pub framing: Framing,
    pub interpolation: Interpolation,
    pub normalization: Normalization,
    /// Whether a photograph is first turned upright by its EXIF orientation.
    #[serde(rename = "upright")]
    pub exif_transpose: bool,
    /// Whether the network takes blue first and red last. The mean and deviation are in that order too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub blue_first: bool,
}

impl Preprocessing {
    /// What Keras's `image_dataset_from_directory` gives.
    pub const KERAS: Self = Self {
        framing: Framing::Squash { crop_pct: 1.0 },
        interpolation: Interpolation::TfBilinear,
        normalization: Normalization::BYTES,
        ..Self::TORCHVISION
    };

    /// Whether its numbers are in range. People edit the files that it is read from.
    pub fn is_sound(&self) -> bool {
        let is_usable = match self.normalization {
            Normalization::Fixed { mean, std } => Normalization::checked(mean, std).is_ok(),
            Normalization::PerImage => true,
        };
        is_usable && self.framing.is_sound()
    }

    pub const SMALL_IMAGES: Self = Self {
        framing: Framing::Centre { crop_pct: 1.0 },
        interpolation: Interpolation::Bilinear,
        normalization: Normalization::PerImage,
        exif_transpose: true,
        blue_first: false,
    };
    pub const TORCHVISION: Self = Self {
        framing: Framing::Centre { crop_pct: 0.875 },
        interpolation: Interpolation::Bilinear,
        normalization: Normalization::IMAGENET,
        exif_transpose: false,
        blue_first: false,
    };
    pub const TPU: Self = Self { framing: Framing::Tpu, interpolation: Interpolation::TfBicubic, ..Self::TORCHVISION };
}

impl Interpolation {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Nearest => "nearest-neighbour",
            Self::Bilinear => "bilinear",
            Self::Bicubic => "bicubic",
            Self::Lanczos => "Lanczos",
            Self::TfBicubic => "TensorFlow 1 bicubic",
            Self::TfBilinear => "TensorFlow bilinear",
            Self::OpencvLinear => "OpenCV linear",
        }
    }
}

impl fmt::Display for Normalization {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::PerImage => write!(f, "each image standardised"),
            Self::Fixed { mean, std } => write!(f, "mean {mean:?}, std {std:?}"),
        }
    }
}

impl fmt::Display for Preprocessing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} resize, {}", self.framing, self.interpolation.in_words(), self.normalization)?;
        if self.blue_first {
            write!(f, ", channels in BGR order")?;
        }
        write!(f, ", EXIF rotation {}", if self.exif_transpose { "applied" } else { "ignored" })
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
    NudgeAlternate,
    MildCropFlip,
    CropFlip,
}

/// Test-time augmentation: the views of each image whose logits are averaged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Tta {
    #[default]
    None,
    Flip,
    // Six views of each image that the network is unsure of.
    Selective,
}

impl Tta {
    pub fn is_none(&self) -> bool {
        *self == Self::None
    }
}

//! Which part of an image is scored. It is kept as shares, so that it holds at any size.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::image_size::ImageSize;

/// The values that a flag or a record may give `crop_pct`. Over 1, the resized image is padded.
pub const CROP_PCTS: RangeInclusive<f64> = 0.1..=10.0;
/// Any quotient of two sides is within these.
const SOUND_SHARES: RangeInclusive<f64> = 1e-3..=1e3;
/// A share may be a quotient of two sides, and dividing by it must give the other one back.
const SLACK: f64 = 1e-9;

/// What `--crop_pct` asks for.
#[derive(Clone, Copy)]
pub enum Crop {
    Share(f64),
    /// The whole image, as in `Resize((height, width))`.
    Squash,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Framing {
    /// torchvision's and timm's: the shorter side is resized to size / `crop_pct`, and the centre cut out. Where that
    /// is no square, the image is resized to cover it, as timm does.
    Centre { crop_pct: f64 },
    /// Hugging Face's: by the shorter side too, but a crop that cannot be centred lies up and to the left.
    CentreRoundedDown { crop_pct: f64 },
    /// Both sides are resized to size / `crop_pct`, whatever their ratio, and the centre cut out.
    Squash { crop_pct: f64 },
    /// The same, with Hugging Face's rounding.
    SquashRoundedDown { crop_pct: f64 },
    /// tensorflow/tpu's: a centre square of size / (size + 32) of the shorter side is resized.
    Tpu,
    /// Any resize and centre crop that the others cannot express.
    Resized(Resizing),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resizing {
    pub fit: Fit,
    /// For the height and the width. The target of the resize is the size divided by these, and rounded down.
    pub crop_pcts: [f64; 2],
    /// Whether a crop that cannot be centred lies up and to the left, as Hugging Face's does.
    pub rounds_down: bool,
    /// The colour around a resized image that is smaller than the crop.
    pub fill: [u8; 3],
}

/// How an image is resized to a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fit {
    /// torchvision's `Resize(n)`: its shorter side becomes the target's longer one.
    ShorterSide,
    /// torchvision's `Resize((height, width))`.
    Squash,
    /// timm's `ResizeKeepRatio`: it keeps its shape, and just covers the target.
    Cover,
    /// The same with `longest=1`: it just fits inside the target.
    Inside,
}

impl Resizing {
    pub fn by_share(fit: Fit, crop_pct: f64) -> Self {
        Self { fit, crop_pcts: [crop_pct; 2], rounds_down: false, fill: [0; 3] }
    }

    /// A resize to `target`, and a crop to `size`.
    pub fn between(fit: Fit, target: ImageSize, size: ImageSize) -> Self {
        let crop_pcts = [share(size.height, target.height), share(size.width, target.width)];
        Self { crop_pcts, ..Self::by_share(fit, 1.0) }
    }

    /// Height first.
    pub fn target(&self, size: ImageSize) -> [f64; 2] {
        [0, 1].map(|axis| (size.sides()[axis] as f64 / self.crop_pcts[axis]).floor().max(1.0))
    }
}

fn share(side: usize, resized: usize) -> f64 {
    let share = side as f64 / resized as f64;
    // Dividing the side by the share must not give a hair under `resized`, which is then rounded down.
    let falls_short = side as f64 / share < resized as f64;
    if falls_short { share.next_down() } else { share }
}

impl Framing {
    /// As `--crop_pct` changes it.
    pub fn with_crop(self, crop: Crop) -> Self {
        match crop {
            Crop::Share(share) => self.with_crop_pct(share),
            Crop::Squash => Self::Squash { crop_pct: 1.0 },
        }
    }

    /// A resize to `target` and torchvision's `CenterCrop(size)`, in the plainest form that expresses them.
    pub fn resize_and_crop(fit: Fit, target: ImageSize, size: ImageSize) -> Self {
        let are_square = target.is_square() && size.is_square();
        match fit {
            Fit::ShorterSide if are_square => Self::Centre { crop_pct: share(size.height, target.height) },
            Fit::Squash if are_square || target == size => {
                Self::Squash { crop_pct: size.height as f64 / target.height as f64 }
            }
            _ => Self::Resized(Resizing::between(fit, target, size)),
        }
    }

    /// What it does at `size`. `None` for tensorflow/tpu's way, which crops first.
    pub fn resizing(self, size: ImageSize) -> Option<Resizing> {
        let with_slack = |fit, crop_pct: f64, rounds_down| {
            let target = size.sides().map(|side| (side as f64 / crop_pct + SLACK) as usize);
            Resizing { rounds_down, ..Resizing::between(fit, target.into(), size) }
        };
        Some(match self {
            Self::Centre { crop_pct } => {
                let covering = Resizing::by_share(Fit::Cover, crop_pct);
                let [height, width] = covering.target(size);
                if height == width { Resizing { fit: Fit::ShorterSide, ..covering } } else { covering }
            }
            Self::CentreRoundedDown { crop_pct } => with_slack(Fit::ShorterSide, crop_pct, true),
            Self::Squash { crop_pct } => with_slack(Fit::Squash, crop_pct, false),
            Self::SquashRoundedDown { crop_pct } => with_slack(Fit::Squash, crop_pct, true),
            Self::Resized(resizing) => resizing,
            Self::Tpu => return None,
        })
    }

    /// The same way of cropping, with another share. tensorflow/tpu's way has no share of its own.
    pub fn with_crop_pct(self, crop_pct: f64) -> Self {
        match self {
            Self::Centre { .. } | Self::Tpu => Self::Centre { crop_pct },
            Self::CentreRoundedDown { .. } => Self::CentreRoundedDown { crop_pct },
            Self::Squash { .. } => Self::Squash { crop_pct },
            Self::SquashRoundedDown { .. } => Self::SquashRoundedDown { crop_pct },
            Self::Resized(resizing) => Self::Resized(Resizing { crop_pcts: [crop_pct; 2], ..resizing }),
        }
    }

    /// The share of the resize's target that is kept at `size`. Of two, it is the smaller.
    pub fn crop_pct(self, size: ImageSize) -> f64 {
        match self {
            Self::Centre { crop_pct }
            | Self::CentreRoundedDown { crop_pct }
            | Self::Squash { crop_pct }
            | Self::SquashRoundedDown { crop_pct } => crop_pct,
            Self::Resized(Resizing { crop_pcts: [down, across], .. }) => down.min(across),
            Self::Tpu => size.shorter_side() as f64 / (size.shorter_side() + 32) as f64,
        }
    }

    pub(super) fn is_sound(self) -> bool {
        match self {
            Self::Resized(resizing) => resizing.crop_pcts.iter().all(|share| SOUND_SHARES.contains(share)),
            _ => SOUND_SHARES.contains(&self.crop_pct(ImageSize::square(32))),
        }
    }
}

impl fmt::Display for Framing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Centre { crop_pct } => write!(f, "centre crop of {crop_pct}"),
            Self::CentreRoundedDown { crop_pct } => write!(f, "centre crop of {crop_pct} rounded as Hugging Face does"),
            Self::Squash { crop_pct } => write!(f, "squashed, centre crop of {crop_pct}"),
            Self::SquashRoundedDown { crop_pct } => {
                write!(f, "squashed, centre crop of {crop_pct} rounded as Hugging Face does")
            }
            Self::Tpu => write!(f, "centre crop of size/(size+32)"),
            Self::Resized(resizing) => resizing.fmt(f),
        }
    }
}

impl fmt::Display for Resizing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { fit, crop_pcts: [down, across], rounds_down, fill } = *self;
        let fit = match fit {
            Fit::ShorterSide => "resized by the shorter side",
            Fit::Squash => "squashed",
            Fit::Cover => "resized to cover",
            Fit::Inside => "resized to fit inside",
        };
        write!(f, "{fit}, centre crop of {down}")?;
        if across != down {
            write!(f, " by {across}")?;
        }
        if rounds_down {
            f.write_str(" rounded as Hugging Face does")?;
        }
        if fill != [0; 3] {
            write!(f, " with a border of {fill:?}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_resize_and_crop_gives_its_target_back(
            sides in [4..600usize, 4..600usize, 4..600usize, 4..600usize],
            are_square: bool,
            fit in select(vec![Fit::ShorterSide, Fit::Squash, Fit::Cover, Fit::Inside]),
        ) {
            let [target, size] = [0, 2].map(|at| ImageSize::from([sides[at], sides[at + usize::from(!are_square)]]));
            let framing = Framing::resize_and_crop(fit, target, size);
            let resizing = framing.resizing(size).unwrap();
            prop_assert_eq!((resizing.fit, resizing.target(size)), (fit, target.sides().map(|side| side as f64)));
            prop_assert!(framing.is_sound());
            prop_assert_eq!(serde_json::from_str::<Framing>(&serde_json::to_string(&framing).unwrap()).unwrap(), framing);
        }
    }
}

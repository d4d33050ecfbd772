//! The height and width of a network's input.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub(super) const SIDES: RangeInclusive<usize> = 4..=2048;

/// In pixels. It is written `224` for a square, and otherwise `32x64`, height first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct ImageSize {
    pub height: usize,
    pub width: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "an image size must be a number, or a height and a width")]
enum Stored {
    Side(usize),
    Sides([usize; 2]),
}

impl ImageSize {
    pub const fn square(side: usize) -> Self {
        Self { height: side, width: side }
    }

    /// `None` if a side is too short or too long to score at.
    pub fn checked(height: usize, width: usize) -> Option<Self> {
        (SIDES.contains(&height) && SIDES.contains(&width)).then_some(Self { height, width })
    }

    pub fn is_square(self) -> bool {
        self.height == self.width
    }

    /// Height first.
    pub fn sides(self) -> [usize; 2] {
        [self.height, self.width]
    }

    pub fn shorter_side(self) -> usize {
        self.height.min(self.width)
    }

    pub fn fits_within(self, other: Self) -> bool {
        self.height <= other.height && self.width <= other.width
    }

    /// The number of values in one RGB image.
    pub fn rgb_len(self) -> usize {
        self.height * self.width * 3
    }

    /// Of a batch of RGB images, channels last.
    pub fn batch_dims(self, images: usize) -> [usize; 4] {
        [images, self.height, self.width, 3]
    }
}

impl From<[usize; 2]> for ImageSize {
    fn from([height, width]: [usize; 2]) -> Self {
        Self { height, width }
    }
}

impl From<Stored> for ImageSize {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Side(side) => Self::square(side),
            Stored::Sides(sides) => sides.into(),
        }
    }
}

impl From<ImageSize> for Stored {
    fn from(size: ImageSize) -> Self {
        if size.is_square() { Self::Side(size.height) } else { Self::Sides(size.sides()) }
    }
}

impl FromStr for ImageSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (height, width) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
        let sides = height.trim().parse().ok().zip(width.trim().parse().ok());
        sides.and_then(|(height, width)| Self::checked(height, width)).ok_or_else(|| {
            let (least, most) = SIDES.into_inner();
            format!("`{text}` is not an image size from {least} to {most}, such as 224, or 32x64 with the height first")
        })
    }
}

/// The names of stored graphs depend on this.
impl fmt::Display for ImageSize {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_square() { write!(f, "{}", self.height) } else { write!(f, "{}x{}", self.height, self.width) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_square_is_one_number_and_any_other_size_has_its_height_first() {
        let wide = ImageSize { height: 32, width: 64 };
        for (size, text, json) in [(ImageSize::square(224), "224", "224"), (wide, "32x64", "[32,64]")] {
            assert_eq!((size.to_string(), text.parse()), (text.to_owned(), Ok(size)));
            assert_eq!(serde_json::to_string(&size).unwrap(), json);
            assert_eq!(serde_json::from_str::<ImageSize>(json).unwrap(), size);
        }
        assert_eq!(["32X64", " 32 × 64"].map(|text| text.parse().ok()), [Some(wide); 2]);
        for text in ["", "x", "32x", "3x32x64", "32x3", "4096x32", "-32"] {
            assert!(text.parse::<ImageSize>().is_err(), "{text}");
        }
    }
}

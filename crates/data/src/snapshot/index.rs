//! A snapshot's files: `snapshot.json`, and `pixels-N` and `values-N` for each process that wrote a part.
//!
//! An image is stored channel by channel. Each value takes one or two bytes, as a place in its channel's list in
//! `values-N`, or four as itself. All numbers are little-endian.

use dawnwatch_core::config::{ImageSize, InputShape};
use dawnwatch_metrics::{Label, Problem};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub const INDEX: &str = "snapshot.json";
pub const MAX_INDEX_BYTES: u64 = 1 << 30;
/// In one image.
pub const MAX_VALUES: usize = 1 << 26;

pub fn pixels_name(part: usize) -> String {
    format!("pixels-{part}")
}

pub fn values_name(part: usize) -> String {
    format!("values-{part}")
}

/// Of an image's values, channel by channel.
pub fn checksum(planes: &[f32]) -> u64 {
    xxh3_64(bytemuck::cast_slice(planes))
}

/// The serialised names of this and of its parts are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Index {
    pub channels: usize,
    pub size: ImageSize,
    /// For each part, the length of each channel's list.
    pub parts: Vec<Vec<usize>>,
    pub labels: Vec<Label>,
    pub names: Option<Vec<String>>,
    pub images: Vec<Location>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Location {
    pub part: usize,
    pub offset: u64,
    pub value_bytes: usize,
    pub checksum: u64,
}

impl Index {
    pub fn shape(&self) -> InputShape {
        InputShape { size: self.size, channels: self.channels }
    }

    pub fn is_sound(&self) -> bool {
        let count = self.images.len();
        (1..=MAX_VALUES).contains(&self.shape().len())
            && self.labels.len() == count
            && self.labels.iter().all(|label| label.classes().is_sorted_by(|a, b| a < b))
            && (Problem::of(&self.labels).is_single_label()
                || self.labels.iter().all(|it| matches!(it, Label::Several(_))))
            && self.names.as_ref().is_none_or(|names| names.len() == count)
            && self.parts.iter().all(|lists| lists.len() == self.channels)
            && self.images.iter().all(|it| it.part < self.parts.len() && [1, 2, 4].contains(&it.value_bytes))
    }
}

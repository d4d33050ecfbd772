//! Random crops, shifts and flips of training images.

use dawnwatch_core::config::{Augmentation, ImageSize, Preprocessing};
use image::RgbImage;
use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use super::preprocess::{framed, mirror, normalize, resize};
use super::region::{Region, Span};

/// A region of at least `least_area` of the image with an aspect from 3:4 to 4:3, if ten
/// attempts find one.
fn random_region(image: &RgbImage, least_area: f64, random: &mut Pcg64Mcg) -> Option<Region> {
    let full_width = f64::from(image.width());
    let full_height = f64::from(image.height());
    for _attempt in 0..10 {
        let area = full_width * full_height * random.random_range(least_area..=1.0);
        let aspect = (4.0f64 / 3.0).powf(random.random_range(-1.0..=1.0));
        let width = (area * aspect).sqrt().round();
        let height = (area / aspect).sqrt().round();
        if (1.0..=full_width).contains(&width) && (1.0..=full_height).contains(&height) {
            let left = f64::from(random.random_range(0..=(full_width - width) as u32));
            let top = f64::from(random.random_range(0..=(full_height - height) as u32));
            return Some(Region { across: Span { start: left, len: width }, down: Span { start: top, len: height } });
        }
    }
    None
}

/// Moves the picture by up to an eighth of its size each way, bringing in black: at 32 pixels,
/// the usual padding by 4 and random crop.
fn shift_with_black(values: &mut [f32], size: usize, random: &mut Pcg64Mcg) {
    let reach = (size as i32 + 4) / 8;
    let down = random.random_range(-reach..=reach) as isize;
    let right = random.random_range(-reach..=reach) as isize;
    slide(values, down * 3 * size as isize);
    for row in values.chunks_mut(3 * size) {
        slide(row, 3 * right);
    }
}

/// Moves the values towards the end, or towards the start if `by` is negative, and fills the gap with zeros.
fn slide(values: &mut [f32], by: isize) {
    let len = values.len();
    let distance = by.unsigned_abs();
    if by >= 0 {
        values.copy_within(..len - distance, distance);
        values[..distance].fill(0.0);
    } else {
        values.copy_within(distance.., 0);
        values[len - distance..].fill(0.0);
    }
}

/// Moves the picture by up to a sixteenth of its size each way, bringing in its reflection.
fn nudge(values: &mut [f32], size: usize, random: &mut Pcg64Mcg) {
    let reach = (size as i32 + 8) / 16;
    let down = random.random_range(-reach..=reach);
    let right = random.random_range(-reach..=reach);
    shift_with_reflection(values, size, [down, right]);
}

/// Moves one picture by less than its size.
pub fn shift_with_reflection(values: &mut [f32], width: usize, [down, right]: [i32; 2]) {
    let height = values.len() / (3 * width);
    let source = |at: usize, by: i32, extent: usize| {
        let last = extent as i32 - 1;
        let reflected_at_start = (at as i32 - by).abs();
        (last - (last - reflected_at_start).abs()) as usize
    };
    let original = values.as_chunks::<3>().0.to_vec();
    for (y, row) in values.as_chunks_mut::<3>().0.chunks_mut(width).enumerate() {
        let source_row = &original[source(y, down, height) * width..];
        for (x, pixel) in row.iter_mut().enumerate() {
            *pixel = source_row[source(x, right, width)];
        }
    }
}

/// The random choices of one view.
pub struct Randomness {
    pub random: Pcg64Mcg,
    /// For augmentations that mirror an image in every other epoch: whether this is such an epoch.
    pub is_mirrored_turn: bool,
}

/// Fills `output` with one training view of `image`, normalised.
pub fn training_view(
    image: &RgbImage,
    augmentation: Augmentation,
    preprocessing: &Preprocessing,
    size: usize,
    mut randomness: Randomness,
    output: &mut [f32],
) {
    let random = &mut randomness.random;
    let region = match augmentation {
        Augmentation::CropFlip => random_region(image, 0.08, random),
        Augmentation::MildCropFlip => random_region(image, 0.35, random),
        _ => None,
    };
    let pixels = match region {
        Some(region) => resize(image, region, preprocessing.interpolation, ImageSize::square(size)),
        None => framed(image, preprocessing, ImageSize::square(size)),
    };
    pixels.copy_to(output);
    match augmentation {
        Augmentation::Shift | Augmentation::ShiftFlip => shift_with_black(output, size, random),
        Augmentation::NudgeAlternate => nudge(output, size, random),
        _ => {}
    }
    let is_mirrored = match augmentation {
        Augmentation::None | Augmentation::Shift => false,
        Augmentation::NudgeAlternate => randomness.is_mirrored_turn,
        _ => random.random_bool(0.5),
    };
    if is_mirrored {
        mirror(output, size);
    }
    normalize(preprocessing.normalization, output);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use dawnwatch_core::config::Normalization;
    use rand::SeedableRng;

    use super::*;

    /// Every offset that a red pixel at `x`, `y` is seen at.
    fn positions(augmentation: Augmentation, (x, y): (u32, u32), is_mirrored_turn: bool) -> BTreeSet<(usize, usize)> {
        let mut image = RgbImage::new(32, 32);
        image[(x, y)] = [255, 0, 0].into();
        let normalization = Normalization::Fixed { mean: [0.0; 3], std: [1.0; 3] };
        let preprocessing = Preprocessing { normalization, ..Preprocessing::SMALL_IMAGES };
        let view = |seed| {
            let randomness = Randomness { random: Pcg64Mcg::seed_from_u64(seed), is_mirrored_turn };
            let mut output = vec![0.0; 3072];
            training_view(&image, augmentation, &preprocessing, 32, randomness, &mut output);
            (0..1024).filter(move |pixel| output[3 * pixel] > 0.99).map(|pixel| (pixel % 32, pixel / 32))
        };
        (0..3000).flat_map(view).collect()
    }

    fn grid(xs: impl Iterator<Item = usize>, ys: std::ops::RangeInclusive<usize>) -> BTreeSet<(usize, usize)> {
        xs.flat_map(|x| ys.clone().map(move |y| (x, y))).collect()
    }

    #[test]
    fn a_shift_reflects_at_each_axis_own_end() {
        let picture = |values: [f32; 6]| values.map(|value| [value; 3]).concat();
        let mut values = picture([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        shift_with_reflection(&mut values, 3, [-1, -1]);
        assert_eq!(values, picture([4.0, 5.0, 4.0, 1.0, 2.0, 1.0]));
    }

    #[test]
    fn shift_and_flip_reach_every_position_within_four_pixels() {
        assert_eq!(positions(Augmentation::ShiftFlip, (8, 20), false), grid((4..=12).chain(19..=27), 16..=24));
    }

    #[test]
    fn a_nudge_reaches_two_pixels_reflects_and_mirrors_in_its_turn() {
        assert_eq!(positions(Augmentation::NudgeAlternate, (8, 20), false), grid(6..=10, 18..=22));
        assert_eq!(positions(Augmentation::NudgeAlternate, (8, 20), true), grid(21..=25, 18..=22));
        // Column 0 is only reached by the reflection of column 2, or by moving it there.
        assert_eq!(positions(Augmentation::NudgeAlternate, (2, 20), false), grid(0..=4, 18..=22));
    }
}

//! Random crops, shifts and flips of training images.

use image::RgbImage;
use rand::RngExt;
use rand_pcg::Pcg64Mcg;

use super::preprocess::{Region, normalize, resize, scored_region};
use crate::config::{Augmentation, Preprocessing};

/// A region of at least `least_area` of the image with an aspect from 3:4 to 4:3, if ten
/// attempts find one.
fn random_region(image: &RgbImage, least_area: f64, random: &mut Pcg64Mcg) -> Option<Region> {
    let (full_width, full_height) = (f64::from(image.width()), f64::from(image.height()));
    (0..10).find_map(|_| {
        let area = full_width * full_height * random.random_range(least_area..=1.0);
        let aspect = (4.0f64 / 3.0).powf(random.random_range(-1.0..=1.0));
        let (width, height) = ((area * aspect).sqrt().round(), (area / aspect).sqrt().round());
        let fits = (1.0..=full_width).contains(&width) && (1.0..=full_height).contains(&height);
        let mut offset = |room: f64| f64::from(random.random_range(0..=room as u32));
        fits.then(|| Region { left: offset(full_width - width), top: offset(full_height - height), width, height })
    })
}

/// Moves the picture by up to an eighth of its size each way, bringing in black: at 32 pixels,
/// the usual padding by 4 and random crop.
fn shift(values: &mut [f32], size: usize, random: &mut Pcg64Mcg) {
    fn slide(values: &mut [f32], by: isize) {
        let (len, distance) = (values.len(), by.unsigned_abs());
        if by >= 0 {
            values.copy_within(..len - distance, distance);
            values[..distance].fill(0.0);
        } else {
            values.copy_within(distance.., 0);
            values[len - distance..].fill(0.0);
        }
    }

    let reach = (size as i32 + 4) / 8;
    let [down, right] = [(); 2].map(|()| random.random_range(-reach..=reach) as isize);
    slide(values, down * 3 * size as isize);
    values.chunks_mut(3 * size).for_each(|row| slide(row, 3 * right));
}

/// Fills `output` with one training view of `image`, normalised.
pub fn training_view(
    image: &RgbImage,
    (augmentation, preprocessing): (Augmentation, &Preprocessing),
    size: usize,
    random: &mut Pcg64Mcg,
    output: &mut [f32],
) {
    let region = match augmentation {
        Augmentation::CropFlip => random_region(image, 0.08, random),
        Augmentation::MildCropFlip => random_region(image, 0.35, random),
        _ => None,
    };
    let region = region.unwrap_or_else(|| scored_region(image, preprocessing.framing, size));
    resize(image, region, preprocessing.interpolation, size).copy_to(output);
    if matches!(augmentation, Augmentation::Shift | Augmentation::ShiftFlip) {
        shift(output, size, random);
    }
    if !matches!(augmentation, Augmentation::None | Augmentation::Shift) && random.random_bool(0.5) {
        output.as_chunks_mut::<3>().0.chunks_mut(size).for_each(<[_]>::reverse);
    }
    normalize(preprocessing.normalization, output);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::SeedableRng;

    use super::*;
    use crate::config::Normalization;

    #[test]
    fn shift_and_flip_reach_every_position_within_four_pixels() {
        let mut image = RgbImage::new(32, 32);
        image[(8, 20)] = [255, 0, 0].into();
        let normalization = Normalization::Fixed { mean: [0.0; 3], std: [1.0; 3] };
        let preprocessing = Preprocessing { normalization, ..Preprocessing::SMALL_IMAGES };
        let (mut random, mut output) = (Pcg64Mcg::seed_from_u64(0), vec![0.0; 3072]);
        let mut view = |_| {
            training_view(&image, (Augmentation::ShiftFlip, &preprocessing), 32, &mut random, &mut output);
            output.iter().position(|&value| value > 0.99).unwrap()
        };
        let seen: BTreeSet<usize> = (0..3000).map(&mut view).collect();
        let expected = (16..=24).flat_map(|y| (4..=12).chain(19..=27).map(move |x| 3 * (32 * y + x)));
        assert_eq!(seen, expected.collect());
    }
}

//! From an image to a network's input: framing, resizing and normalising.

use image::RgbImage;

use super::pillow_resize::{self, Filter};
use super::tf_resize;
use crate::config::{Framing, Interpolation, Normalization, Preprocessing};

/// A part of an image, in pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub left: f64,
    pub top: f64,
    pub width: f64,
    pub height: f64,
}

/// A square of RGB values from 0 to 255, not yet normalised.
#[derive(Clone)]
pub enum Pixels {
    Bytes(Vec<u8>),
    /// TensorFlow's resize neither rounds nor clips.
    Floats(Vec<f32>),
}

impl Pixels {
    pub fn memory(&self) -> usize {
        match self {
            Self::Bytes(values) => values.len(),
            Self::Floats(values) => size_of_val(&values[..]),
        }
    }

    pub(super) fn copy_to(&self, output: &mut [f32]) {
        match self {
            Self::Bytes(values) => output.iter_mut().zip(values).for_each(|(to, &from)| *to = from.into()),
            Self::Floats(values) => output.copy_from_slice(values),
        }
    }

    pub fn normalize_into(&self, normalization: Normalization, output: &mut [f32]) {
        self.copy_to(output);
        normalize(normalization, output);
    }
}

/// Turns rows of `size` pixels from left to right.
pub fn mirror(values: &mut [f32], size: usize) {
    values.as_chunks_mut::<3>().0.chunks_mut(size).for_each(<[_]>::reverse);
}

pub(super) fn normalize(normalization: Normalization, values: &mut [f32]) {
    // Whole pixels and whole vectors at once.
    const RUN: usize = 24;
    let (mean, deviation) = match normalization {
        Normalization::Fixed { mean, std } => (mean.map(|m| 255.0 * m), std.map(|s| 255.0 * s)),
        Normalization::PerImage => {
            let (mut sums, mut squares) = ([0.0f64; RUN], [0.0f64; RUN]);
            for run in values.chunks(RUN) {
                for ((sum, square), &value) in sums.iter_mut().zip(&mut squares).zip(run) {
                    *sum += f64::from(value);
                    *square += f64::from(value * value);
                }
            }
            let count = values.len() as f64;
            let [mean, mean_square] = [sums, squares].map(|totals| totals.iter().sum::<f64>() / count);
            let deviation = (mean_square - mean * mean).max(1.0 / count).sqrt();
            ([mean as f32; 3], [deviation as f32; 3])
        }
    };
    let mean: [f32; RUN] = std::array::from_fn(|at| mean[at % 3]);
    let scale: [f32; RUN] = std::array::from_fn(|at| 1.0 / deviation[at % 3]);
    for run in values.chunks_mut(RUN) {
        for ((value, mean), scale) in run.iter_mut().zip(&mean).zip(&scale) {
            *value = (*value - mean) * scale;
        }
    }
}

/// The part of an image that is scored at `size`.
pub(super) fn scored_region(image: &RgbImage, framing: Framing, size: usize) -> Region {
    let extents = [image.width(), image.height()].map(f64::from);
    let (shorter, size) = (extents[0].min(extents[1]), size as f64);
    // Resizing this region gives the pixels that resizing all and then cropping would.
    let centre = |extent: f64, resized: f64, round: fn(f64) -> f64| {
        let (start, scale) = (round((resized - size) / 2.0), extent / resized);
        (start * scale, (size * scale).min(extent - start * scale))
    };
    let in_ratio = |extent: f64, resized_shorter: f64| (resized_shorter.floor() * extent / shorter).floor();
    let [(left, width), (top, height)] = extents.map(|extent| match framing {
        Framing::Centre { crop_pct } => centre(extent, in_ratio(extent, size / crop_pct), f64::round_ties_even),
        // Here the share may be a quotient of two sizes, and must give the larger one back.
        Framing::CentreRoundedDown { crop_pct } => centre(extent, in_ratio(extent, size / crop_pct + 1e-9), f64::floor),
        Framing::Squash { crop_pct } => centre(extent, (size / crop_pct + 1e-9).floor(), f64::round_ties_even),
        Framing::Tpu => {
            let side = f64::from((size / (size + 32.0)) as f32 * shorter as f32).trunc().max(1.0);
            (((extent - side + 1.0) / 2.0).floor(), side)
        }
    });
    Region { left, top, width, height }
}

pub(super) fn resize(image: &RgbImage, region: Region, interpolation: Interpolation, size: usize) -> Pixels {
    let filter = match interpolation {
        Interpolation::TfBicubic => return Pixels::Floats(tf_resize::bicubic(image, region, size)),
        Interpolation::Nearest => Filter::Nearest,
        Interpolation::Bilinear => Filter::Bilinear,
        Interpolation::Bicubic => Filter::Bicubic,
        Interpolation::Lanczos => Filter::Lanczos,
    };
    Pixels::Bytes(pillow_resize::resize(image, region, filter, size))
}

/// An image as it is scored at `size`.
pub fn frame(image: &RgbImage, preprocessing: &Preprocessing, size: usize) -> Pixels {
    resize(image, scored_region(image, preprocessing.framing, size), preprocessing.interpolation, size)
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_flat_image_standardises_to_zeros() {
        let mut values = [7.0; 48];
        normalize(Normalization::PerImage, &mut values);
        assert_eq!(values, [0.0; 48]);
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn any_shape_keeps_a_flat_colour(
            width in 1..300u32,
            height in 1..300u32,
            size in 4..70usize,
            preprocessing in proptest::sample::select(vec![Preprocessing::SMALL_IMAGES, Preprocessing::TORCHVISION, Preprocessing::TPU]),
        ) {
            let image = RgbImage::from_pixel(width, height, [10, 120, 250].into());
            let mut values = vec![0.0; size * size * 3];
            frame(&image, &preprocessing, size).copy_to(&mut values);
            let expected = [10.0, 120.0, 250.0].iter().cycle();
            prop_assert!(values.iter().zip(expected).all(|(value, expected)| (value - expected).abs() <= 1.0));
        }
    }
}

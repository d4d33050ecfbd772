//! From an image to a network's input: framing, resizing and normalising.

use dawnwatch_core::config::{Framing, Interpolation, Normalization, Preprocessing};
use image::RgbImage;

use super::pillow_resize::{self, Filter};
use super::tf_resize;
use crate::region::{Region, Span};

/// A square of RGB values from 0 to 255, not yet normalised.
#[derive(Clone)]
pub enum Pixels {
    Bytes(Vec<u8>),
    /// TensorFlow's resize neither rounds nor clips.
    Floats(Vec<f32>),
}

impl Pixels {
    /// In bytes.
    pub fn memory(&self) -> usize {
        match self {
            Self::Bytes(values) => values.len(),
            Self::Floats(values) => size_of_val(&values[..]),
        }
    }

    pub(super) fn copy_to(&self, output: &mut [f32]) {
        match self {
            Self::Bytes(values) => {
                for (to, &from) in output.iter_mut().zip(values) {
                    *to = from.into();
                }
            }
            Self::Floats(values) => output.copy_from_slice(values),
        }
    }

    fn reverse_channels(&mut self) {
        fn reverse<T>(values: &mut [T]) {
            for pixel in values.chunks_mut(3) {
                pixel.reverse();
            }
        }
        match self {
            Self::Bytes(values) => reverse(values),
            Self::Floats(values) => reverse(values),
        }
    }

    pub fn append_normalized(&self, normalization: Normalization, output: &mut Vec<f32>) {
        let start = output.len();
        match self {
            Self::Bytes(values) => output.extend(values.iter().map(|&value| f32::from(value))),
            Self::Floats(values) => output.extend_from_slice(values),
        }
        normalize(normalization, &mut output[start..]);
    }
}

/// Flips rows of `size` pixels from left to right.
pub fn mirror(values: &mut [f32], size: usize) {
    let (pixels, _) = values.as_chunks_mut::<3>();
    for row in pixels.chunks_mut(size) {
        row.reverse();
    }
}

/// Values are taken in runs of this length, which is a whole number both of pixels and of SIMD vectors.
const RUN: usize = 24;

/// For each channel, on a scale of 0 to 255.
struct Moments {
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl Moments {
    /// Over all the channels together, as in TensorFlow's `per_image_standardization`.
    fn of_image(values: &[f32]) -> Self {
        let mut sums = [0.0f64; RUN];
        let mut squares = [0.0f64; RUN];
        for run in values.chunks(RUN) {
            for ((sum, square), &value) in sums.iter_mut().zip(&mut squares).zip(run) {
                *sum += f64::from(value);
                *square += f64::from(value * value);
            }
        }
        let count = values.len() as f64;
        let mean = sums.iter().sum::<f64>() / count;
        let mean_square = squares.iter().sum::<f64>() / count;
        let deviation = (mean_square - mean * mean).max(1.0 / count).sqrt();
        Self { mean: [mean as f32; 3], deviation: [deviation as f32; 3] }
    }
}

pub(super) fn normalize(normalization: Normalization, values: &mut [f32]) {
    let moments = match normalization {
        Normalization::Fixed { mean, std } => {
            Moments { mean: mean.map(|mean| 255.0 * mean), deviation: std.map(|std| 255.0 * std) }
        }
        Normalization::PerImage => Moments::of_image(values),
    };
    let mean: [f32; RUN] = std::array::from_fn(|at| moments.mean[at % 3]);
    let scale: [f32; RUN] = std::array::from_fn(|at| 1.0 / moments.deviation[at % 3]);
    for run in values.chunks_mut(RUN) {
        for ((value, mean), scale) in run.iter_mut().zip(&mean).zip(&scale) {
            *value = (*value - mean) * scale;
        }
    }
}

/// The part of an image that is scored at `size`.
pub(super) fn scored_region(image: &RgbImage, framing: Framing, size: usize) -> Region {
    let width = f64::from(image.width());
    let height = f64::from(image.height());
    let across = scored_span(width, width.min(height), framing, size as f64);
    let down = scored_span(height, width.min(height), framing, size as f64);
    Region { across, down }
}

/// The scored part of an axis of `extent` pixels, in an image whose shorter side has `shorter`.
fn scored_span(extent: f64, shorter: f64, framing: Framing, size: f64) -> Span {
    // `crop_pct` may be a quotient of two sizes, and dividing by it must give the larger one back.
    const SLACK: f64 = 1e-9;
    let keeping_aspect = |resized_shorter: f64| (resized_shorter.floor() * extent / shorter).floor();
    // Resizing this span gives the pixels that resizing the axis to `resized` and then cropping would.
    let centre_crop = |resized: f64, round: fn(f64) -> f64| {
        let scale = extent / resized;
        let start = round((resized - size) / 2.0) * scale;
        Span { start, len: (size * scale).min(extent - start) }
    };
    match framing {
        Framing::Centre { crop_pct } => centre_crop(keeping_aspect(size / crop_pct), f64::round_ties_even),
        Framing::CentreRoundedDown { crop_pct } => centre_crop(keeping_aspect(size / crop_pct + SLACK), f64::floor),
        Framing::Squash { crop_pct } => centre_crop((size / crop_pct + SLACK).floor(), f64::round_ties_even),
        Framing::SquashRoundedDown { crop_pct } => centre_crop((size / crop_pct + SLACK).floor(), f64::floor),
        Framing::Tpu => {
            let side = f64::from((size / (size + 32.0)) as f32 * shorter as f32).trunc().max(1.0);
            Span { start: ((extent - side + 1.0) / 2.0).floor(), len: side }
        }
    }
}

pub(super) fn resize(image: &RgbImage, region: Region, interpolation: Interpolation, size: usize) -> Pixels {
    let filter = match interpolation {
        Interpolation::TfBicubic => return Pixels::Floats(tf_resize::bicubic(image, region, size)),
        Interpolation::TfBilinear => return Pixels::Floats(tf_resize::bilinear(image, region, size)),
        Interpolation::Nearest => Filter::Nearest,
        Interpolation::Bilinear => Filter::Bilinear,
        Interpolation::Bicubic => Filter::Bicubic,
        Interpolation::Lanczos => Filter::Lanczos,
    };
    Pixels::Bytes(pillow_resize::resize(image, region, filter, size))
}

/// An image as it is scored at `size`.
pub fn crop_and_resize(image: &RgbImage, preprocessing: &Preprocessing, size: usize) -> Pixels {
    let region = scored_region(image, preprocessing.framing, size);
    let mut pixels = resize(image, region, preprocessing.interpolation, size);
    if preprocessing.blue_first {
        pixels.reverse_channels();
    }
    pixels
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
        fn a_resize_and_crop_gives_its_resized_side_back(size in 4..600usize, extra in 0..100usize) {
            let crop_pct = Framing::resize_and_crop(size + extra, size).crop_pct(size);
            prop_assert_eq!((size as f64 / crop_pct).floor() as usize, size + extra);
        }

        #[test]
        fn any_shape_keeps_a_flat_colour(
            width in 1..300u32,
            height in 1..300u32,
            size in 4..70usize,
            preprocessing in proptest::sample::select(vec![Preprocessing::SMALL_IMAGES, Preprocessing::TORCHVISION, Preprocessing::TPU]),
        ) {
            let image = RgbImage::from_pixel(width, height, [10, 120, 250].into());
            let mut values = vec![0.0; size * size * 3];
            crop_and_resize(&image, &preprocessing, size).copy_to(&mut values);
            let expected = [10.0, 120.0, 250.0].iter().cycle();
            prop_assert!(values.iter().zip(expected).all(|(value, expected)| (value - expected).abs() <= 1.0));
        }
    }
}

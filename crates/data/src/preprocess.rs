//! From an image to a network's input: framing, resizing and normalising.

use dawnwatch_core::config::{Fit, Framing, ImageSize, Interpolation, Normalization, Preprocessing};
use image::RgbImage;

use super::pillow_resize::{self, Filter};
use super::{opencv_resize, tf_resize};
use crate::region::{Region, Span};

/// Rows of RGB values from 0 to 255, not yet normalised.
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

/// Flips rows of `width` RGB pixels from left to right.
pub fn mirror(values: &mut [f32], width: usize) {
    let (pixels, _) = values.as_chunks_mut::<3>();
    for row in pixels.chunks_mut(width) {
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

/// The height and width that an image of `extents` is resized to, by each library's own arithmetic.
fn resized_extents(extents @ [height, width]: [f64; 2], fit: Fit, target: [f64; 2]) -> [f64; 2] {
    let [down, across] = [height / target[0], width / target[1]];
    let shrunk_by = |ratio: f64| extents.map(|extent| (extent / ratio).round_ties_even().max(1.0));
    match fit {
        Fit::ShorterSide => extents.map(|extent| (target[0].max(target[1]) * extent / height.min(width)).floor()),
        Fit::Squash => target,
        Fit::Cover => shrunk_by(down.min(across)),
        Fit::Inside => shrunk_by(down.max(across)),
    }
}

/// tensorflow/tpu's crop. It is a share of the largest region that has the shape of `size`.
fn tpu_region(extents: [f64; 2], size: ImageSize) -> Region {
    let sides = size.sides().map(|side| side as f64);
    let [down, across] = [0, 1].map(|axis| {
        let largest = extents[axis].min(extents[1 - axis] * sides[axis] / sides[1 - axis]);
        let len = f64::from(Framing::Tpu.crop_pct(size) as f32 * largest as f32).trunc().max(1.0);
        Span { start: ((extents[axis] - len + 1.0) / 2.0).floor(), len }
    });
    Region { across, down }
}

/// Sets a picture of `inner` in the middle of one of `size`. As in torchvision, an odd pixel of the border goes last.
fn padded<T: Copy + From<u8>>(values: &[T], inner: ImageSize, size: ImageSize, fill: [u8; 3]) -> Vec<T> {
    let mut output = fill.map(T::from).repeat(size.height * size.width);
    let [top, left] = [(size.height - inner.height) / 2, (size.width - inner.width) / 2];
    for (to, from) in output.chunks_mut(3 * size.width).skip(top).zip(values.chunks(3 * inner.width)) {
        to[3 * left..][..from.len()].copy_from_slice(from);
    }
    output
}

/// The part of an image that is scored at `size`, in RGB.
pub(super) fn framed(image: &RgbImage, preprocessing: &Preprocessing, size: ImageSize) -> Pixels {
    let extents = [image.height(), image.width()].map(f64::from);
    let Some(resizing) = preprocessing.framing.resizing(size) else {
        return resize(image, tpu_region(extents, size), preprocessing.interpolation, size);
    };
    let resized = resized_extents(extents, resizing.fit, resizing.target(size));
    let kept = [0, 1].map(|axis| size.sides()[axis].min(resized[axis] as usize));
    let round = if resizing.rounds_down { f64::floor } else { f64::round_ties_even };
    // Resizing these spans gives the pixels that resizing the whole image and then cropping it would.
    let [down, across] = [0, 1].map(|axis| {
        let (scale, kept) = (extents[axis] / resized[axis], kept[axis] as f64);
        let start = round((resized[axis] - kept) / 2.0) * scale;
        Span { start, len: (kept * scale).min(extents[axis] - start) }
    });
    let kept = ImageSize::from(kept);
    match resize(image, Region { across, down }, preprocessing.interpolation, kept) {
        pixels if kept == size => pixels,
        Pixels::Bytes(values) => Pixels::Bytes(padded(&values, kept, size, resizing.fill)),
        Pixels::Floats(values) => Pixels::Floats(padded(&values, kept, size, resizing.fill)),
    }
}

pub(super) fn resize(image: &RgbImage, region: Region, interpolation: Interpolation, size: ImageSize) -> Pixels {
    let filter = match interpolation {
        Interpolation::TfBicubic => return Pixels::Floats(tf_resize::bicubic(image, region, size)),
        Interpolation::TfBilinear => return Pixels::Floats(tf_resize::bilinear(image, region, size)),
        Interpolation::OpencvLinear => return Pixels::Bytes(opencv_resize::linear(image, region, size)),
        Interpolation::Nearest => Filter::Nearest,
        Interpolation::Bilinear => Filter::Bilinear,
        Interpolation::Bicubic => Filter::Bicubic,
        Interpolation::Lanczos => Filter::Lanczos,
    };
    Pixels::Bytes(pillow_resize::resize(image, region, filter, size))
}

/// An image as it is scored at `size`.
pub fn crop_and_resize(image: &RgbImage, preprocessing: &Preprocessing, size: ImageSize) -> Pixels {
    let mut pixels = framed(image, preprocessing, size);
    if preprocessing.blue_first {
        pixels.reverse_channels();
    }
    pixels
}

#[cfg(test)]
mod tests {
    use dawnwatch_core::config::Resizing;
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_flat_image_standardises_to_zeros() {
        let mut values = [7.0; 48];
        normalize(Normalization::PerImage, &mut values);
        assert_eq!(values, [0.0; 48]);
    }

    const BORDERED: Preprocessing = Preprocessing {
        framing: Framing::Resized(Resizing {
            fit: Fit::Inside,
            crop_pcts: [1.2; 2],
            rounds_down: false,
            fill: [10, 120, 250],
        }),
        ..Preprocessing::TPU
    };

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn any_shape_keeps_a_flat_colour(
            width in 1..300u32,
            height in 1..300u32,
            size in [4..70usize, 4..70usize].prop_map(ImageSize::from),
            preprocessing in proptest::sample::select(vec![Preprocessing::SMALL_IMAGES, Preprocessing::TORCHVISION, Preprocessing::TPU, Preprocessing::KERAS, BORDERED]),
        ) {
            let image = RgbImage::from_pixel(width, height, [10, 120, 250].into());
            let mut values = vec![0.0; size.rgb_len()];
            crop_and_resize(&image, &preprocessing, size).copy_to(&mut values);
            let expected = [10.0, 120.0, 250.0].iter().cycle();
            prop_assert!(values.iter().zip(expected).all(|(value, expected)| (value - expected).abs() <= 1.0));
        }
    }
}

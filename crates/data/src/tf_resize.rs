//! TensorFlow's ways of resizing, which no image crate offers. Neither antialiases.

use dawnwatch_core::config::ImageSize;
use image::RgbImage;

use super::region::{Region, Span};

/// One of the inputs that an output is blended from.
#[derive(Clone, Copy)]
struct Tap {
    input: usize,
    weight: f32,
}

/// TensorFlow 2's, between the centres of pixels.
fn bilinear_taps(span: Span, size: usize) -> Vec<[Tap; 2]> {
    let last = (span.start + span.len).ceil().max(1.0) - 1.0;
    let taps_of = |output: usize| {
        let source = (span.start + (output as f64 + 0.5) * span.len / size as f64 - 0.5).clamp(0.0, last);
        let weight = source.fract() as f32;
        [Tap { input: source as usize, weight: 1.0 - weight }, Tap { input: source.ceil() as usize, weight }]
    };
    (0..size).map(taps_of).collect()
}

/// TensorFlow 1's: no half-pixel offset, a = −0.75, and fractions rounded to 1/1024.
fn bicubic_taps(span: Span, size: usize) -> Vec<[Tap; 4]> {
    const A: f32 = -0.75;
    let near = |x: f32| ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0;
    let far = |x: f32| ((A * x - 5.0 * A) * x + 8.0 * A) * x - 4.0 * A;
    let start = span.start as usize;
    let len = (span.len as usize).max(1);
    let scale = len as f32 / size as f32;
    let taps_of = |output: usize| {
        let source = output as f32 * scale;
        let fraction = (source.fract() * 1024.0).round_ties_even() / 1024.0;
        let weights = [far(fraction + 1.0), near(fraction), near(1.0 - fraction), far(2.0 - fraction)];
        std::array::from_fn(|tap| {
            let within_span = (source as usize + tap).saturating_sub(1).min(len - 1);
            Tap { input: start + within_span, weight: weights[tap] }
        })
    };
    (0..size).map(taps_of).collect()
}

/// Resizes `region` to `size`.
pub fn bicubic(image: &RgbImage, region: Region, size: ImageSize) -> Vec<f32> {
    blend(image, &bicubic_taps(region.across, size.width), &bicubic_taps(region.down, size.height))
}

pub fn bilinear(image: &RgbImage, region: Region, size: ImageSize) -> Vec<f32> {
    let within = |span: Span, extent: u32| Span { len: span.len.min(f64::from(extent) - span.start), ..span };
    let [across, down] = [within(region.across, image.width()), within(region.down, image.height())];
    blend(image, &bilinear_taps(across, size.width), &bilinear_taps(down, size.height))
}

fn blend<const TAPS: usize>(image: &RgbImage, columns: &[[Tap; TAPS]], rows: &[[Tap; TAPS]]) -> Vec<f32> {
    let line_len = 3 * image.width() as usize;
    let first_column = columns[0][0].input;
    let last_column = columns[columns.len() - 1][TAPS - 1].input;
    // One output row after the vertical pass.
    let mut blended = vec![0.0; 3 * (last_column + 1 - first_column)];
    let mut output = Vec::with_capacity(3 * rows.len() * columns.len());
    for row in rows {
        blended.fill(0.0);
        for tap in row {
            let line = &image.as_raw()[tap.input * line_len + 3 * first_column..];
            for (sum, &value) in blended.iter_mut().zip(line) {
                *sum += tap.weight * f32::from(value);
            }
        }
        for column in columns {
            let blend = |channel: usize| -> f32 {
                column.iter().map(|tap| tap.weight * blended[3 * (tap.input - first_column) + channel]).sum()
            };
            output.extend([0, 1, 2].map(blend));
        }
    }
    output
}

//! OpenCV's default resize of bytes, `INTER_LINEAR`, in its own fixed-point arithmetic. It does not antialias.
//!
//! OpenCV halves an image by averaging squares of four pixels, which gives the same bytes as this does.

use dawnwatch_core::config::ImageSize;
use image::RgbImage;

use super::region::{Region, Span};

/// What a weight of 1 is stored as.
const ONE: f32 = 2048.0;

/// One of the two inputs that an output is blended from.
#[derive(Clone, Copy)]
struct Tap {
    input: usize,
    weight: i32,
}

/// Where each output's centre lies among the inputs. OpenCV keeps that in single precision.
fn sources(span: Span, size: usize) -> impl Iterator<Item = f32> {
    let scale = span.len / size as f64;
    (0..size).map(move |output| (span.start + (output as f64 + 0.5) * scale - 0.5) as f32)
}

fn taps(source: f32, extent: u32) -> [Tap; 2] {
    let (before, fraction) = (source.floor(), source - source.floor());
    [(before, 1.0 - fraction), (before + 1.0, fraction)].map(|(input, weight)| Tap {
        input: (input as usize).min(extent as usize - 1),
        weight: (weight * ONE).round_ties_even() as i32,
    })
}

/// Resizes `region` to `size`.
pub fn linear(image: &RgbImage, region: Region, size: ImageSize) -> Vec<u8> {
    let (width, height) = image.dimensions();
    // Past the edge, a column is taken whole. A row is blended with itself, which rounds differently.
    let within = |source: f32| source.clamp(0.0, (width - 1) as f32);
    let columns: Vec<_> = sources(region.across, size.width).map(|source| taps(within(source), width)).collect();
    let mut output = Vec::with_capacity(size.rgb_len());
    for source in sources(region.down, size.height) {
        let rows = taps(source, height).map(|tap| (&image.as_raw()[tap.input * 3 * width as usize..], tap.weight));
        for column in &columns {
            output.extend([0, 1, 2].map(|channel| {
                let [upper, lower] = rows.map(|(line, weight)| {
                    let [left, right] = column.map(|tap| tap.weight * i32::from(line[3 * tap.input + channel]));
                    (weight * ((left + right) >> 4)) >> 16
                });
                ((upper + lower + 2) >> 2) as u8
            }));
        }
    }
    output
}

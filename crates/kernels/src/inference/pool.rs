//! Pooling over any window.

use super::elementwise::keep_larger;
use super::geometry::{Sliding, items_in};
use crate::buffer::Buffer;
use crate::shape::len_of;
use crate::{parallel, simd};

/// Padding takes no part in either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Max,
    Sum,
}

/// `image` is `[height, width, channels]`.
pub fn pool(pooling: Pooling, input: &[f32], image: [usize; 3], window: &Sliding) -> Buffer {
    let [height, width, channels] = image;
    let images = items_in(input, len_of(image));
    let [output_height, output_width] = window.output([height, width]);
    let mut output = Buffer::new(len_of([images, output_height, output_width, channels]));
    parallel::for_each_chunk(&mut output, output_width * channels, |row, output| {
        output.fill(if pooling == Pooling::Max { f32::NEG_INFINITY } else { 0.0 });
        vectorized!(|simd| for tap_y in 0..window.size[0] {
            let Some(y) = window.source(0, row % output_height, tap_y, height) else { continue };
            let line = &input[(row / output_height * height + y) * width * channels..];
            for tap_x in 0..window.size[1] {
                for (x, target) in output.chunks_mut(channels).enumerate() {
                    let Some(x) = window.source(1, x, tap_x, width) else { continue };
                    let pixel = &line[x * channels..][..channels];
                    match pooling {
                        Pooling::Max => keep_larger(target, pixel),
                        Pooling::Sum => simd::add(simd, target, pixel),
                    }
                }
            }
        });
    });
    output
}

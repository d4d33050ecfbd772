//! Pooling over any window.

use pulp::Simd;

use super::elementwise::keep_larger;
use super::geometry::{Sliding, items_in};
use crate::buffer::Buffer;
use crate::scratch::with_scratch;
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
    let neutral = if pooling == Pooling::Max { f32::NEG_INFINITY } else { 0.0 };
    let line_len = width * channels;
    // The window's rows first, and then its columns.
    parallel::for_each_chunk(&mut output, output_width * channels, |row, output| {
        with_scratch(line_len, |line| {
            line.fill(neutral);
            output.fill(neutral);
            vectorized!(|simd| {
                for y in window.sources(0, row % output_height, height) {
                    merge(simd, pooling, line, &input[(row / output_height * height + y) * line_len..][..line_len]);
                }
                for (at, target) in output.chunks_mut(channels).enumerate() {
                    for x in window.sources(1, at, width) {
                        merge(simd, pooling, target, &line[x * channels..][..channels]);
                    }
                }
            });
        });
    });
    output
}

#[inline(always)]
fn merge<S: Simd>(simd: S, pooling: Pooling, target: &mut [f32], values: &[f32]) {
    match pooling {
        Pooling::Max => keep_larger(simd, target, values),
        Pooling::Sum => simd::add(simd, target, values),
    }
}

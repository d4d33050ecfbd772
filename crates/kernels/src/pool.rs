//! Pooling, over windows and over whole images.

use crate::buffer::Buffer;
use crate::shape::{GlobalPool, Window, len_of};
use crate::{parallel, simd};

/// A max pool over an input of `[batch, height, width, channels]`.
#[derive(Clone, Copy, Debug)]
pub struct MaxPool {
    pub input: [usize; 4],
    pub window: Window,
}

/// One pixel of a window.
#[derive(Clone, Copy)]
struct Tap {
    /// Counted row by row through the window.
    number: u8,
    /// Whether the taps before it are all padding.
    is_first: bool,
    /// Of its pixel, within the image.
    offset: usize,
}

/// The values that a pool chose, and the number of the tap that gave each.
pub(crate) struct Selection {
    pub values: Buffer,
    pub taps: Vec<u8>,
}

impl MaxPool {
    pub fn output_dims(&self) -> [usize; 4] {
        self.window.output_dims(self.input)
    }

    /// Panics unless `input` has the pool's size.
    pub fn forward(&self, input: &[f32]) -> Buffer {
        let image_len = self.image_len(input);
        let dims @ [_, height, width, channels] = self.output_dims();
        let mut output = Buffer::new(len_of(dims));
        parallel::for_each_chunk(&mut output, width * channels, |row, output| {
            let image = &input[row / height * image_len..];
            output.fill(f32::NEG_INFINITY);
            vectorized!(|_| for (x, best) in output.chunks_mut(channels).enumerate() {
                self.for_each_tap(
                    row % height,
                    x,
                    #[inline(always)]
                    |tap| keep_larger(best, &image[tap.offset..]),
                );
            })
        });
        output
    }

    /// Selects the values that will be largest once multiplied by their channel's `scale`, and the
    /// first among equals. Pooling before the batch norm leaves less to normalise.
    pub(crate) fn select(&self, input: &[f32], scale: &[f32]) -> Selection {
        assert!(self.window.size <= 16, "a tap's number must fit a byte");
        let image_len = self.image_len(input);
        let dims @ [_, height, width, channels] = self.output_dims();
        let mut values = Buffer::new(len_of(dims));
        let mut taps = vec![0; values.len()];
        let row_len = width * channels;
        parallel::for_each_chunk_pair(&mut values, row_len, &mut taps, row_len, |row, values, taps| {
            let image = &input[row / height * image_len..];
            let pixels = values.chunks_mut(channels).zip(taps.chunks_mut(channels));
            vectorized!(|_| for (x, (best, best_taps)) in pixels.enumerate() {
                self.for_each_tap(
                    row % height,
                    x,
                    #[inline(always)]
                    |tap| select_larger(best, best_taps, tap, &image[tap.offset..], scale),
                );
            })
        });
        Selection { values, taps }
    }

    /// Adds each value of `gradient` to `target`, at the input that [`Self::select`] chose for it.
    pub(crate) fn add_gradient(&self, gradient: &[f32], taps: &[u8], target: &mut [f32]) {
        let image_len = self.image_len(target);
        let [_, height, width, channels] = self.output_dims();
        parallel::for_each_chunk(target, image_len, |image, target| {
            vectorized!(|_| for pixel in 0..height * width {
                let start = (image * height * width + pixel) * channels;
                let gradient = &gradient[start..start + channels];
                self.for_each_tap(
                    pixel / width,
                    pixel % width,
                    #[inline(always)]
                    |tap| add_where_selected(&mut target[tap.offset..], tap.number, &taps[start..], gradient),
                );
            })
        });
    }

    /// Floats in one image of `input`, which must have the pool's size.
    fn image_len(&self, input: &[f32]) -> usize {
        assert_eq!(input.len(), len_of(self.input), "the input has the wrong length");
        let [_, height, width, channels] = self.input;
        len_of([height, width, channels])
    }

    /// Visits the taps of one output pixel that are not padding.
    #[inline(always)]
    fn for_each_tap(&self, y: usize, x: usize, mut visit: impl FnMut(Tap)) {
        let [_, height, width, channels] = self.input;
        let size = self.window.size;
        let mut is_first = true;
        for tap_y in 0..size {
            let Some(y) = self.window.source(0, y, tap_y, height) else { continue };
            for tap_x in 0..size {
                if let Some(x) = self.window.source(1, x, tap_x, width) {
                    visit(Tap { number: (tap_y * size + tap_x) as u8, is_first, offset: (y * width + x) * channels });
                    is_first = false;
                }
            }
        }
    }
}

#[inline(always)]
fn keep_larger(best: &mut [f32], values: &[f32]) {
    for (best, &value) in best.iter_mut().zip(values) {
        *best = if value > *best || value.is_nan() { value } else { *best };
    }
}

#[inline(always)]
fn select_larger(best: &mut [f32], best_taps: &mut [u8], tap: Tap, values: &[f32], scale: &[f32]) {
    let len = best.len();
    let best_taps = &mut best_taps[..len];
    let values = &values[..len];
    let scale = &scale[..len];
    for i in 0..len {
        let is_larger = tap.is_first | ((values[i] - best[i]) * scale[i] > 0.0);
        // Masks, because a choice would become a conditional store, which is slow.
        let mask = u32::from(is_larger).wrapping_neg();
        best[i] = f32::from_bits(values[i].to_bits() & mask | best[i].to_bits() & !mask);
        best_taps[i] = best_taps[i].max(tap.number & mask as u8);
    }
}

#[inline(always)]
fn add_where_selected(target: &mut [f32], tap: u8, selected: &[u8], gradient: &[f32]) {
    for ((target, &selected), &gradient) in target.iter_mut().zip(selected).zip(gradient) {
        *target += if selected == tap { gradient } else { 0.0 };
    }
}

/// One value for each channel of each image. Panics unless `input` has the size `dims`.
pub fn global_pool(summary: GlobalPool, input: &[f32], dims: [usize; 4]) -> Buffer {
    assert_eq!(input.len(), len_of(dims), "the input has the wrong length");
    let [batch, height, width, channels] = dims;
    let pixels = len_of([height, width]);
    let mut output = Buffer::new(len_of([batch, channels]));
    parallel::for_each_chunk(&mut output, channels, |index, output| {
        let image = &input[index * pixels * channels..][..pixels * channels];
        match summary {
            GlobalPool::Max => {
                output.fill(f32::NEG_INFINITY);
                vectorized!(|_| for pixel in image.chunks(channels) {
                    keep_larger(output, pixel);
                });
            }
            GlobalPool::Average => {
                output.fill(0.0);
                vectorized!(|simd| for pixel in image.chunks(channels) {
                    simd::add(simd, output, pixel);
                });
                for sum in output {
                    *sum /= pixels as f32;
                }
            }
        }
    });
    output
}

/// The gradient of [`global_pool`]'s input, from that of its output.
pub fn summary_gradient(summary: GlobalPool, input: &[f32], dims: [usize; 4], gradient: &[f32]) -> Buffer {
    let [batch, height, width, channels] = dims;
    assert_eq!(input.len(), len_of(dims), "the input has the wrong length");
    assert_eq!(gradient.len(), len_of([batch, channels]), "the gradient has the wrong length");
    let image_len = len_of([height, width, channels]);
    let mut result = Buffer::new(input.len());
    let maxima = (summary == GlobalPool::Max).then(|| global_pool(summary, input, dims));
    parallel::for_each_chunk(&mut result, image_len, |index, result| {
        let gradient = &gradient[index * channels..][..channels];
        match &maxima {
            Some(maxima) => max_gradient(&input[index * image_len..], &maxima[index * channels..], gradient, result),
            None => average_gradient(gradient, result),
        }
    });
    result
}

/// Every pixel of one image gets an equal share of each channel's gradient.
fn average_gradient(gradient: &[f32], result: &mut [f32]) {
    let pixels = result.len() / gradient.len();
    let shares: Vec<f32> = gradient.iter().map(|value| value / pixels as f32).collect();
    for pixel in result.chunks_mut(shares.len()) {
        pixel.copy_from_slice(&shares);
    }
}

/// The first of one image's equal maxima gets all of its channel's gradient.
fn max_gradient(image: &[f32], maxima: &[f32], gradient: &[f32], result: &mut [f32]) {
    let channels = gradient.len();
    let mut remaining = gradient.to_vec();
    vectorized!(|_| for (result, pixel) in result.chunks_mut(channels).zip(image.chunks(channels)) {
        for (((result, remaining), value), maximum) in result.iter_mut().zip(&mut remaining).zip(pixel).zip(maxima) {
            *result = *remaining * f32::from(value == maximum);
            *remaining -= *result;
        }
    })
}

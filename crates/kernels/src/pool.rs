//! Pooling, over windows and over whole images.

use crate::buffer::Buffer;
use crate::matrix::WriteMode;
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

impl MaxPool {
    pub fn output_dims(&self) -> [usize; 4] {
        self.window.output_dims(self.input)
    }

    /// Selects the values that will be largest once multiplied by their channel's `scale`, if there is one, and the
    /// first among equals. `taps` gets the number of the tap that gave each.
    pub fn select(&self, input: &[f32], scale: Option<&[f32]>, values: &mut [f32], taps: &mut [u8]) {
        assert!(self.window.size <= 16, "a tap's number must fit a byte");
        let image_len = self.image_len(input);
        let dims @ [_, height, width, channels] = self.output_dims();
        assert!(values.len() == len_of(dims) && taps.len() == values.len(), "the selection has the wrong length");
        let ones = vec![1.0; channels];
        let scale = scale.unwrap_or(&ones);
        let row_len = width * channels;
        parallel::for_each_chunk_pair(values, row_len, taps, row_len, |row, values, taps| {
            let image = &input[row / height * image_len..];
            let y = row % height;
            let pixels = values.chunks_mut(channels).zip(taps.chunks_mut(channels));
            vectorized!(|_| for (x, (best, best_taps)) in pixels.enumerate() {
                if self.is_in_quads() {
                    let top = &image[self.quad_start(y, x)..];
                    select_of_four(best, best_taps, [top, &top[2 * row_len..]], scale);
                } else {
                    self.for_each_tap(
                        y,
                        x,
                        #[inline(always)]
                        |tap| select_larger(best, best_taps, tap, &image[tap.offset..], scale),
                    );
                }
            })
        });
    }

    /// Writes or adds to `target` the gradient of the input, from that of the values that [`Self::select`] chose.
    pub fn gradient(&self, gradient: &[f32], taps: &[u8], target: &mut [f32], mode: WriteMode) {
        let image_len = self.image_len(target);
        let [_, height, width, channels] = self.output_dims();
        parallel::for_each_chunk(target, image_len, |image, target| {
            let writes_once = mode == WriteMode::Replace && self.is_in_quads();
            if mode == WriteMode::Replace && !writes_once {
                target.fill(0.0);
            }
            let pixels = (0..height).flat_map(|y| (0..width).map(move |x| (y, x)));
            vectorized!(|_| for (y, x) in pixels {
                let start = ((image * height + y) * width + x) * channels;
                let gradient = &gradient[start..start + channels];
                let taps = &taps[start..];
                if writes_once {
                    let (top, bottom) = target[self.quad_start(y, x)..].split_at_mut(2 * width * channels);
                    write_to_four([top, bottom], taps, gradient);
                } else {
                    self.for_each_tap(
                        y,
                        x,
                        #[inline(always)]
                        |tap| add_where_selected(&mut target[tap.offset..], tap.number, taps, gradient),
                    );
                }
            })
        });
    }

    /// Whether the windows are squares of four pixels that cover the image exactly.
    #[inline(always)]
    fn is_in_quads(&self) -> bool {
        let [_, height, width, _] = self.input;
        self.window == Window { size: 2, stride: 2, padding: [(0, 0); 2] } && height % 2 == 0 && width % 2 == 0
    }

    /// The offset of such a square within its image.
    #[inline(always)]
    fn quad_start(&self, y: usize, x: usize) -> usize {
        let [_, _, width, channels] = self.input;
        2 * (y * width + x) * channels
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
        best_taps[i] = tap.number & mask as u8 | best_taps[i] & !mask as u8;
    }
}

/// Each of `rows` begins with two pixels.
#[inline(always)]
fn select_of_four(best: &mut [f32], best_taps: &mut [u8], rows: [&[f32]; 2], scale: &[f32]) {
    let len = best.len();
    let best_taps = &mut best_taps[..len];
    let scale = &scale[..len];
    let pixels = [&rows[0][..len], &rows[0][len..][..len], &rows[1][..len], &rows[1][len..][..len]];
    for i in 0..len {
        let mut largest = pixels[0][i];
        let mut number = 0u32;
        for tap in 1..4 {
            let value = pixels[tap][i];
            let is_larger = (value - largest) * scale[i] > 0.0;
            largest = if is_larger { value } else { largest };
            number = if is_larger { tap as u32 } else { number };
        }
        best[i] = largest;
        best_taps[i] = number as u8;
    }
}

#[inline(always)]
fn write_to_four(rows: [&mut [f32]; 2], selected: &[u8], gradient: &[f32]) {
    let len = gradient.len();
    for (y, row) in (0..).zip(rows) {
        let (left, right) = row[..2 * len].split_at_mut(len);
        for (((left, right), &selected), gradient) in left.iter_mut().zip(right).zip(selected).zip(gradient) {
            let only_at =
                |tap: u32| f32::from_bits(gradient.to_bits() & u32::from(u32::from(selected) == tap).wrapping_neg());
            *left = only_at(2 * y);
            *right = only_at(2 * y + 1);
        }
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

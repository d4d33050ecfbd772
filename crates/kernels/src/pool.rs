//! Pooling, over windows and over whole images.

use super::buffer::Buffer;
use super::parallel::{self, Disjoint};
use super::simd;
use crate::shape::{Summary, Window};

#[derive(Clone, Copy, Debug)]
pub struct MaxPool {
    pub input: [usize; 4],
    pub window: Window,
}

impl MaxPool {
    pub fn output_dims(&self) -> [usize; 4] {
        let [batch, height, width, channels] = self.input;
        let [height, width] = self.window.output([height, width]);
        [batch, height, width, channels]
    }

    /// Visits the taps of one output pixel that are not padding: each one's number, and the
    /// offset of its pixel within an image.
    #[inline(always)]
    fn taps(&self, y: usize, x: usize, mut visit: impl FnMut(u8, usize)) {
        let [_, height, width, channels] = self.input;
        let size = self.window.size;
        for tap_y in 0..size {
            let Some(y) = self.window.source(0, y, tap_y, height) else { continue };
            for tap_x in 0..size {
                if let Some(x) = self.window.source(1, x, tap_x, width) {
                    visit((tap_y * size + tap_x) as u8, (y * width + x) * channels);
                }
            }
        }
    }

    /// Gives each row of the output its number and its image.
    fn for_each_row(&self, input: &[f32], task: impl Fn(usize, &[f32], &mut [f32]) + Sync) -> Buffer {
        let [batch, height, width, channels] = self.output_dims();
        let mut output = Buffer::new(batch * height * width * channels);
        parallel::for_each_chunk(&mut output, width * channels, |row, output| {
            task(row, &input[row / height * (input.len() / batch)..], output)
        });
        output
    }

    pub fn forward(&self, input: &[f32]) -> Buffer {
        let [_, height, _, channels] = self.output_dims();
        self.for_each_row(input, |row, image, output| {
            output.fill(f32::NEG_INFINITY);
            vectorized!(|_| for (x, best) in output.chunks_mut(channels).enumerate() {
                self.taps(
                    row % height,
                    x,
                    #[inline(always)]
                    |_, offset| keep_larger(best, &image[offset..]),
                );
            })
        })
    }

    /// The values that will be largest once multiplied by their channel's `scale`, and which tap
    /// gave each: the first among equals. Pooling first leaves less to normalise.
    pub fn choose(&self, input: &[f32], scale: &[f32]) -> (Buffer, Vec<u8>) {
        let [batch, height, width, channels] = self.output_dims();
        let mut winners = vec![0; batch * height * width * channels];
        let shared = Disjoint::new(&mut winners);
        let chosen = self.for_each_row(input, |row, image, output| {
            // SAFETY: each task has its own row.
            let winners = unsafe { shared.slice(row * output.len()..(row + 1) * output.len()) };
            let pixels = output.chunks_mut(channels).zip(winners.chunks_mut(channels));
            vectorized!(|_| for (x, (best, winners)) in pixels.enumerate() {
                let mut is_first = true;
                self.taps(
                    row % height,
                    x,
                    #[inline(always)]
                    |tap, offset| {
                        challenge((best, winners), (tap, std::mem::take(&mut is_first)), &image[offset..], scale)
                    },
                );
            })
        });
        (chosen, winners)
    }

    /// Adds each value of `gradient` to `target` at its winner.
    pub fn spread(&self, gradient: &[f32], winners: &[u8], target: &mut [f32]) {
        let [batch, height, width, channels] = self.output_dims();
        let image_len = target.len() / batch;
        parallel::for_each_chunk(target, image_len, |image, target| {
            vectorized!(|_| for pixel in 0..height * width {
                let start = (image * height * width + pixel) * channels;
                let gradient = &gradient[start..start + channels];
                self.taps(
                    pixel / width,
                    pixel % width,
                    #[inline(always)]
                    |tap, offset| add_to_winners(&mut target[offset..], tap, &winners[start..], gradient),
                );
            })
        });
    }
}

#[inline(always)]
fn keep_larger(best: &mut [f32], values: &[f32]) {
    for (best, &value) in best.iter_mut().zip(values) {
        *best = if value > *best || value.is_nan() { value } else { *best };
    }
}

#[inline(always)]
fn challenge((best, winners): (&mut [f32], &mut [u8]), (tap, is_first): (u8, bool), values: &[f32], scale: &[f32]) {
    let len = best.len();
    let (winners, values, scale) = (&mut winners[..len], &values[..len], &scale[..len]);
    for i in 0..len {
        let wins = is_first | ((values[i] - best[i]) * scale[i] > 0.0);
        // Masks, because a choice would become a conditional store, which is slow.
        let mask = u32::from(wins).wrapping_neg();
        best[i] = f32::from_bits(values[i].to_bits() & mask | best[i].to_bits() & !mask);
        winners[i] = winners[i].max(tap & mask as u8);
    }
}

#[inline(always)]
fn add_to_winners(target: &mut [f32], tap: u8, winners: &[u8], gradient: &[f32]) {
    for ((target, &winner), &gradient) in target.iter_mut().zip(winners).zip(gradient) {
        *target += if winner == tap { gradient } else { 0.0 };
    }
}

/// One value for each channel of each image.
pub fn summarise(summary: Summary, input: &[f32], [batch, height, width, channels]: [usize; 4]) -> Buffer {
    let (mut output, pixels) = (Buffer::new(batch * channels), height * width);
    parallel::for_each_chunk(&mut output, channels, |image, output| {
        let image = input[image * pixels * channels..].chunks(channels).take(pixels);
        output.fill(if summary == Summary::Max { f32::NEG_INFINITY } else { 0.0 });
        vectorized!(|simd| image.for_each(
            #[inline(always)]
            |pixel| if summary == Summary::Max { keep_larger(output, pixel) } else { simd::add(simd, output, pixel) }
        ));
        if summary == Summary::Average {
            output.iter_mut().for_each(|sum| *sum /= pixels as f32);
        }
    });
    output
}

/// The gradient of [`summarise`]'s input.
pub fn summary_gradient(
    summary: Summary,
    input: &[f32],
    dims @ [.., channels]: [usize; 4],
    gradient: &[f32],
) -> Buffer {
    let (mut result, pixels) = (Buffer::new(input.len()), dims[1] * dims[2]);
    let maxima = (summary == Summary::Max).then(|| summarise(summary, input, dims));
    parallel::for_each_chunk(&mut result, pixels * channels, |image, result| {
        let mut own = gradient[image * channels..][..channels].to_vec();
        let Some(maxima) = &maxima else {
            own.iter_mut().for_each(|value| *value /= pixels as f32);
            return result.chunks_mut(channels).for_each(|pixel| pixel.copy_from_slice(&own));
        };
        let values = input[image * pixels * channels..].chunks(channels);
        vectorized!(|_| for (result, values) in result.chunks_mut(channels).zip(values) {
            // The first of equal maxima takes it all.
            for (((result, own), value), most) in
                result.iter_mut().zip(&mut own).zip(values).zip(&maxima[image * channels..])
            {
                *result = *own * f32::from(value == most);
                *own -= *result;
            }
        })
    });
    result
}

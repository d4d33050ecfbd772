//! Max pooling.

use super::buffer::Buffer;
use super::parallel::{self, Disjoint};
use crate::compute::shape::Window;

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

    /// The maxima and, if `with_winners`, which tap gave each: the first among equals.
    pub fn forward(&self, input: &[f32], with_winners: bool) -> (Buffer, Vec<u8>) {
        let [batch, height, width, channels] = self.output_dims();
        let line = width * channels;
        let mut output = Buffer::new(batch * height * line);
        let mut winners = vec![0; if with_winners { output.len() } else { 0 }];
        let shared = Disjoint::new(&mut winners);
        parallel::for_each_chunk(&mut output, line, |row, output| {
            let image = &input[row / height * (input.len() / batch)..];
            let own = if with_winners { row * line..(row + 1) * line } else { 0..0 };
            // SAFETY: each task has its own row.
            let winners = unsafe { shared.slice(own) };
            output.fill(f32::NEG_INFINITY);
            vectorized!(|_| for (x, best) in output.chunks_mut(channels).enumerate() {
                self.taps(
                    row % height,
                    x,
                    #[inline(always)]
                    |tap, offset| {
                        let values = &image[offset..offset + channels];
                        if with_winners {
                            note_winners(&mut winners[x * channels..], tap, best, values);
                        }
                        keep_larger(best, values);
                    },
                );
            })
        });
        (output, winners)
    }

    pub fn backward(&self, gradient: &[f32], winners: &[u8]) -> Buffer {
        let [batch, height, width, channels] = self.output_dims();
        let mut result = Buffer::new(self.input.iter().product());
        let image_len = result.len() / batch;
        parallel::for_each_chunk(&mut result, image_len, |image, result| {
            result.fill(0.0);
            vectorized!(|_| for pixel in 0..height * width {
                let start = (image * height * width + pixel) * channels;
                let gradient = &gradient[start..start + channels];
                self.taps(
                    pixel / width,
                    pixel % width,
                    #[inline(always)]
                    |tap, offset| add_to_winners(&mut result[offset..], tap, &winners[start..], gradient),
                );
            })
        });
        result
    }
}

#[inline(always)]
fn keep_larger(best: &mut [f32], values: &[f32]) {
    for (best, &value) in best.iter_mut().zip(values) {
        *best = if value > *best || value.is_nan() { value } else { *best };
    }
}

#[inline(always)]
fn note_winners(winners: &mut [u8], tap: u8, best: &[f32], values: &[f32]) {
    for ((winner, best), value) in winners.iter_mut().zip(best).zip(values) {
        *winner = if value > best { tap } else { *winner };
    }
}

#[inline(always)]
fn add_to_winners(result: &mut [f32], tap: u8, winners: &[u8], gradient: &[f32]) {
    for ((result, &winner), &gradient) in result.iter_mut().zip(winners).zip(gradient) {
        *result += if winner == tap { gradient } else { 0.0 };
    }
}

//! Moving values without changing them.

use super::geometry::items_in;
use crate::buffer::Buffer;
use crate::parallel::blocks;
use crate::shape::len_of;
use crate::simd;

/// One axis of a walk through an array: `count` places, `stride` floats apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    pub count: usize,
    pub stride: isize,
}

/// The places that a walk visits. Its last axis moves fastest.
pub struct Offsets {
    /// Each axis, and how far along it the walk is.
    axes: Vec<(Step, usize)>,
    next: Option<usize>,
}

impl Offsets {
    pub fn new(start: usize, steps: &[Step]) -> Self {
        let is_empty = steps.iter().any(|step| step.count == 0);
        Self { axes: steps.iter().map(|&step| (step, 0)).collect(), next: (!is_empty).then_some(start) }
    }
}

impl Iterator for Offsets {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let current = self.next.take()?;
        let mut offset = current;
        for (step, index) in self.axes.iter_mut().rev() {
            if *index + 1 < step.count {
                *index += 1;
                self.next = Some(offset.wrapping_add_signed(step.stride));
                break;
            }
            offset = offset.wrapping_add_signed(step.stride.wrapping_mul(*index as isize).wrapping_neg());
            *index = 0;
        }
        Some(current)
    }
}

/// The values that a walk from `start` visits in each item: a transposition, a slice or a broadcast.
pub fn walk(input: &[f32], item_len: usize, start: usize, steps: &[Step]) -> Buffer {
    /// Values of a transposed row that are written together: a cache line.
    const STRIP: usize = 16;
    let items = items_in(input, item_len);
    let (inner, outer) = steps.split_last().unwrap_or((&Step { count: 1, stride: 1 }, &[]));
    let output_len = outer.iter().fold(inner.count, |len, step| len.saturating_mul(step.count));
    let mut output = Buffer::new(len_of([items, output_len]));
    for (input, output) in input.chunks(item_len).zip(output.chunks_mut(output_len)) {
        if inner.stride == 1 {
            vectorized!(|simd| for (row, offset) in output.chunks_mut(inner.count).zip(Offsets::new(start, outer)) {
                simd::copy(simd, row, &input[offset..]);
            });
            continue;
        }
        // Rows that follow each other read neighbouring values, which are still in cache after so short a strip.
        let (rows, matrices) = outer.split_last_chunk::<2>().map_or((outer, &[][..]), |(rest, last)| (last, rest));
        let matrix_len = rows.iter().fold(inner.count, |len, step| len * step.count);
        for (output, start) in output.chunks_mut(matrix_len).zip(Offsets::new(start, matrices)) {
            for strip in blocks(0..inner.count, STRIP) {
                let start = start.wrapping_add_signed(inner.stride.wrapping_mul(strip.start as isize));
                for (row, offset) in output.chunks_mut(inner.count).zip(Offsets::new(start, rows)) {
                    let value = |at: usize| input[offset.wrapping_add_signed(inner.stride.wrapping_mul(at as isize))];
                    match row[strip.clone()].first_chunk_mut::<STRIP>() {
                        Some(whole) => *whole = std::array::from_fn(value),
                        None => {
                            for at in 0..strip.len() {
                                row[strip.start + at] = value(at);
                            }
                        }
                    }
                }
            }
        }
    }
    output
}

/// These rows of each `[rows, width]` matrix.
pub fn gather(input: &[f32], rows: usize, width: usize, indices: &[usize]) -> Buffer {
    let item_len = len_of([rows, width]);
    let mut output = Buffer::new(len_of([items_in(input, item_len), indices.len(), width]));
    for (input, output) in input.chunks(item_len).zip(output.chunks_mut(indices.len() * width)) {
        for (target, &index) in output.chunks_mut(width).zip(indices) {
            target.copy_from_slice(&input[len_of([index, width])..][..width]);
        }
    }
    output
}

/// Joins matrices side by side. Each has `rows` rows.
pub fn concatenate(parts: &[&[f32]], rows: usize) -> Buffer {
    let widths: Vec<usize> = parts.iter().map(|part| items_in(part, rows)).collect();
    let total: usize = widths.iter().sum();
    let mut output = Buffer::new(len_of([rows, total]));
    vectorized!(|simd| for (row, mut target) in output.chunks_mut(total).enumerate() {
        for (part, &width) in parts.iter().zip(&widths) {
            let (own, rest) = target.split_at_mut(width);
            simd::copy(simd, own, &part[row * width..]);
            target = rest;
        }
    });
    output
}

/// Surrounds each item with `value`. `amounts` are before and after, for each axis of `shape`.
pub fn pad(input: &[f32], shape: &[usize], amounts: &[(usize, usize)], value: f32) -> Buffer {
    fn fill(input: &[f32], output: &mut [f32], shape: &[usize], amounts: &[(usize, usize)], value: f32) {
        let Some(&(before, after)) = amounts.first() else { return output.copy_from_slice(input) };
        let slice_len = output.len() / (before + shape[0] + after);
        let (start, output) = output.split_at_mut(before * slice_len);
        let (middle, end) = output.split_at_mut(shape[0] * slice_len);
        start.fill(value);
        if middle.len() == input.len() {
            middle.copy_from_slice(input);
        } else {
            for (input, output) in input.chunks(input.len() / shape[0]).zip(middle.chunks_mut(slice_len)) {
                fill(input, output, &shape[1..], &amounts[1..], value);
            }
        }
        end.fill(value);
    }
    assert_eq!(shape.len(), amounts.len(), "each axis needs its amounts");
    let item_len = shape.iter().fold(1, |len, &extent| extent.saturating_mul(len));
    let padded =
        shape.iter().zip(amounts).map(|(extent, &(before, after))| extent.saturating_add(before).saturating_add(after));
    let padded_len = padded.fold(1, usize::saturating_mul);
    let mut output = Buffer::new(len_of([items_in(input, item_len), padded_len]));
    for (input, output) in input.chunks(item_len).zip(output.chunks_mut(padded_len)) {
        fill(input, output, shape, amounts, value);
    }
    output
}

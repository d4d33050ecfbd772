//! A convolution's backward pass: what it is given, how it is cut into tasks, and how their results are added up.

use std::ops::Range;

use crate::buffer::Buffer;
use crate::matrix::WriteMode;
use crate::parallel::{self, blocks};
use crate::shape::ConvShape;
use crate::simd;

/// One backward pass.
pub struct BackwardPass<'a> {
    pub shape: &'a ConvShape,
    pub input: &'a [f32],
    /// Of the output.
    pub gradient: &'a [f32],
    /// `None` if only the weights' gradient is wanted.
    pub input_gradient: Option<InputGradient<'a>>,
}

pub struct InputGradient<'a> {
    /// From [`crate::Algorithm::pack_reversed`].
    pub weights: &'a [f32],
    pub values: &'a mut [f32],
    pub mode: WriteMode,
}

impl BackwardPass<'_> {
    /// Panics unless the shape is valid and every tensor has its size.
    pub(crate) fn assert_valid(&self) {
        self.shape.assert_valid();
        assert_eq!(self.input.len(), self.shape.input_len(), "the input has the wrong length");
        assert_eq!(self.gradient.len(), self.shape.output_len(), "the gradient has the wrong length");
        if let Some(wanted) = &self.input_gradient {
            assert_eq!(wanted.values.len(), self.input.len(), "the input's gradient has the wrong length");
        }
    }
}

/// The part of a weight matrix whose gradient one task computes.
pub struct WeightBlock {
    pub group: usize,
    pub rows: Range<usize>,
    /// Counted from the group's first output.
    pub columns: Range<usize>,
}

impl WeightBlock {
    /// Cuts each group's matrix of `size` into blocks of at most `block_size`, both as rows and then columns.
    /// No two overlap.
    pub fn all(groups: usize, size: [usize; 2], block_size: [usize; 2]) -> Vec<Self> {
        let mut all = Vec::new();
        for group in 0..groups {
            for rows in blocks(0..size[0], block_size[0]) {
                for columns in blocks(0..size[1], block_size[1]) {
                    all.push(Self { group, rows: rows.clone(), columns });
                }
            }
        }
        all
    }
}

/// Into how many parts, up to `most`, to cut the batch for a weight gradient that has a task for
/// each part and each of `weight_blocks`.
pub fn batch_parts(weight_blocks: usize, most: usize) -> usize {
    match parallel::threads() {
        1 => 1,
        // Several tasks a thread, so that a thread that shares its core does not delay the others.
        threads => (4 * threads).div_ceil(weight_blocks).min(most).max(1),
    }
}

/// Adds up the consecutive `len`-float parts of `parts`, in order.
pub fn sum_parts(parts: Buffer, len: usize) -> Buffer {
    if parts.len() == len { parts } else { sum_slices(&parts.chunks(len).collect::<Vec<_>>()) }
}

/// Adds up equally long slices, in order. There is at least one.
pub fn sum_slices(parts: &[&[f32]]) -> Buffer {
    const CHUNK: usize = 4096;
    let mut total = Buffer::new(parts[0].len());
    parallel::for_each_chunk(&mut total, CHUNK, |index, total| {
        let range = index * CHUNK..index * CHUNK + total.len();
        total.copy_from_slice(&parts[0][range.clone()]);
        vectorized!(|simd| for part in &parts[1..] {
            simd::add(simd, total, &part[range.clone()]);
        });
    });
    total
}

//! How both convolution algorithms cut a pass into tasks, and add up what the tasks find.

use std::ops::Range;

use crate::buffer::Buffer;
use crate::epilogue::{Epilogue, TaskOutput};
use crate::matrix::{SharedMatrix, WriteMode};
use crate::parallel::{self, blocks};
use crate::shape::{ConvShape, len_of};

/// One forward pass.
#[derive(Clone, Copy)]
pub struct ForwardPass<'a> {
    pub shape: &'a ConvShape,
    pub input: &'a [f32],
    pub packed_weights: &'a [f32],
    pub epilogue: Epilogue<'a>,
    /// `Add` is only for Winograd's algorithm, which writes each output once.
    pub mode: WriteMode,
    pub wants_moments: bool,
}

impl<'a> ForwardPass<'a> {
    /// A plain convolution. Panics unless the shape is valid and the input has its size.
    pub fn new(shape: &'a ConvShape, input: &'a [f32], packed_weights: &'a [f32]) -> Self {
        shape.assert_valid();
        assert_eq!(input.len(), shape.input_len(), "the input has the wrong length");
        Self {
            shape,
            input,
            packed_weights,
            epilogue: Epilogue::default(),
            mode: WriteMode::Replace,
            wants_moments: false,
        }
    }

    /// Calls `task` once with each index below `tasks`. If moments are wanted, returns each
    /// channel's sum and then each channel's sum of squares.
    pub fn run_tasks(&self, output: &mut [f32], tasks: usize, task: &(dyn Fn(usize, TaskOutput) + Sync)) -> Vec<f64> {
        let output = SharedMatrix::new(output, self.shape.outputs);
        if !self.wants_moments {
            parallel::for_each(tasks, &|index| {
                task(index, TaskOutput::new(&output, self.epilogue, self.mode, &mut []))
            });
            return Vec::new();
        }
        let len = 2 * self.shape.outputs;
        // Padded so that neighbouring tasks share no cache line.
        let stride = len.next_multiple_of(32);
        let mut task_moments = Buffer::new(len_of([tasks, stride]));
        parallel::for_each_chunk(&mut task_moments, stride, |index, row| {
            let moments = &mut row[..len];
            moments.fill(0.0);
            task(index, TaskOutput::new(&output, self.epilogue, self.mode, moments));
        });
        let mut moments = vec![0.0; len];
        for row in task_moments.chunks(stride) {
            for (total, &value) in moments.iter_mut().zip(row) {
                *total += f64::from(value);
            }
        }
        moments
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
    const CHUNK: usize = 16384;
    if parts.len() == len {
        return parts;
    }
    let mut total = Buffer::new(len);
    parallel::for_each_chunk(&mut total, CHUNK, |index, total| {
        total.fill(0.0);
        for part in parts.chunks(len) {
            for (total, value) in total.iter_mut().zip(&part[index * CHUNK..]) {
                *total += value;
            }
        }
    });
    total
}

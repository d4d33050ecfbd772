//! Which convolutions the algorithm takes, and their weights in its domain.

use crate::bf16::{self, Precision};
use crate::buffer::Buffer;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix};
use crate::panels::Panels;
use crate::parallel::{self, block};
use crate::planes::row_len;
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, Window, len_of};
use crate::simd;
use crate::tiles::{MAX_CHANNELS, positions, transform_planes};
use crate::transforms::Weights;

/// Weights for one pair of channels.
pub const TAPS: usize = 9;
pub const WINDOW: Window = Window { size: 3, stride: 1, padding: [(1, 1); 2] };

pub fn applies(shape: &ConvShape) -> bool {
    shape.window == WINDOW
        && shape.groups == 1
        && shape.inputs.max(shape.outputs) <= MAX_CHANNELS
        && shape.inputs.is_multiple_of(16)
        && shape.outputs.is_multiple_of(16)
}

pub fn assert_applies(shape: &ConvShape) {
    assert!(applies(shape), "Winograd's algorithm does not apply to {shape:?}");
}

/// Weights as `[position, panel, input, width]`. In bf16, two inputs share a row, as in [`crate::planes::PairedChannels`].
pub fn pack<const M: usize>(shape: &ConvShape, weights: &[f32], precision: Precision) -> Buffer {
    const ROWS_PER_TASK: usize = 64;
    assert_applies(shape);
    let ConvShape { inputs, outputs, .. } = *shape;
    let panels = Panels::new(outputs);
    let width = panels.width();
    let (depth, lanes) = (row_len(inputs, precision), simd::lanes());
    let plane = staggered(depth * outputs);
    let mut packed = Buffer::new(positions(M) * plane);
    let shared = SharedMatrix::new(&mut packed, plane);
    let taps = |input, panel| Matrix::new(&weights[input * outputs + panel * width..], TAPS, width, inputs * outputs);
    parallel::for_each(depth.div_ceil(ROWS_PER_TASK), &|task| {
        with_scratch(2 * positions(M) * width, |unrounded| {
            for panel in 0..panels.count() {
                for row in block(task, ROWS_PER_TASK, depth) {
                    let start = (panel * depth + row) * width;
                    // SAFETY: each panel and row has its own columns, and two tasks have different rows.
                    let to = unsafe { shared.block(0..positions(M), start..start + width) };
                    if precision == Precision::F32 {
                        transform_planes::<Weights<M>>(taps(row, panel), to);
                        continue;
                    }
                    let first = row + row / lanes * lanes;
                    if first + lanes >= inputs {
                        unrounded.fill(0.0);
                    }
                    for (half, input) in (first..inputs).step_by(lanes).take(2).enumerate() {
                        let every_other_row =
                            MatrixMut::new(&mut unrounded[half * width..], positions(M), width, 2 * width);
                        transform_planes::<Weights<M>>(taps(input, panel), every_other_row);
                    }
                    bf16::pair_rows(Matrix::dense(unrounded, 2 * positions(M), width), to);
                }
            }
        });
    });
    packed
}

/// The same for the convolution that gives the input's gradient: turned by 180°, with inputs and outputs exchanged.
pub fn pack_reversed<const M: usize>(shape: &ConvShape, weights: &[f32], precision: Precision) -> Buffer {
    assert_applies(shape);
    let tap_len = shape.inputs * shape.outputs;
    let mut mirrored = Buffer::new(weights.len());
    parallel::for_each_chunk(&mut mirrored, tap_len, |tap, target| {
        let opposite_tap = &weights[weights.len() - (tap + 1) * tap_len..];
        Matrix::dense(opposite_tap, shape.inputs, shape.outputs).transpose_into(target, shape.inputs);
    });
    pack::<M>(&ConvShape { inputs: shape.outputs, outputs: shape.inputs, ..*shape }, &mirrored, precision)
}

/// The floats from one position's `[depth, columns]` packed weights to the next. Panics unless `packed` has them all.
pub fn weight_plane<const M: usize>(packed: &[f32], size: [usize; 2]) -> usize {
    let plane = staggered(len_of(size));
    assert_eq!(packed.len(), positions(M) * plane, "the packed weights have the wrong length");
    plane
}

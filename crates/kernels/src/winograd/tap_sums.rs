//! The gradient of a wide layer's weights, taken out of Winograd's domain a block at a time.
//!
//! In that domain it is four times as large, and would go to main memory and back for every few images.

use super::weights::TAPS;
use crate::arena::LINE;
use crate::bf16::Precision;
use crate::gemm;
use crate::matrix::{Matrix, MatrixMut, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{block, blocks};
use crate::scratch::staggered;
use crate::simd::{self, prefetch};
use crate::tiles::{positions, transform_planes};
use crate::transforms::{Reversed, WeightsGradient};

/// With one panel of outputs, all their positions stay in the second-level cache.
const INPUTS_AT_ONCE: usize = 32;

/// Whether so many pairs of channels are summed in this way. On vectors narrower than AVX-512's, the extra transforms cost
/// more than the memory does, so only the tests take it there.
pub fn pays(channel_pairs: usize) -> bool {
    channel_pairs >= 128 * 128 && (simd::lanes() >= 16 || cfg!(test))
}

fn plane_len(outputs: Panels) -> usize {
    staggered(INPUTS_AT_ONCE * outputs.width())
}

pub fn scratch_len<const M: usize>(outputs: Panels) -> usize {
    (positions(M) + TAPS) * plane_len(outputs)
}

/// `operands` gives each position's `[tile, input]` and `[tile, output]` matrices. `taps` is `[tap, input, output]`.
pub fn add<'a, const M: usize>(
    operands: impl Fn(usize) -> [Matrix<'a>; 2],
    taps: &mut [f32],
    mode: WriteMode,
    precision: Precision,
    scratch: &mut [f32],
) {
    let [inputs, outputs] = operands(0).map(|matrix| matrix.columns());
    let panels = Panels::new(outputs);
    let (plane, width) = (plane_len(panels), panels.width());
    let (sums, transformed) = scratch.split_at_mut(positions(M) * plane);
    for columns in blocks(0..outputs, width) {
        let panel = panels.only(&columns);
        for rows in blocks(0..inputs, INPUTS_AT_ONCE) {
            for (position, sums) in sums.chunks_mut(plane).enumerate() {
                // What this block will be added to is fetched meanwhile.
                for line in block(position, (TAPS * rows.len()).div_ceil(positions(M)), TAPS * rows.len()) {
                    let start = (line / rows.len() * inputs + rows.start + line % rows.len()) * outputs + columns.start;
                    (0..width).step_by(LINE).for_each(|column| prefetch(taps.as_ptr().wrapping_add(start + column)));
                }
                let [input, gradient] = operands(position);
                let left = input.block(0..input.rows(), rows.clone());
                let right = PanelMatrix::unpacked(gradient.block(0..gradient.rows(), columns.clone()), panel);
                let sums = MatrixMut::dense(sums, rows.len(), width);
                gemm::multiply_transposed(left, right, sums, WriteMode::Replace, precision);
            }
            transform_planes::<Reversed<WeightsGradient<M>>>(
                Matrix::new(sums, positions(M), rows.len() * width, plane),
                MatrixMut::new(transformed, TAPS, rows.len() * width, plane),
            );
            vectorized!(|simd| for (tap, block) in transformed.chunks(plane).take(TAPS).enumerate() {
                for (row, values) in rows.clone().zip(block.chunks(width)) {
                    let target = &mut taps[(tap * inputs + row) * outputs..][columns.clone()];
                    match mode {
                        WriteMode::Replace => simd::copy(simd, target, values),
                        WriteMode::Add => simd::add(simd, target, values),
                    }
                }
            });
        }
    }
}

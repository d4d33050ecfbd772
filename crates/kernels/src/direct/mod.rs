//! Convolution of any shape: a block of pixels' patches is gathered in cache, then multiplied.

mod backward;
mod products;

pub use backward::{backward, backward_into};

use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::gemm::ROW_MULTIPLE;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::Panels;
use crate::parallel::{self, block, even_block};
use crate::patches::PatchBlock;
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, len_of};
use crate::simd;
use products::{Products, rows_in_budget};

/// Packs each group's `[depth, outputs]` matrix into panels, padded with zeros.
pub fn pack(shape: &ConvShape, weights: &[f32], precision: Precision) -> Buffer {
    let products @ Products { depth, outputs, .. } = Products::new(shape, precision);
    products.pack([depth, outputs], |group, columns, panel| {
        let channels = products.channels(group, columns);
        let width = panel.len() / depth;
        vectorized!(|simd| for (line, source) in panel.chunks_mut(width).zip(weights.chunks(shape.outputs)) {
            simd::copy(simd, &mut line[..channels.len()], &source[channels.clone()]);
        });
    })
}

/// Packs each group's `[outputs, depth]` matrix likewise.
pub fn pack_reversed(shape: &ConvShape, weights: &[f32], precision: Precision) -> Buffer {
    let products @ Products { depth, outputs, .. } = Products::new(shape, precision);
    let weights = Matrix::dense(weights, depth, shape.outputs);
    products.pack([outputs, depth], |group, rows, panel| {
        let width = panel.len() / outputs;
        weights.block(rows, products.channels(group, 0..outputs)).transpose_into(panel, width);
    })
}

pub fn forward(shape: &ConvShape, input: &[f32], packed: &[f32], precision: Precision, output: &mut [f32]) {
    let products @ Products { patches, pixels, depth, outputs, .. } = Products::new(shape, precision);
    let panels = Panels::new(outputs);
    let packed_len = len_of([shape.groups, products.packed(depth), panels.columns()]);
    assert_eq!(packed.len(), packed_len, "the packed weights have the wrong length");
    let block_rows = even_block(pixels, rows_in_budget(depth), ROW_MULTIPLE);
    let row_blocks = pixels.div_ceil(block_rows);
    let column_runs = panels.split_for_threads(row_blocks);
    let stride = staggered(depth);
    let output = SharedMatrix::new(output, shape.outputs);
    parallel::for_each(row_blocks * column_runs.len(), &|task| {
        let rows = block(task / column_runs.len(), block_rows, pixels);
        let columns = &column_runs[task % column_runs.len()];
        let own_panels = panels.only(columns);
        with_scratch(block_rows * (stride + columns.len()), |scratch| {
            let (gathered, padded) = scratch.split_at_mut(block_rows * stride);
            for group in 0..shape.groups {
                let left = if patches.is_the_input() {
                    let start = rows.start * shape.inputs + group * depth;
                    Matrix::new(&input[start..], rows.len(), depth, shape.inputs)
                } else {
                    let block = PatchBlock { group, rows: rows.clone(), columns: 0..depth, stride };
                    patches.gather(&block, input, gathered);
                    Matrix::new(gathered, rows.len(), depth, stride)
                };
                let weights = &packed[(group * panels.columns() + columns.start) * products.packed(depth)..];
                let channels = products.channels(group, columns.start..columns.end.min(outputs));
                // SAFETY: two tasks have different rows, or different columns of each group.
                let mut target = unsafe { output.block(rows.clone(), channels.clone()) };
                if channels.len() == columns.len() {
                    products.multiply(left, weights, own_panels, target, WriteMode::Replace);
                } else {
                    // The last vector is partly padding, which the output has no room for.
                    let sums = MatrixMut::dense(padded, rows.len(), columns.len());
                    products.multiply(left, weights, own_panels, sums, WriteMode::Replace);
                    target.write(Matrix::new(padded, rows.len(), channels.len(), columns.len()), WriteMode::Replace);
                }
            }
        });
    });
}

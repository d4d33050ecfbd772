//! Convolution of any shape: a block of pixels' patches is gathered in cache, then multiplied.

mod backward;

use std::ops::Range;

pub use backward::{backward, backward_into};

use crate::bf16::{self, Precision};
use crate::buffer::Buffer;
use crate::gemm::ROW_MULTIPLE;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::Panels;
use crate::parallel::{self, block, even_block};
use crate::patches::{PatchBlock, Patches};
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, len_of};
use crate::{rounded, simd};

/// Floats of a left-hand matrix taken at once: well inside a second-level cache.
const LEFT_BUDGET: usize = 64 * 1024;

/// How many rows of a left-hand matrix with `depth` columns to take at once.
fn rows_in_budget(depth: usize) -> usize {
    (LEFT_BUDGET / depth).clamp(2 * ROW_MULTIPLE, 8 * ROW_MULTIPLE)
}

/// A convolution as one product for each group: `[pixels, depth] · [depth, outputs]`.
#[derive(Clone, Copy)]
struct Products<'a> {
    shape: &'a ConvShape,
    patches: Patches<'a>,
    pixels: usize,
    depth: usize,
    outputs: usize,
    precision: Precision,
}

impl<'a> Products<'a> {
    fn new(shape: &'a ConvShape, precision: Precision) -> Self {
        let patches = Patches::new(shape);
        let outputs = shape.outputs / shape.groups;
        Self { shape, patches, pixels: shape.output_pixels(), depth: patches.depth(), outputs, precision }
    }

    /// Some of a group's outputs, counted among those of all groups.
    fn channels(&self, group: usize, columns: Range<usize>) -> Range<usize> {
        group * self.outputs + columns.start..group * self.outputs + columns.end
    }

    /// One group's part of some rows of an output or its gradient.
    fn group_block<'b>(&self, values: &'b [f32], group: usize, rows: Range<usize>) -> Matrix<'b> {
        Matrix::dense(values, self.pixels, self.shape.outputs).block(rows, self.channels(group, 0..self.outputs))
    }

    /// The floats that one column of a packed matrix takes, if it has `rows` numbers.
    fn packed(&self, rows: usize) -> usize {
        self.precision.packed(rows)
    }

    /// Packs a matrix with `rows` rows for each group. `fill` is given a group, a panel's columns, and its floats.
    fn pack(&self, [rows, columns]: [usize; 2], fill: impl Fn(usize, Range<usize>, &mut [f32]) + Sync) -> Buffer {
        let panels = Panels::new(columns);
        let width = panels.width();
        let mut packed = Buffer::new(len_of([self.shape.groups, self.packed(rows), panels.columns()]));
        parallel::for_each_chunk(&mut packed, self.packed(rows) * width, |index, panel| {
            let columns = block(index % panels.count(), width, columns);
            let fill_padded = |panel: &mut [f32]| {
                if columns.len() < width {
                    panel.fill(0.0);
                }
                fill(index / panels.count(), columns.clone(), panel);
            };
            match self.precision {
                Precision::F32 => fill_padded(panel),
                Precision::Bf16 => with_scratch(rows * width, |floats| {
                    fill_padded(floats);
                    bf16::pair_rows(
                        Matrix::dense(floats, rows, width),
                        MatrixMut::dense(panel, self.packed(rows), width),
                    );
                }),
            }
        });
        packed
    }

    /// `output = left · right`, where `right` is from [`Self::pack`].
    fn multiply(&self, left: Matrix, right: &[f32], panels: Panels, output: MatrixMut, mode: WriteMode) {
        rounded::multiply(left, right, panels, output, mode, self.precision);
    }
}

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

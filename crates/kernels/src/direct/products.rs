//! What the forward and backward passes of a direct convolution share.

use std::ops::Range;

use crate::bf16::{self, Precision};
use crate::buffer::Buffer;
use crate::gemm::ROW_MULTIPLE;
use crate::matrix::{Matrix, MatrixMut, WriteMode};
use crate::panels::Panels;
use crate::parallel::{self, block};
use crate::patches::Patches;
use crate::rounded;
use crate::scratch::with_scratch;
use crate::shape::{ConvShape, len_of};

/// Floats of a left-hand matrix taken at once: well inside a second-level cache.
const LEFT_BUDGET: usize = 64 * 1024;

/// How many rows of a left-hand matrix with `depth` columns to take at once.
pub fn rows_in_budget(depth: usize) -> usize {
    (LEFT_BUDGET / depth).clamp(2 * ROW_MULTIPLE, 8 * ROW_MULTIPLE)
}

/// A convolution as one product for each group: `[pixels, depth] · [depth, outputs]`.
#[derive(Clone, Copy)]
pub struct Products<'a> {
    pub shape: &'a ConvShape,
    pub patches: Patches<'a>,
    pub pixels: usize,
    pub depth: usize,
    pub outputs: usize,
    pub precision: Precision,
}

impl<'a> Products<'a> {
    pub fn new(shape: &'a ConvShape, precision: Precision) -> Self {
        let patches = Patches::new(shape);
        let outputs = shape.outputs / shape.groups;
        Self { shape, patches, pixels: shape.output_pixels(), depth: patches.depth(), outputs, precision }
    }

    /// Some of a group's outputs, counted among those of all groups.
    pub fn channels(&self, group: usize, columns: Range<usize>) -> Range<usize> {
        group * self.outputs + columns.start..group * self.outputs + columns.end
    }

    /// One group's part of some rows of an output or its gradient.
    pub fn group_block<'b>(&self, values: &'b [f32], group: usize, rows: Range<usize>) -> Matrix<'b> {
        Matrix::dense(values, self.pixels, self.shape.outputs).block(rows, self.channels(group, 0..self.outputs))
    }

    /// The floats that one column of a packed matrix takes, if it has `rows` numbers.
    pub fn packed(&self, rows: usize) -> usize {
        self.precision.packed(rows)
    }

    /// Packs a matrix with `rows` rows for each group. `fill` is given a group, a panel's columns, and its floats.
    pub fn pack(&self, [rows, columns]: [usize; 2], fill: impl Fn(usize, Range<usize>, &mut [f32]) + Sync) -> Buffer {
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
    pub fn multiply(&self, left: Matrix, right: &[f32], panels: Panels, output: MatrixMut, mode: WriteMode) {
        rounded::multiply(left, right, panels, output, mode, self.precision);
    }
}

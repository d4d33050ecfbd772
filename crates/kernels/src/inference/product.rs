//! A matrix product for inference. Unlike training's, it reads a convolution's patches where they lie, takes any
//! number of columns, and applies any function to its sums.

use std::ops::Range;
use std::ptr;

use super::function::Function;
use super::tile::{PanelProduct, Rows, Run};
use crate::bf16::{Precision, pair_rows};
use crate::buffer::Buffer;
use crate::gemm::ROW_MULTIPLE;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{self, block, even_block};
use crate::shape::len_of;
use crate::simd;

/// Steps of the sum taken before moving on, so that a panel stays near the core while the rows pass.
const DEPTH_BLOCK: usize = 384;
/// Floats of a left-hand matrix in use at one time: well inside a second-level cache.
const LEFT_BUDGET: usize = 48 * 1024;
const MOST_ROWS: usize = 10 * ROW_MULTIPLE;

/// Cuts columns into panels, each as wide as a register tile. Only the last may end inside a vector.
pub fn panels(columns: usize) -> Vec<Range<usize>> {
    let lanes = simd::lanes();
    let mut panels = Vec::new();
    let mut start = 0;
    while start < columns {
        // A last panel of one vector would be slow.
        let vectors = match ((columns - start).div_ceil(lanes), simd::has_32_registers()) {
            (3, _) | (5, true) => 3,
            (_, true) => 4,
            (_, false) => 2,
        };
        let end = columns.min(start + vectors * lanes);
        panels.push(start..end);
        start = end;
    }
    panels
}

/// Which floats of each left-hand row take part, in blocks that are summed one after another.
pub struct Reach {
    blocks: Vec<Vec<Run>>,
    depth: usize,
    /// Past the last float that is read.
    end: usize,
}

impl Reach {
    /// `len` floats at each of the offsets.
    pub fn new(offsets: impl IntoIterator<Item = usize>, len: usize) -> Self {
        let piece = len.div_ceil(len.div_ceil(DEPTH_BLOCK));
        let mut reach = Self { blocks: Vec::new(), depth: 0, end: 0 };
        let mut room = 0;
        for offset in offsets {
            let end = offset.checked_add(len).expect("the run is too long");
            for run in parallel::blocks(offset..end, piece) {
                if run.len() > room {
                    reach.blocks.push(Vec::new());
                    room = DEPTH_BLOCK;
                }
                room -= run.len();
                reach.depth += run.len();
                reach.blocks.last_mut().expect("one was pushed").push(Run { offset: run.start, len: run.len() });
            }
            reach.end = reach.end.max(end);
        }
        reach
    }

    /// The first `len` floats.
    pub fn whole(len: usize) -> Self {
        Self::new([0], len)
    }
}

/// A left-hand matrix, known to be inside its slice.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    values: &'a [f32],
    rows: Rows<'a>,
    reach: &'a Reach,
}

impl<'a> Left<'a> {
    pub fn new(values: &'a [f32], rows: Rows<'a>, reach: &'a Reach) -> Self {
        rows.assert_fit(reach.end, values.len());
        Self { values, rows, reach }
    }
}

/// A right-hand matrix as `[panel, depth, width]`, and a bias for its columns. Both are padded with zeros.
pub struct Right {
    values: Buffer,
    bias: Vec<f32>,
    panels: Vec<Range<usize>>,
    /// In floats, of which each holds two rows' numbers in bf16.
    depth: usize,
    precision: Precision,
}

/// What is added to the sums, besides the bias. A matrix has the output's size and stride.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    Nothing,
    Residual(Matrix<'a>),
    /// Another block of the tensor that is being written.
    Block(&'a MatrixMut<'a>),
    /// The output's own values.
    Output,
}

/// How a product is cut into blocks of rows and runs of panels.
pub struct Tasks {
    rows: usize,
    block_rows: usize,
    panels: usize,
    run_panels: usize,
}

impl Tasks {
    pub fn new(rows: usize, reach: &Reach, right: &Right) -> Self {
        let wanted = (LEFT_BUDGET / reach.depth.div_ceil(reach.blocks.len())).min(MOST_ROWS);
        // Few rows are not divided between threads, since each would then read all the weights.
        let block_rows = if rows <= wanted { rows } else { even_block(rows, wanted, ROW_MULTIPLE) };
        let panels = right.panels.len();
        let run_panels = panels.div_ceil(parallel::threads().div_ceil(rows.div_ceil(block_rows)));
        Self { rows, block_rows, panels, run_panels }
    }

    /// Calls `task` with some rows and some panels. No two calls have both a row and a panel in common.
    pub fn for_each(&self, task: &(dyn Fn(Range<usize>, Range<usize>) + Sync)) {
        let runs = self.panels.div_ceil(self.run_panels);
        parallel::for_each(self.rows.div_ceil(self.block_rows) * runs, &|index| {
            task(block(index / runs, self.block_rows, self.rows), block(index % runs, self.run_panels, self.panels));
        });
    }
}

/// Where a product's sums go: the first column of its first panel, and so on from there.
struct Target<'a> {
    output: *mut f32,
    /// See [`PanelProduct::rounds_output`].
    is_rounded: bool,
    rows: Rows<'a>,
    vector_stride: usize,
    addend: *const f32,
    has_whole_vectors: bool,
    function: Function,
}

impl Right {
    /// An empty `bias` is all zeros. In bf16, an odd last row is paired with zeros.
    pub fn pack(matrix: Matrix, bias: &[f32], precision: Precision) -> Self {
        assert!(bias.is_empty() || bias.len() == matrix.columns(), "the bias has the wrong length");
        let lanes = simd::lanes();
        let depth = precision.packed(matrix.rows());
        let padded_columns = matrix.columns().next_multiple_of(lanes);
        let panels = panels(matrix.columns());
        let mut values = Buffer::new(len_of([depth, padded_columns]));
        // A few rows at a time, so that both sides are read and written in whole cache lines.
        vectorized!(|simd| for rows in parallel::blocks(0..depth, 16) {
            for columns in &panels {
                let width = columns.len().next_multiple_of(lanes);
                let lines = &mut values[columns.start * depth + rows.start * width..][..rows.len() * width];
                if width != columns.len() {
                    lines.fill(0.0);
                }
                let mut target = MatrixMut::new(lines, rows.len(), columns.len(), width);
                match precision {
                    Precision::F32 => {
                        for (index, row) in rows.clone().enumerate() {
                            simd::copy(simd, target.row_mut(index), &matrix.row(row)[columns.start..]);
                        }
                    }
                    Precision::Bf16 => {
                        pair_rows(
                            matrix.block(2 * rows.start..matrix.rows().min(2 * rows.end), columns.clone()),
                            target,
                        );
                    }
                }
            }
        });
        let mut bias = bias.to_vec();
        bias.resize(padded_columns, 0.0);
        Self { values, bias, panels, depth, precision }
    }

    pub fn panels(&self) -> &[Range<usize>] {
        &self.panels
    }

    /// The columns of a run of panels.
    pub fn columns(&self, panels: &Range<usize>) -> Range<usize> {
        self.panels[panels.start].start..self.panels[panels.end - 1].end
    }

    /// `output = function(left · self + bias + addend)`, for the columns of these panels alone.
    /// It is faster if the output has spare columns that fill up its last vector.
    pub fn multiply(
        &self,
        left: Left,
        panels: Range<usize>,
        output: &mut MatrixMut,
        addend: Addend,
        function: Function,
    ) {
        let columns = self.columns(&panels).len();
        let has_whole_vectors = output.columns() == columns.next_multiple_of(simd::lanes());
        let size = [left.rows.count(), if has_whole_vectors { output.columns() } else { columns }, output.stride()];
        assert!([output.rows(), output.columns(), output.stride()] == size, "the output has the wrong size");
        let (addend, addend_size) = match addend {
            Addend::Nothing => (ptr::null(), size),
            Addend::Residual(matrix) => (matrix.start(), [matrix.rows(), matrix.columns(), matrix.stride()]),
            Addend::Block(block) => (block.start().cast_const(), [block.rows(), block.columns(), block.stride()]),
            Addend::Output => (output.start().cast_const(), size),
        };
        assert!(addend_size == size, "the addend has the wrong size");
        let target = Target {
            output: output.start(),
            is_rounded: false,
            rows: Rows::even(output.rows(), output.stride()),
            vector_stride: simd::lanes(),
            addend,
            has_whole_vectors,
            function,
        };
        // SAFETY: by the assertions, and all the matrices are still borrowed.
        unsafe { self.multiply_into(left, panels, &target) }
    }

    /// Whether [`Self::multiply_into_pairs`] can be used. A sum of several blocks needs its output to be exact meanwhile.
    pub fn can_give_pairs(&self, reach: &Reach) -> bool {
        let is_whole = |panel: &Range<usize>| panel.len().is_multiple_of(simd::lanes().max(2));
        self.precision == Precision::Bf16 && reach.blocks.len() == 1 && self.panels.iter().all(is_whole)
    }

    /// As [`Self::multiply`], but the output is rounded to bf16, and has half the columns.
    pub fn multiply_into_pairs(&self, left: Left, panels: Range<usize>, output: &mut MatrixMut, function: Function) {
        assert!(self.can_give_pairs(left.reach), "the product cannot be rounded");
        let size = [left.rows.count(), self.columns(&panels).len() / 2];
        assert!([output.rows(), output.columns()] == size, "the output has the wrong size");
        let target = Target {
            output: output.start(),
            is_rounded: true,
            rows: Rows::even(output.rows(), 2 * output.stride()),
            vector_stride: simd::lanes(),
            addend: ptr::null(),
            has_whole_vectors: true,
            function,
        };
        // SAFETY: by the assertions, and all the matrices are still borrowed.
        unsafe { self.multiply_into(left, panels, &target) }
    }

    /// The same as [`Self::multiply`] for one panel. `planes` has an equal part for each of its vectors, and a row's vector goes
    /// to its place in that part.
    pub fn multiply_into_planes(&self, left: Left, panel: usize, planes: &mut [f32], places: Rows, function: Function) {
        let lanes = simd::lanes();
        let plane_len = planes.len() / self.panels[panel].len().div_ceil(lanes);
        places.assert_fit(lanes, plane_len);
        assert_eq!(places.count(), left.rows.count(), "each row needs one place");
        let output = planes.as_mut_ptr();
        let target = Target {
            output,
            is_rounded: false,
            rows: places,
            vector_stride: plane_len,
            addend: ptr::null(),
            has_whole_vectors: true,
            function,
        };
        // SAFETY: by the assertions each plane has a whole vector at each place, and the planes are still borrowed.
        unsafe { self.multiply_into(left, panel..panel + 1, &target) }
    }

    /// # Safety
    /// The target's output, and its addend unless that is null, have all the left-hand rows and the columns of
    /// these panels. Nothing else uses the output.
    unsafe fn multiply_into(&self, left: Left, panels: Range<usize>, target: &Target) {
        assert_eq!(left.reach.depth, self.depth, "the left matrix has the wrong depth");
        let lanes = simd::lanes();
        let all = &self.panels[panels];
        let start_of = |columns: &Range<usize>, row: usize| {
            self.values.as_ptr().wrapping_add(columns.start * self.depth + row * columns.len().next_multiple_of(lanes))
        };
        let mut first_row = 0;
        for runs in &left.reach.blocks {
            let end_row = first_row + runs.iter().map(|run| run.len).sum::<usize>();
            let is_last = end_row == self.depth;
            for (index, columns) in all.iter().enumerate() {
                let vectors = columns.len().div_ceil(lanes);
                let offset = columns.start - all[0].start;
                let output = target.output.wrapping_add(if target.is_rounded { offset / 2 } else { offset });
                let addend = if target.addend.is_null() { target.addend } else { target.addend.wrapping_add(offset) };
                let product = PanelProduct {
                    left: left.values.as_ptr(),
                    left_rows: left.rows,
                    runs,
                    right: start_of(columns, first_row),
                    upcoming: match all.get(index + 1) {
                        Some(next) => start_of(next, first_row),
                        None if is_last => start_of(columns, end_row),
                        None => start_of(&all[0], end_row),
                    },
                    precision: self.precision,
                    vectors,
                    last_lanes: if target.has_whole_vectors { lanes } else { columns.len() - (vectors - 1) * lanes },
                    bias: if first_row == 0 { self.bias[columns.start..].as_ptr() } else { ptr::null() },
                    addend: if first_row == 0 { addend } else { output },
                    output,
                    rounds_output: target.is_rounded,
                    output_rows: target.rows,
                    vector_stride: target.vector_stride,
                    function: if is_last { target.function } else { Function::Identity },
                };
                // SAFETY: the caller's promise covers the target. `Left::new` checked the runs of every row, `pack`
                // gave the panel whole vectors at this depth and in the bias, and `panels` makes none wider than four.
                unsafe { product.run() };
            }
            first_row = end_row;
        }
    }
}

//! The layout of a product's right-hand matrix: its columns cut into panels, each a register tile wide.

use std::ops::Range;

use crate::matrix::Matrix;
use crate::{parallel, simd};

/// Vectors in a row of the widest register tile.
pub fn widest_tile() -> usize {
    if simd::has_32_registers() { 4 } else { 2 }
}

/// How a matrix's columns are cut into panels.
#[derive(Clone, Copy)]
pub struct Panels {
    /// A multiple of `width`, and not zero.
    columns: usize,
    /// Floats in one, two or `widest_tile` vectors. The product has a register tile for each.
    width: usize,
}

impl Panels {
    /// Rounds `columns` up to whole vectors.
    pub fn new(columns: usize) -> Self {
        assert!(columns > 0, "the matrix has no columns");
        let lanes = simd::lanes();
        let columns = columns.checked_next_multiple_of(lanes).expect("the matrix is too wide");
        let vectors_per_panel = 1 << (columns / lanes).trailing_zeros().min(widest_tile().ilog2());
        Self { columns, width: vectors_per_panel * lanes }
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn count(&self) -> usize {
        self.columns / self.width
    }

    /// Cuts the columns into enough runs of whole panels that `row_blocks` tasks for each run give every thread a task.
    pub fn split_for_threads(&self, row_blocks: usize) -> Vec<Range<usize>> {
        let runs = parallel::threads().div_ceil(row_blocks);
        let panels_per_run = self.count().div_ceil(runs);
        parallel::blocks(0..self.columns, panels_per_run * self.width).collect()
    }

    /// The layout of only some columns, which must be whole panels.
    pub fn only(&self, columns: &Range<usize>) -> Self {
        let is_whole = columns.start.is_multiple_of(self.width) && columns.end.is_multiple_of(self.width);
        assert!(is_whole && !columns.is_empty() && columns.end <= self.columns, "the columns are not whole panels");
        Self { columns: columns.len(), width: self.width }
    }

    /// Rows in a register tile of this width.
    pub fn tile_rows(&self) -> usize {
        if self.width == widest_tile() * simd::lanes() { 6 } else { 8 }
    }
}

/// A right-hand matrix of `depth` rows, known to be inside a slice. Strides are in floats.
#[derive(Clone, Copy)]
pub struct PanelMatrix<'a> {
    /// It begins with the first panel.
    first: Matrix<'a>,
    panels: Panels,
    panel_stride: usize,
}

impl<'a> PanelMatrix<'a> {
    /// Values laid out `[panel, depth, width]`.
    #[inline(always)]
    pub fn packed(values: &'a [f32], depth: usize, panels: Panels) -> Self {
        assert!(depth.saturating_mul(panels.columns) <= values.len(), "the panels do not fit their slice");
        Self { first: Matrix::dense(values, depth, panels.width), panels, panel_stride: depth * panels.width }
    }

    /// An ordinary matrix, read where it lies.
    #[inline(always)]
    pub fn unpacked(matrix: Matrix<'a>, panels: Panels) -> Self {
        assert!(matrix.columns() == panels.columns, "the panels do not fit their matrix");
        Self { first: matrix, panels, panel_stride: panels.width }
    }

    #[inline(always)]
    pub fn start(&self) -> *const f32 {
        self.first.start()
    }

    #[inline(always)]
    pub fn panels(&self) -> Panels {
        self.panels
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.first.rows()
    }

    #[inline(always)]
    pub fn depth_stride(&self) -> usize {
        self.first.stride()
    }

    #[inline(always)]
    pub fn panel_stride(&self) -> usize {
        self.panel_stride
    }
}

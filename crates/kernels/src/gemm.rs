//! The matrix product that every convolution comes down to.

use std::ops::Range;

use pulp::Simd;

use super::finish::{Finish, Writer};
use super::parallel;
use super::simd::{self, load, prefetch, store};

/// Row counts that are a multiple of this leave no register tile partly empty.
pub const ROW_MULTIPLE: usize = 24;
/// Steps of the sum taken before moving on, so that a tile's left-hand rows stay in the first-level cache.
const DEPTH_BLOCK: usize = 256;
/// Floats of the right-hand matrix that all rows go through before moving on: a part of the second-level cache.
const RIGHT_BLOCK: usize = 16 * 1024;
/// A right-hand matrix of up to this many floats is taken to be in cache.
const SMALL_RIGHT: usize = 1024;
/// Steps of the sum in one turn of the innermost loop.
const UNROLL: usize = 4;

/// Vectors in a row of the widest register tile.
fn widest_tile() -> usize {
    if simd::has_32_registers() { 4 } else { 2 }
}

/// How the right-hand matrix's columns are cut into panels, each a register tile wide.
#[derive(Clone, Copy)]
pub struct Panels {
    /// Columns, rounded up to whole vectors.
    pub columns: usize,
    pub width: usize,
}

impl Panels {
    pub fn new(columns: usize) -> Self {
        let lanes = simd::lanes();
        let vectors = columns.div_ceil(lanes);
        let per_panel = 1 << vectors.trailing_zeros().min(widest_tile().ilog2());
        Self { columns: vectors * lanes, width: per_panel * lanes }
    }

    pub fn count(&self) -> usize {
        self.columns / self.width
    }

    /// The columns in as many parts as it takes to give every thread one of `tasks` times a part.
    pub fn parts(&self, tasks: usize) -> Vec<Range<usize>> {
        let panels = self.count().div_ceil(parallel::threads().div_ceil(tasks));
        parallel::blocks(0..self.columns, panels * self.width).collect()
    }

    /// Rows in a register tile of this width.
    pub fn tile_rows(&self) -> usize {
        if self.width == widest_tile() * simd::lanes() { 6 } else { 8 }
    }
}

/// `output[rows, columns] = left[rows, depth] · right[depth, columns]`. Strides are in floats.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: usize,
    pub depth: usize,
    pub panels: Panels,
    pub left: *const f32,
    pub left_row_stride: usize,
    pub left_depth_stride: usize,
    pub right: *const f32,
    pub right_depth_stride: usize,
    pub right_panel_stride: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    /// Adds to the output instead of replacing it.
    pub accumulate: bool,
}

impl Product {
    /// A row-major left matrix times a right one packed as `[panel, depth, width]`.
    pub fn packed(
        rows: usize,
        depth: usize,
        panels: Panels,
        (left, left_row_stride): (&[f32], usize),
        right: &[f32],
        (output, output_stride): (*mut f32, usize),
    ) -> Self {
        assert!(left.len() >= (rows - 1) * left_row_stride + depth);
        assert!(right.len() >= depth * panels.columns);
        Self {
            rows,
            depth,
            panels,
            left: left.as_ptr(),
            left_row_stride,
            left_depth_stride: 1,
            right: right.as_ptr(),
            right_depth_stride: panels.width,
            right_panel_stride: depth * panels.width,
            output,
            output_stride,
            accumulate: false,
        }
    }

    /// The same for only some columns, which are whole panels. They go to the start of the output.
    pub fn only(self, columns: &Range<usize>) -> Self {
        let width = self.panels.width;
        assert!(
            columns.start.is_multiple_of(width)
                && columns.end.is_multiple_of(width)
                && columns.end <= self.panels.columns
        );
        let right = self.right.wrapping_add(columns.start / width * self.right_panel_stride);
        Self { panels: Panels { columns: columns.len(), width }, right, ..self }
    }

    /// # Safety
    /// Every pointer, `finish`'s too, must reach all that the sizes and strides describe, and no
    /// other thread may use the output. A left matrix that lies by columns must be readable for
    /// eight floats more.
    pub unsafe fn run(&self, finish: &Finish) {
        let is_packed = self.left_depth_stride == 1 && self.right_depth_stride == self.panels.width;
        let is_plain = *finish == Finish::NOTHING;
        // SAFETY: the caller's promise. One function for each case keeps its values in registers.
        unsafe {
            match (is_packed, is_plain) {
                (true, true) => vectorized!(|simd| self.choose_tile::<_, true>(simd, None)),
                (true, false) => vectorized!(|simd| self.choose_tile::<_, true>(simd, Some(finish))),
                (false, _) => {
                    assert!(is_plain && self.left_row_stride == 1);
                    vectorized!(|simd| self.choose_tile::<_, false>(simd, None))
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn choose_tile<S: Simd, const PACKED: bool>(&self, simd: S, finish: Option<&Finish>) {
        let roomy = S::REGISTER_COUNT >= 32;
        // SAFETY: as for `run`; each tile is as wide as a panel.
        unsafe {
            match self.panels.width / S::F32_LANES {
                4 if roomy => self.blocks::<S, 6, 4, PACKED>(simd, finish),
                2 if roomy => self.blocks::<S, 8, 2, PACKED>(simd, finish),
                2 => self.blocks::<S, 6, 2, PACKED>(simd, finish),
                _ => self.blocks::<S, 8, 1, PACKED>(simd, finish),
            }
        }
    }

    #[inline(always)]
    unsafe fn blocks<S: Simd, const ROWS: usize, const VECTORS: usize, const PACKED: bool>(
        &self,
        simd: S,
        finish: Option<&Finish>,
    ) {
        let width = VECTORS * S::F32_LANES;
        let panels = self.panels.columns / width;
        // Small products are many, and their divisions would show.
        let (group, fetch_stride) = match self.depth * self.panels.columns {
            ..=SMALL_RIGHT => (panels, 0),
            // The row tiles share the fetching of the next block evenly.
            _ => (
                (RIGHT_BLOCK / (self.depth.min(DEPTH_BLOCK) * width)).max(1),
                (UNROLL * width).div_ceil(self.rows.div_ceil(ROWS)),
            ),
        };
        let mut first_panel = 0;
        while first_panel < panels {
            let end_panel = panels.min(first_panel + group);
            for first in (0..self.depth).step_by(DEPTH_BLOCK) {
                let depth = DEPTH_BLOCK.min(self.depth - first);
                let is_last = first + depth == self.depth;
                let start = self.right.wrapping_add(first * self.right_depth_stride);
                let mut upcoming = match is_last {
                    true => self.right.wrapping_add((end_panel - first_panel) * self.right_panel_stride),
                    false => start.wrapping_add(depth * self.right_depth_stride),
                };
                let mut row = 0;
                while row < self.rows {
                    let left = self.left.wrapping_add(row * self.left_row_stride + first * self.left_depth_stride);
                    // Powers of two end in one or two tiles of four rows.
                    let is_short = ROWS == 6 && matches!(self.rows - row, 1..=4 | 7 | 8);
                    let rows = (self.rows - row).min(if is_short { 4 } else { ROWS });
                    for panel in first_panel..end_panel {
                        let offset = row * self.output_stride + panel * width;
                        let tile = Tile {
                            rows,
                            depth,
                            left,
                            right: start.wrapping_add(panel * self.right_panel_stride),
                            upcoming: (upcoming.wrapping_add(panel * self.right_panel_stride), fetch_stride),
                            output: self.output.wrapping_add(offset),
                            accumulate: self.accumulate || first > 0,
                        };
                        let finish = finish.filter(|_| is_last).map(|finish| finish.at(offset, panel * width));
                        // SAFETY: the tile lies inside the matrices that `run` was promised.
                        unsafe {
                            match is_short {
                                true => self.tile::<S, 4, VECTORS, PACKED>(simd, &tile, finish),
                                false => self.tile::<S, ROWS, VECTORS, PACKED>(simd, &tile, finish),
                            }
                        }
                    }
                    upcoming = upcoming.wrapping_add(depth / UNROLL * fetch_stride);
                    row += rows;
                }
            }
            first_panel = end_panel;
        }
    }

    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize, const PACKED: bool>(
        &self,
        simd: S,
        tile: &Tile,
        finish: Option<Finish>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(finish) = finish {
                self.prefetch_tile::<S, ROWS, VECTORS>(finish.residual);
                self.prefetch_tile::<S, ROWS, VECTORS>(tile.output);
                self.finish(simd, tile, &self.multiply::<S, ROWS, VECTORS, PACKED>(simd, tile), finish);
            } else {
                self.store::<S, ROWS, VECTORS>(tile, &self.multiply::<S, ROWS, VECTORS, PACKED>(simd, tile));
            }
        }
    }

    #[inline(always)]
    fn prefetch_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, start: *const f32) {
        if !start.is_null() {
            for row in 0..ROWS {
                for line in 0..(VECTORS * S::F32_LANES).div_ceil(16) {
                    prefetch(start.wrapping_add(row * self.output_stride + line * 16));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const PACKED: bool>(
        &self,
        simd: S,
        tile: &Tile,
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let zero = simd.splat_f32s(0.0);
        let mut sums = [[zero; VECTORS]; ROWS];
        let mut left = [tile.left; ROWS];
        // SAFETY: rows past the tile's last repeat that row, or lie in the slack that `run` was promised.
        unsafe {
            for row in 0..ROWS {
                let existing = row.min(tile.rows - 1);
                left[row] = tile.left.add(if PACKED { existing * self.left_row_stride } else { row });
                if tile.accumulate {
                    let output = tile.output.add(existing * self.output_stride);
                    for vector in 0..VECTORS {
                        sums[row][vector] = load::<S>(output.add(vector * S::F32_LANES));
                    }
                }
            }
            let (left_step, right_step) =
                if PACKED { (1, VECTORS * S::F32_LANES) } else { (self.left_depth_stride, self.right_depth_stride) };
            let (mut right, mut upcoming, mut along) = (tile.right, tile.upcoming.0, 0);
            for _ in 0..tile.depth / UNROLL {
                if PACKED {
                    // Large weights come from main memory: fetch the next block meanwhile.
                    for line in 0..(VECTORS * S::F32_LANES / 16).max(1) {
                        prefetch(upcoming.wrapping_add(16 * line));
                    }
                    upcoming = upcoming.wrapping_add(tile.upcoming.1);
                }
                for _ in 0..UNROLL {
                    add_products(simd, &mut sums, (&left, along), right);
                    (right, along) = (right.wrapping_add(right_step), along + left_step);
                }
            }
            for _ in 0..tile.depth % UNROLL {
                add_products(simd, &mut sums, (&left, along), right);
                (right, along) = (right.wrapping_add(right_step), along + left_step);
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        tile: &Tile,
        sums: &[[S::f32s; VECTORS]; ROWS],
    ) {
        for row in 0..ROWS {
            if row < tile.rows {
                for vector in 0..VECTORS {
                    let offset = row * self.output_stride + vector * S::F32_LANES;
                    // SAFETY: inside the tile.
                    unsafe { store::<S>(tile.output.add(offset), sums[row][vector]) }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &Tile,
        sums: &[[S::f32s; VECTORS]; ROWS],
        finish: Finish,
    ) {
        for vector in 0..VECTORS {
            let column = vector * S::F32_LANES;
            // SAFETY: only the tile's own rows are written.
            let mut writer = unsafe { Writer::new(simd, finish.at(column, column), tile.output.add(column)) };
            for row in 0..ROWS {
                if row < tile.rows {
                    writer.write(row * self.output_stride, sums[row][vector]);
                }
            }
            writer.close();
        }
    }
}

/// One step of a tile's sums.
///
/// # Safety
/// Each row must be readable at `along`, and `right` for the tile's width.
#[inline(always)]
unsafe fn add_products<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    (left, along): (&[*const f32; ROWS], usize),
    right: *const f32,
) {
    let mut weights = [simd.splat_f32s(0.0); VECTORS];
    // SAFETY: the caller's promise.
    unsafe {
        for vector in 0..VECTORS {
            weights[vector] = load::<S>(right.add(vector * S::F32_LANES));
        }
        for row in 0..ROWS {
            let value = simd.splat_f32s(*left[row].add(along));
            for vector in 0..VECTORS {
                sums[row][vector] = simd.mul_add_e_f32s(value, weights[vector], sums[row][vector]);
            }
        }
    }
}

/// The part of a product whose sums fit in registers.
struct Tile {
    rows: usize,
    depth: usize,
    left: *const f32,
    right: *const f32,
    /// What to prefetch, and how far to move on with each turn of the innermost loop.
    upcoming: (*const f32, usize),
    output: *mut f32,
    accumulate: bool,
}

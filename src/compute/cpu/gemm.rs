//! The matrix product that every convolution comes down to.

use pulp::Simd;

use super::finish::{Finish, Writer};
use super::simd::{self, load, prefetch, store};

/// Row counts that are a multiple of this leave no register tile partly empty.
pub const ROW_MULTIPLE: usize = 24;
/// Steps of the sum taken before moving on, so that a tile's left-hand rows stay in the first-level cache.
const DEPTH_BLOCK: usize = 256;
/// Floats of the right-hand matrix that all rows go through before moving on: a part of the second-level cache.
const RIGHT_BLOCK: usize = 16 * 1024;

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

    /// # Safety
    /// Every pointer, `finish`'s too, must reach all that the sizes and strides describe, and no
    /// other thread may use the output.
    pub unsafe fn run(&self, finish: &Finish) {
        // SAFETY: the caller's promise.
        unsafe { vectorized!(|simd| self.choose_tile(simd, finish)) }
    }

    #[inline(always)]
    unsafe fn choose_tile<S: Simd>(&self, simd: S, finish: &Finish) {
        let roomy = S::REGISTER_COUNT >= 32;
        // SAFETY: as for `run`; each tile is as wide as a panel.
        unsafe {
            match self.panels.width / S::F32_LANES {
                4 if roomy => self.tiles::<S, 6, 4>(simd, finish),
                2 if roomy => self.tiles::<S, 8, 2>(simd, finish),
                2 => self.tiles::<S, 6, 2>(simd, finish),
                _ => self.tiles::<S, 8, 1>(simd, finish),
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S, finish: &Finish) {
        let (plain, width) = (*finish == Finish::NOTHING, VECTORS * S::F32_LANES);
        let (panels, group) =
            (self.panels.columns / width, (RIGHT_BLOCK / (self.depth.min(DEPTH_BLOCK) * width)).max(1));
        // The row tiles share the fetching of the next block evenly.
        let fetch_stride = width.div_ceil(self.rows.div_ceil(ROWS)).min(16);
        for first_panel in (0..panels).step_by(group) {
            for first in (0..self.depth).step_by(DEPTH_BLOCK) {
                let depth = DEPTH_BLOCK.min(self.depth - first);
                let is_last = first + depth == self.depth;
                let start = self.right.wrapping_add(first * self.right_depth_stride);
                let mut upcoming = match is_last {
                    true => self.right.wrapping_add(group.min(panels - first_panel) * self.right_panel_stride),
                    false => start.wrapping_add(depth * self.right_depth_stride),
                };
                for row in (0..self.rows).step_by(ROWS) {
                    let left = self.left.wrapping_add(row * self.left_row_stride + first * self.left_depth_stride);
                    for panel in first_panel..panels.min(first_panel + group) {
                        let offset = row * self.output_stride + panel * width;
                        let tile = Tile {
                            rows: ROWS.min(self.rows - row),
                            depth,
                            left,
                            right: start.wrapping_add(panel * self.right_panel_stride),
                            upcoming: (upcoming.wrapping_add(panel * self.right_panel_stride), fetch_stride),
                            output: self.output.wrapping_add(offset),
                            accumulate: self.accumulate || first > 0,
                        };
                        // SAFETY: the tile lies inside the matrices that `run` was promised.
                        unsafe {
                            if is_last && !plain {
                                let finish = finish.at(offset, panel * width);
                                self.prefetch_tile::<S, ROWS, VECTORS>(finish.residual);
                                self.prefetch_tile::<S, ROWS, VECTORS>(tile.output);
                                let sums = self.multiply::<S, ROWS, VECTORS>(simd, &tile);
                                self.finish(simd, &tile, &sums, finish);
                            } else {
                                let sums = self.multiply::<S, ROWS, VECTORS>(simd, &tile);
                                self.store::<S, ROWS, VECTORS>(&tile, &sums);
                            }
                        }
                    }
                    upcoming = upcoming.wrapping_add(depth * fetch_stride);
                }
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
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &Tile,
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let zero = simd.splat_f32s(0.0);
        let mut sums = [[zero; VECTORS]; ROWS];
        let mut left = [tile.left; ROWS];
        // SAFETY: rows past the tile's last repeat that row, so nothing outside it is read.
        unsafe {
            for row in 0..ROWS {
                let existing = row.min(tile.rows - 1);
                left[row] = tile.left.add(existing * self.left_row_stride);
                if tile.accumulate {
                    let output = tile.output.add(existing * self.output_stride);
                    for vector in 0..VECTORS {
                        sums[row][vector] = load::<S>(output.add(vector * S::F32_LANES));
                    }
                }
            }
            let (mut right, mut upcoming, mut along) = (tile.right, tile.upcoming.0, 0);
            for _ in 0..tile.depth {
                let mut weights = [zero; VECTORS];
                for vector in 0..VECTORS {
                    weights[vector] = load::<S>(right.add(vector * S::F32_LANES));
                }
                if VECTORS * S::F32_LANES >= 16 && VECTORS > 1 {
                    // Large weights come from main memory: fetch the next block meanwhile.
                    prefetch(upcoming);
                    upcoming = upcoming.wrapping_add(tile.upcoming.1);
                }
                for row in 0..ROWS {
                    let value = simd.splat_f32s(*left[row].add(along));
                    for vector in 0..VECTORS {
                        sums[row][vector] = simd.mul_add_e_f32s(value, weights[vector], sums[row][vector]);
                    }
                }
                right = right.wrapping_add(self.right_depth_stride);
                along += self.left_depth_stride;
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

/// The part of a product whose sums fit in registers.
struct Tile {
    rows: usize,
    depth: usize,
    left: *const f32,
    right: *const f32,
    /// What to prefetch, and how far to move on with each step of the sum.
    upcoming: (*const f32, usize),
    output: *mut f32,
    accumulate: bool,
}

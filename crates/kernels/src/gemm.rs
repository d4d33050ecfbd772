//! The matrix product that every convolution comes down to.

use pulp::Simd;

use crate::bf16::{EmulatedPairs, Floats, MultiplyAdd, Precision};
use crate::lookahead::Lookahead;
use crate::matrix::{Matrix, MatrixMut, WriteMode};
use crate::panels::PanelMatrix;
use crate::simd::{load, opaque, prefetch, store};

/// Row counts that are a multiple of this leave no register tile partly empty.
pub const ROW_MULTIPLE: usize = 24;
/// A transposed left matrix is padded to a multiple of this many columns.
pub const TRANSPOSED_MULTIPLE: usize = 8;
/// Steps of the sum taken before moving on, so that a tile's left-hand rows stay in the first-level cache.
const DEPTH_BLOCK: usize = 256;
/// Floats of the right-hand matrix that all rows go through before moving on: a part of the second-level cache.
const RIGHT_BLOCK: usize = 16 * 1024;
/// A right-hand matrix of up to this many floats is taken to be in cache.
const SMALL_RIGHT: usize = 1024;
/// From this many steps on, a tile takes long enough to fetch its output meanwhile.
const LONG_SUM: usize = 32;
/// Steps of the sum in one turn of the innermost loop.
const UNROLL: usize = 4;

/// `output = left · right`, where `right` is packed. In bf16, both hold pairs along the sum.
#[inline(always)]
pub fn multiply(left: Matrix, right: PanelMatrix, output: MatrixMut, mode: WriteMode, precision: Precision) {
    let product = Product::new(left, Layout::Packed, right, &output, mode);
    // SAFETY: `new` checked the sizes, and all three matrices are still borrowed.
    unsafe { product.run::<true>(precision) }
}

/// `output = leftᵀ · right`. `left` has a column for each row of `output`, and then padding up to a
/// multiple of [`TRANSPOSED_MULTIPLE`]. The padding is read, but its values do not matter.
#[inline(always)]
pub fn multiply_transposed(left: Matrix, right: PanelMatrix, output: MatrixMut, mode: WriteMode, precision: Precision) {
    let product = Product::new(left, Layout::Transposed, right, &output, mode);
    // SAFETY: `new` checked the sizes, and all three matrices are still borrowed.
    unsafe { product.run::<false>(precision) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// The left matrix is `[rows, depth]`, and the right one is packed.
    Packed,
    /// The left matrix is `[depth, rows]`, and the right one is packed or not.
    Transposed,
}

/// `output[rows, columns] = left[rows, depth] · right[depth, columns]`. Strides are in floats.
///
/// `PACKED`, below, is true where the layout is [`Layout::Packed`].
#[derive(Clone, Copy)]
struct Product {
    rows: usize,
    depth: usize,
    columns: usize,
    panel_width: usize,
    left: *const f32,
    left_row_stride: usize,
    left_depth_stride: usize,
    right: *const f32,
    right_depth_stride: usize,
    right_panel_stride: usize,
    output: *mut f32,
    output_stride: usize,
    accumulate: bool,
}

/// The part of a product whose sums fit in registers.
struct Tile {
    rows: usize,
    depth: usize,
    left: *const f32,
    right: *const f32,
    prefetch_start: *const f32,
    /// How far the prefetching moves on with each turn of the innermost loop.
    prefetch_stride: usize,
    output: *mut f32,
    accumulate: bool,
}

impl Product {
    /// Panics unless the sizes agree.
    #[inline(always)]
    fn new(left: Matrix, layout: Layout, right: PanelMatrix, output: &MatrixMut, mode: WriteMode) -> Self {
        let is_packed = layout == Layout::Packed;
        if is_packed {
            assert!(
                left.rows() == output.rows() && left.columns() == right.depth(),
                "the left matrix has the wrong size"
            );
            assert!(right.depth_stride() == right.panels().width(), "the right matrix is not packed");
        } else {
            let padded_rows = output.rows().next_multiple_of(TRANSPOSED_MULTIPLE);
            assert!(
                left.columns() == padded_rows && left.rows() == right.depth(),
                "the left matrix has the wrong size"
            );
        }
        assert!(right.panels().columns() == output.columns(), "the right matrix has the wrong size");
        Self {
            rows: output.rows(),
            depth: right.depth(),
            columns: output.columns(),
            panel_width: right.panels().width(),
            left: left.start(),
            left_row_stride: if is_packed { left.stride() } else { 1 },
            left_depth_stride: if is_packed { 1 } else { left.stride() },
            right: right.start(),
            right_depth_stride: right.depth_stride(),
            right_panel_stride: right.panel_stride(),
            output: output.start(),
            output_stride: output.stride(),
            accumulate: mode == WriteMode::Add,
        }
    }

    /// # Safety
    /// `new` made this with the layout that `PACKED` stands for, from matrices that are still borrowed.
    #[inline(always)]
    unsafe fn run<const PACKED: bool>(&self, precision: Precision) {
        // SAFETY: the caller's promise.
        unsafe {
            match precision {
                Precision::F32 => self.run_on_floats::<PACKED>(),
                Precision::Bf16 => self.run_on_pairs::<PACKED>(),
            }
        }
    }

    /// # Safety
    /// As for `run`.
    unsafe fn run_on_floats<const PACKED: bool>(&self) {
        // SAFETY: the caller's promise.
        unsafe { vectorized!(|simd| self.choose_tile::<_, PACKED>(simd, Floats)) }
    }

    /// # Safety
    /// As for `run`.
    unsafe fn run_on_pairs<const PACKED: bool>(&self) {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = crate::bf16::native() {
            // SAFETY: the caller's promise, and the CPU has these instructions.
            return unsafe { self.run_on_native_pairs::<PACKED>(simd) };
        }
        // SAFETY: the caller's promise.
        unsafe { vectorized!(|simd| self.choose_tile::<_, PACKED>(simd, EmulatedPairs)) }
    }

    /// # Safety
    /// As for `run`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2")]
    unsafe fn run_on_native_pairs<const PACKED: bool>(&self, simd: pulp::x86::V4) {
        // SAFETY: the caller's promise, and this function only runs with AVX512-BF16.
        unsafe { self.choose_tile::<_, PACKED>(simd, crate::bf16::NativePairs::new()) }
    }

    /// # Safety
    /// As for `run`, and `S` is the instruction set that `vectorized!` chooses.
    #[inline(always)]
    unsafe fn choose_tile<S: Simd, const PACKED: bool>(&self, simd: S, step: impl MultiplyAdd<S>) {
        let has_32_registers = S::REGISTER_COUNT >= 32;
        // SAFETY: the caller's promise. `Panels` has no width but these.
        unsafe {
            match self.panel_width / S::F32_LANES {
                4 if has_32_registers => self.all_tiles::<S, 6, 4, PACKED>(simd, step),
                2 if has_32_registers => self.all_tiles::<S, 8, 2, PACKED>(simd, step),
                2 => self.all_tiles::<S, 6, 2, PACKED>(simd, step),
                _ => self.all_tiles::<S, 8, 1, PACKED>(simd, step),
            }
        }
    }

    /// # Safety
    /// As for `choose_tile`. A panel is `VECTORS` vectors wide, and `ROWS` is 6 or 8.
    #[inline(always)]
    unsafe fn all_tiles<S: Simd, const ROWS: usize, const VECTORS: usize, const PACKED: bool>(
        // A copy, or every store would make the compiler load the fields again.
        self,
        simd: S,
        step: impl MultiplyAdd<S>,
    ) {
        let lookahead = Lookahead::of_this_thread();
        let width = VECTORS * S::F32_LANES;
        let panels = self.columns / width;
        let mut done_rows = 0;
        if PACKED && !self.accumulate && self.left_row_stride == self.depth {
            // SAFETY: the caller's promise, and the depth is the constant.
            done_rows = unsafe {
                match self.depth {
                    16 => self.shallow_tiles::<S, ROWS, VECTORS, 16>(simd, step),
                    32 => self.shallow_tiles::<S, ROWS, VECTORS, 32>(simd, step),
                    _ => 0,
                }
            };
            if done_rows == self.rows {
                return;
            }
        }
        let mut panels_at_once = panels;
        let mut prefetch_stride = 0;
        // Small products are many, and these divisions would slow them.
        if self.depth * self.columns > SMALL_RIGHT {
            panels_at_once = (RIGHT_BLOCK / (self.depth.min(DEPTH_BLOCK) * width)).max(1);
            // The row tiles share the fetching of the next block evenly.
            prefetch_stride = (UNROLL * width).div_ceil(self.rows.div_ceil(ROWS));
        }
        let mut first_panel = 0;
        while first_panel < panels {
            let end_panel = panels.min(first_panel + panels_at_once);
            for first in (0..self.depth).step_by(DEPTH_BLOCK) {
                let depth = DEPTH_BLOCK.min(self.depth - first);
                let is_last = first + depth == self.depth;
                let start = self.right.wrapping_add(first * self.right_depth_stride);
                let mut upcoming = if is_last {
                    self.right.wrapping_add((end_panel - first_panel) * self.right_panel_stride)
                } else {
                    start.wrapping_add(depth * self.right_depth_stride)
                };
                let mut row = done_rows;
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
                            prefetch_start: upcoming.wrapping_add(panel * self.right_panel_stride),
                            prefetch_stride,
                            output: self.output.wrapping_add(offset),
                            accumulate: self.accumulate || first > 0,
                        };
                        lookahead.advance(ROWS * VECTORS * depth);
                        // SAFETY: the tile's own rows are inside the matrices. At its full height, a last tile ends
                        // at a multiple of eight if `ROWS` is 8. Otherwise it ends at row 4 or at the first
                        // even row that covers the matrix. Both are inside a transposed left matrix's padding.
                        unsafe {
                            if is_short {
                                self.tile::<S, 4, VECTORS, PACKED>(simd, step, &tile);
                            } else {
                                self.tile::<S, ROWS, VECTORS, PACKED>(simd, step, &tile);
                            }
                        }
                    }
                    upcoming = upcoming.wrapping_add(depth / UNROLL * prefetch_stride);
                    row += rows;
                }
            }
            first_panel = end_panel;
        }
    }

    /// Takes the whole tiles of a short sum, whose constant sizes save setting each one up. Returns how many rows they have.
    ///
    /// # Safety
    /// As for `all_tiles`, with [`Layout::Packed`]. `DEPTH` is the depth and the left matrix's stride. The output is replaced.
    #[inline(always)]
    unsafe fn shallow_tiles<S: Simd, const ROWS: usize, const VECTORS: usize, const DEPTH: usize>(
        self,
        simd: S,
        step: impl MultiplyAdd<S>,
    ) -> usize {
        let lookahead = Lookahead::of_this_thread();
        let width = VECTORS * S::F32_LANES;
        let known = Self { left_row_stride: DEPTH, ..self };
        let whole_rows = self.rows - self.rows % ROWS;
        for row in (0..whole_rows).step_by(ROWS) {
            lookahead.advance(ROWS * DEPTH * self.columns / S::F32_LANES);
            for panel in 0..self.columns / width {
                // Or the compiler would copy the weights to the stack, since every tile reads the same ones.
                let right = opaque(self.right.wrapping_add(panel * DEPTH * width).cast_mut());
                let tile = Tile {
                    rows: ROWS,
                    depth: DEPTH,
                    left: self.left.wrapping_add(row * DEPTH),
                    right,
                    prefetch_start: right,
                    prefetch_stride: 0,
                    output: self.output.wrapping_add(row * self.output_stride + panel * width),
                    accumulate: false,
                };
                // SAFETY: the tile is whole, and inside the matrices.
                unsafe {
                    let sums = known.sums::<S, ROWS, VECTORS, true>(simd, step, &tile);
                    known.store::<S, ROWS, VECTORS>(simd, &tile, &sums);
                }
            }
        }
        whole_rows
    }

    /// # Safety
    /// The tile has from 1 to `ROWS` rows of `VECTORS` vectors, which are inside the matrices.
    /// Unless `PACKED`, the left matrix has `ROWS` columns from the tile's first.
    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize, const PACKED: bool>(
        &self,
        simd: S,
        step: impl MultiplyAdd<S>,
        tile: &Tile,
    ) {
        // The old values are fetched meanwhile and added last, so that the sums never wait for them.
        if tile.depth >= LONG_SUM {
            for row in 0..ROWS {
                for line in 0..(VECTORS * S::F32_LANES).div_ceil(16) {
                    prefetch(tile.output.wrapping_add(row * self.output_stride + line * 16));
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            let sums = self.sums::<S, ROWS, VECTORS, PACKED>(simd, step, tile);
            self.store::<S, ROWS, VECTORS>(simd, tile, &sums);
        }
    }

    /// Always computes `ROWS` rows. Those past the tile's last repeat that row if `PACKED`, and
    /// come from the left matrix's padding if not. They are never stored.
    ///
    /// # Safety
    /// As for `tile`.
    #[inline(always)]
    unsafe fn sums<S: Simd, const ROWS: usize, const VECTORS: usize, const PACKED: bool>(
        &self,
        simd: S,
        step: impl MultiplyAdd<S>,
        tile: &Tile,
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let zero = simd.splat_f32s(0.0);
        let mut sums = [[zero; VECTORS]; ROWS];
        let mut left = [tile.left; ROWS];
        // SAFETY: `existing` is one of the tile's own rows, and the caller promises `ROWS` columns unless `PACKED`.
        // The two loops take `tile.depth` steps between them.
        unsafe {
            for row in 0..ROWS {
                let existing = row.min(tile.rows - 1);
                left[row] = tile.left.add(if PACKED { existing * self.left_row_stride } else { row });
            }
            let left_step = if PACKED { 1 } else { self.left_depth_stride };
            let right_step = if PACKED { VECTORS * S::F32_LANES } else { self.right_depth_stride };
            let mut right = tile.right;
            let mut upcoming = tile.prefetch_start;
            let mut along = 0;
            for _ in 0..tile.depth / UNROLL {
                if PACKED {
                    // Large weights come from main memory: fetch the next block meanwhile.
                    for line in 0..(VECTORS * S::F32_LANES / 16).max(1) {
                        prefetch(upcoming.wrapping_add(16 * line));
                    }
                    upcoming = upcoming.wrapping_add(tile.prefetch_stride);
                }
                for _ in 0..UNROLL {
                    add_products(simd, step, &mut sums, &left, along, right);
                    right = right.wrapping_add(right_step);
                    along += left_step;
                }
            }
            for _ in 0..tile.depth % UNROLL {
                add_products(simd, step, &mut sums, &left, along, right);
                right = right.wrapping_add(right_step);
                along += left_step;
            }
        }
        sums
    }

    /// # Safety
    /// As for `tile`.
    #[inline(always)]
    unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        tile: &Tile,
        sums: &[[S::f32s; VECTORS]; ROWS],
    ) {
        let mut output = tile.output;
        unrolled!(for row in 0..ROWS {
            if row < tile.rows {
                if row > 0 {
                    output = opaque(output.wrapping_add(self.output_stride));
                }
                let mut sums = sums[row];
                // SAFETY: these vectors are in one of the tile's own rows.
                unsafe {
                    if tile.accumulate {
                        for vector in 0..VECTORS {
                            sums[vector] = simd.add_f32s(sums[vector], load::<S>(output.add(vector * S::F32_LANES)));
                        }
                    }
                    for vector in 0..VECTORS {
                        store::<S>(output.add(vector * S::F32_LANES), sums[vector]);
                    }
                }
            }
        });
    }
}

/// One step of a tile's sums.
///
/// # Safety
/// Each row of `left` is readable at `along`, and `right` for the tile's width.
#[inline(always)]
unsafe fn add_products<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    step: impl MultiplyAdd<S>,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    left: &[*const f32; ROWS],
    along: usize,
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
                sums[row][vector] = step.multiply_add(simd, value, weights[vector], sums[row][vector]);
            }
        }
    }
}

//! The innermost loops of a product: some rows times one panel, a register tile at a time.

use std::slice;
use std::sync::atomic::{Ordering, compiler_fence};

use pulp::Simd;

use super::function::Function;
use super::group::Group;
use crate::bf16::{EmulatedPairs, Floats, MultiplyAdd, Precision};
use crate::simd::{load, load_some, opaque, prefetch, store, store_some};

/// Steps of the sum in one turn of the innermost loop.
const UNROLL: usize = 4;
/// The rows of the tile that finishes a panel. Fewer would take as long, waiting for their own sums.
const SHORT: usize = 4;

/// Where each row of a matrix starts, in floats. There is at least one.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    count: usize,
    /// If it is empty, the rows are `stride` apart.
    listed: &'a [usize],
    stride: usize,
    furthest: usize,
}

impl<'a> Rows<'a> {
    pub fn even(count: usize, stride: usize) -> Self {
        let furthest = count.checked_sub(1).and_then(|row| row.checked_mul(stride));
        Self { count, listed: &[], stride, furthest: furthest.expect("there are no rows, or too many") }
    }

    pub fn listed(starts: &'a [usize]) -> Self {
        let furthest = vectorized!(|_| starts.iter().copied().fold(0, usize::max));
        assert!(!starts.is_empty(), "there are no rows");
        Self { count: starts.len(), listed: starts, stride: 0, furthest }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Panics unless `len` floats hold `width` from the start of each row.
    pub fn assert_fit(&self, width: usize, len: usize) {
        assert!(self.furthest.checked_add(width).is_some_and(|end| end <= len), "the rows do not fit their slice");
    }

    #[inline(always)]
    fn start(&self, row: usize) -> usize {
        if self.listed.is_empty() { row * self.stride } else { self.listed[row] }
    }

    /// Of `ROWS` rows from `first` on.
    #[inline(always)]
    fn starts<const ROWS: usize>(&self, first: usize) -> [usize; ROWS] {
        if !self.listed.is_empty() {
            return *self.listed[first..].first_chunk().expect("the rows exist");
        }
        let mut starts = [0; ROWS];
        unrolled!(for row in 0..ROWS {
            starts[row] = (first + row) * self.stride;
        });
        starts
    }
}

/// Consecutive floats of a left-hand row, counted from the row's start.
#[derive(Clone, Copy)]
pub struct Run {
    pub offset: usize,
    pub len: usize,
}

/// `output = function(bias + addend + left · right)`, for one panel.
#[derive(Clone, Copy)]
pub struct PanelProduct<'a> {
    pub left: *const f32,
    pub left_rows: Rows<'a>,
    pub runs: &'a [Run],
    /// A row of `vectors` vectors for each float of the runs.
    pub right: *const f32,
    /// What the next product will read of its right-hand matrix. It is only prefetched.
    pub upcoming: *const f32,
    pub precision: Precision,
    pub vectors: usize,
    /// How many of the last vector's floats the output has.
    pub last_lanes: usize,
    /// Null, or whole vectors.
    pub bias: *const f32,
    /// Null, or laid out as the output, which it may be.
    pub addend: *const f32,
    pub output: *mut f32,
    /// Whether a product in bf16 stores bf16 too. It then has whole vectors, and the output's places count those numbers.
    pub rounds_output: bool,
    pub output_rows: Rows<'a>,
    /// Floats from one vector of an output row to the next.
    pub vector_stride: usize,
    pub function: Function,
}

impl PanelProduct<'_> {
    /// # Safety
    /// Each pointer is valid wherever its field says, for all the left-hand rows, and the output has as many.
    /// No other thread uses the output. There are one to three vectors, or four with 32 registers.
    pub unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.vectors {
                1 => self.run_with::<1>(),
                2 => self.run_with::<2>(),
                3 => self.run_with::<3>(),
                _ => self.run_with::<4>(),
            }
        }
    }

    /// # Safety
    /// As for `run`, and the panel has `VECTORS` vectors.
    #[inline(never)]
    unsafe fn run_with<const VECTORS: usize>(&self) {
        if self.precision == Precision::F32 {
            // SAFETY: the caller's promise.
            return unsafe { vectorized!(|simd| self.choose_tile::<_, _, VECTORS>(simd, Floats)) };
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = crate::bf16::native() {
            // SAFETY: the caller's promise, and the CPU has these instructions.
            return unsafe { self.run_on_native_pairs::<VECTORS>(simd) };
        }
        // SAFETY: the caller's promise.
        unsafe { vectorized!(|simd| self.last_tiles::<_, _, SHORT, VECTORS>(simd, EmulatedPairs, 0)) }
    }

    /// # Safety
    /// As for `run_with`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2")]
    unsafe fn run_on_native_pairs<const VECTORS: usize>(&self, simd: pulp::x86::V4) {
        // SAFETY: the caller's promise, and this function only runs with AVX512-BF16.
        unsafe { self.choose_tile::<_, _, VECTORS>(simd, crate::bf16::NativePairs::new()) }
    }

    /// # Safety
    /// As for `run_with`.
    #[inline(always)]
    unsafe fn choose_tile<S: Simd, M: MultiplyAdd<S>, const VECTORS: usize>(self, simd: S, step: M) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { VECTORS == 1 || (VECTORS < 4 && S::REGISTER_COUNT >= 32) } {
                self.all_tiles::<S, M, 8, VECTORS>(simd, step);
            } else if const { VECTORS == 2 || S::REGISTER_COUNT >= 32 } {
                self.all_tiles::<S, M, 6, VECTORS>(simd, step);
            } else if const { VECTORS == 3 } {
                // Four rows would need every register, and the compiler would spill some.
                self.all_tiles::<S, M, 3, VECTORS>(simd, step);
            } else {
                unreachable!("the panel is too wide for the registers");
            }
        }
    }

    /// # Safety
    /// As for `run_with`.
    #[inline(always)]
    unsafe fn all_tiles<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(&self, simd: S, step: M) {
        let count = self.left_rows.count;
        let tiles = count / ROWS;
        // Seven or eight rows are done sooner as two short tiles than as a whole one and a short one.
        let ends_in_two_short = tiles > 0 && ROWS > SHORT && (1..=2 * SHORT - ROWS).contains(&(count % ROWS));
        let whole_tiles = if self.last_lanes < S::F32_LANES { 0 } else { tiles - usize::from(ends_in_two_short) };
        // The tiles share the fetching of the next panel evenly.
        let mut upcoming =
            PrefetchCursor { next: self.upcoming, stride: (UNROLL * VECTORS * S::F32_LANES).div_ceil(tiles.max(1)) };
        // SAFETY: the caller's promise, and these rows exist.
        unsafe {
            for tile in 0..whole_tiles {
                self.prefetch_addend::<S, ROWS, VECTORS>(tile * ROWS);
                let sums =
                    self.sums::<S, M, ROWS, VECTORS>(simd, step, self.left_rows.starts(tile * ROWS), &mut upcoming);
                self.finish(simd, step, tile * ROWS, sums);
            }
            if ROWS > SHORT && (ends_in_two_short || count - whole_tiles * ROWS <= SHORT) {
                self.last_tiles::<S, M, SHORT, VECTORS>(simd, step, whole_tiles * ROWS);
            } else {
                self.last_tiles::<S, M, ROWS, VECTORS>(simd, step, whole_tiles * ROWS);
            }
        }
    }

    /// So that it has arrived when the tile's sums are done.
    #[inline(always)]
    fn prefetch_addend<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, first: usize) {
        if !self.addend.is_null() {
            for start in self.output_rows.starts::<ROWS>(first) {
                for line in 0..(VECTORS * S::F32_LANES).div_ceil(16) {
                    prefetch(self.addend.wrapping_add(start + 16 * line));
                }
            }
        }
    }

    /// The rows from `first` on, in tiles that the output need not have room for. A tile's spare rows repeat its last.
    ///
    /// # Safety
    /// As for `run_with`.
    #[inline(always)]
    unsafe fn last_tiles<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        step: M,
        first: usize,
    ) {
        let count = self.left_rows.count;
        let stride = if first == 0 { (UNROLL * VECTORS * S::F32_LANES).div_ceil(count.div_ceil(ROWS)) } else { 0 };
        let mut upcoming = PrefetchCursor { next: self.upcoming, stride };
        for first in (first..count).step_by(ROWS) {
            let mut starts = [0; ROWS];
            unrolled!(for row in 0..ROWS {
                starts[row] = self.left_rows.start((first + row).min(count - 1));
            });
            // SAFETY: the caller's promise, and these rows exist.
            unsafe {
                let sums = self.sums::<S, M, ROWS, VECTORS>(simd, step, starts, &mut upcoming);
                // A copy, so that the sums themselves need no address.
                let mut spilled = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
                unrolled!(for row in 0..ROWS {
                    spilled[row] = sums[row];
                });
                self.finish_some(simd, step, first, &mut spilled[..ROWS.min(count - first)]);
            }
        }
    }

    /// # Safety
    /// As for `run_with`, and each of `starts` is that of a left-hand row.
    #[inline(always)]
    unsafe fn sums<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        step: M,
        starts: [usize; ROWS],
        upcoming: &mut PrefetchCursor,
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let width = VECTORS * S::F32_LANES;
        let mut bias = [simd.splat_f32s(0.0); VECTORS];
        // SAFETY: the caller's promise. The loops take one step for each float of the runs.
        unsafe {
            if !self.bias.is_null() {
                for vector in 0..VECTORS {
                    bias[vector] = load::<S>(self.bias.add(vector * S::F32_LANES));
                }
            }
            let mut sums = [bias; ROWS];
            let mut right = self.right;
            for run in self.runs {
                let mut left = self.left.add(run.offset);
                for _ in 0..run.len / UNROLL {
                    for line in 0..(width / 16).max(1) {
                        prefetch(upcoming.next.wrapping_add(16 * line));
                    }
                    upcoming.next = upcoming.next.wrapping_add(upcoming.stride);
                    unrolled!(for along in 0..UNROLL {
                        add_products(simd, step, &mut sums, left.add(along), &starts, right.add(along * width));
                    });
                    // Or the compiler would keep and advance a pointer for each row.
                    left = opaque(left.add(UNROLL).cast_mut());
                    right = right.add(UNROLL * width);
                }
                for along in 0..run.len % UNROLL {
                    add_products(simd, step, &mut sums, left.add(along), &starts, right);
                    right = right.add(width);
                }
            }
            sums
        }
    }

    /// # Safety
    /// As for `run_with`. The output has `ROWS` rows from `first` on, and its vectors are whole.
    #[inline(always)]
    unsafe fn finish<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        step: M,
        first: usize,
        mut sums: [[S::f32s; VECTORS]; ROWS],
    ) {
        let starts = self.output_rows.starts::<ROWS>(first);
        if !self.addend.is_null() {
            unrolled!(for row in 0..ROWS {
                for vector in 0..VECTORS {
                    // SAFETY: the caller's promise.
                    let addend = unsafe { load::<S>(self.addend.add(starts[row] + vector * self.vector_stride)) };
                    sums[row][vector] = simd.add_f32s(sums[row][vector], addend);
                }
            });
        }
        unrolled!(for vector in 0..VECTORS {
            let mut column = [sums[0][vector]; ROWS];
            unrolled!(for row in 0..ROWS {
                column[row] = sums[row][vector];
            });
            let column = self.function.apply(Group::new(simd, column)).vectors;
            let offset = vector * self.vector_stride;
            if M::IS_PAIRED && self.rounds_output {
                unrolled!(for row in 0..ROWS {
                    // SAFETY: the caller's promise.
                    unsafe { step.store_rounded(self.output.cast::<u16>().add(starts[row] + offset), column[row]) };
                });
            } else {
                unrolled!(for row in 0..ROWS {
                    // SAFETY: the caller's promise.
                    unsafe { store::<S>(self.output.add(starts[row] + offset), column[row]) };
                });
            }
        });
    }

    /// # Safety
    /// As for `run_with`, and each row of `sums` is a row of the output, from `first` on.
    #[inline(always)]
    unsafe fn finish_some<S: Simd, M: MultiplyAdd<S>, const VECTORS: usize>(
        &self,
        simd: S,
        step: M,
        first: usize,
        sums: &mut [[S::f32s; VECTORS]],
    ) {
        let lanes_of = |vector: usize| if vector + 1 == VECTORS { self.last_lanes } else { S::F32_LANES };
        if !self.addend.is_null() {
            for (row, sums) in sums.iter_mut().enumerate() {
                for vector in 0..VECTORS {
                    let offset = self.output_rows.start(first + row) + vector * self.vector_stride;
                    // SAFETY: these floats are in one of the addend's rows.
                    let addend = unsafe { slice::from_raw_parts(self.addend.add(offset), lanes_of(vector)) };
                    sums[vector] = simd.add_f32s(sums[vector], load_some(simd, addend));
                }
            }
        }
        for (row, &sums) in sums.iter().enumerate() {
            let sums = self.function.apply(Group::new(simd, sums)).vectors;
            let start = self.output_rows.start(first + row);
            for vector in 0..VECTORS {
                let offset = start + vector * self.vector_stride;
                if M::IS_PAIRED && self.rounds_output {
                    // SAFETY: these numbers are in one of the output's rows, which nothing else uses.
                    unsafe { step.store_rounded(self.output.cast::<u16>().add(offset), sums[vector]) };
                    continue;
                }
                // SAFETY: these floats are in one of the output's rows, which nothing else uses.
                let output = unsafe { slice::from_raw_parts_mut(self.output.add(offset), lanes_of(vector)) };
                store_some(simd, output, sums[vector]);
            }
        }
    }
}

/// Where prefetching has got to, and how far it moves with each turn of the innermost loop.
#[derive(Clone, Copy)]
struct PrefetchCursor {
    next: *const f32,
    stride: usize,
}

/// # Safety
/// `left` is readable at each of `starts`, and `right` for the tile's width.
#[inline(always)]
unsafe fn add_products<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    step: M,
    sums: &mut [[S::f32s; VECTORS]; ROWS],
    left: *const f32,
    starts: &[usize; ROWS],
    right: *const f32,
) {
    // Loads that moved into an earlier step would not fit the registers.
    compiler_fence(Ordering::SeqCst);
    let mut weights = [simd.splat_f32s(0.0); VECTORS];
    // SAFETY: the caller's promise.
    unsafe {
        for vector in 0..VECTORS {
            weights[vector] = load::<S>(right.add(vector * S::F32_LANES));
        }
        for row in 0..ROWS {
            let value = simd.splat_f32s(*left.add(starts[row]));
            for vector in 0..VECTORS {
                sums[row][vector] = step.multiply_add(simd, value, weights[vector], sums[row][vector]);
            }
        }
    }
}

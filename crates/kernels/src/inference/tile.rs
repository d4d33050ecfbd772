//! The innermost loops of a product: some rows times one panel, a register tile at a time.

use std::slice;

use pulp::Simd;

use super::bf16::{EmulatedPairs, Floats, MultiplyAdd, Precision};
use super::function::{Function, at_least, hard_swish};
use crate::simd::{load, prefetch, store};

/// Steps of the sum in one turn of the innermost loop.
const UNROLL: usize = 4;
/// The rows of the tile that finishes a panel. Fewer would take as long, waiting for their own sums.
const SHORT: usize = 4;

/// Where each row of a matrix starts, in floats.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Even { count: usize, stride: usize },
    Listed(&'a [usize]),
}

impl Rows<'_> {
    #[inline(always)]
    pub fn count(&self) -> usize {
        match *self {
            Self::Even { count, .. } => count,
            Self::Listed(starts) => starts.len(),
        }
    }

    #[inline(always)]
    fn start(&self, row: usize) -> usize {
        match *self {
            Self::Even { stride, .. } => row * stride,
            Self::Listed(starts) => starts[row],
        }
    }

    /// Panics unless there is a row, and `len` floats hold `width` from the start of each.
    pub fn assert_fit(&self, width: usize, len: usize) {
        let last = match *self {
            Self::Even { count, stride } => count.checked_sub(1).and_then(|row| row.checked_mul(stride)),
            Self::Listed(starts) => starts.iter().copied().max(),
        };
        let end = last.and_then(|start| start.checked_add(width));
        assert!(end.is_some_and(|end| end <= len), "the rows do not fit their slice");
    }
}

/// Consecutive floats of a left-hand row, counted from the row's start.
#[derive(Clone, Copy)]
pub struct Run {
    pub offset: usize,
    pub len: usize,
}

/// `output = function(bias + addend + left · right)`, for one panel.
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
    pub output_rows: Rows<'a>,
    /// Floats from one vector of an output row to the next.
    pub vector_stride: usize,
    pub function: Function,
}

impl PanelProduct<'_> {
    /// # Safety
    /// Each pointer is valid wherever its field says, for all the left-hand rows, and the output has as many.
    /// No other thread uses the output. There are one to four vectors.
    pub unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.vectors {
                1 => self.run_with::<8, 1>(),
                2 if crate::simd::has_32_registers() => self.run_with::<8, 2>(),
                2 => self.run_with::<6, 2>(),
                3 if crate::simd::has_32_registers() => self.run_with::<8, 3>(),
                3 => self.run_with::<4, 3>(),
                _ => self.run_with::<6, 4>(),
            }
        }
    }

    /// # Safety
    /// As for `run`, and the panel has `VECTORS` vectors.
    #[inline(never)]
    unsafe fn run_with<const ROWS: usize, const VECTORS: usize>(&self) {
        if self.precision == Precision::F32 {
            // SAFETY: the caller's promise.
            return unsafe { vectorized!(|simd| self.all_tiles::<_, _, ROWS, VECTORS>(simd, Floats)) };
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = super::bf16::native() {
            // SAFETY: the caller's promise, and the CPU has these instructions.
            return unsafe { self.run_on_native_pairs::<ROWS, VECTORS>(simd) };
        }
        // SAFETY: the caller's promise.
        unsafe { vectorized!(|simd| self.all_tiles::<_, _, SHORT, VECTORS>(simd, EmulatedPairs)) }
    }

    /// # Safety
    /// As for `run_with`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2")]
    unsafe fn run_on_native_pairs<const ROWS: usize, const VECTORS: usize>(&self, simd: pulp::x86::V4) {
        // SAFETY: the caller's promise, and this function only runs with AVX512-BF16.
        unsafe { self.all_tiles::<_, _, ROWS, VECTORS>(simd, super::bf16::NativePairs::new()) }
    }

    /// # Safety
    /// As for `run_with`.
    #[inline(always)]
    unsafe fn all_tiles<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(&self, simd: S, step: M) {
        let count = self.left_rows.count();
        let depth: usize = self.runs.iter().map(|run| run.len).sum();
        // The tiles share the fetching of the next panel evenly.
        let stride = (UNROLL * VECTORS * S::F32_LANES).div_ceil(count.div_ceil(ROWS));
        let mut upcoming = Upcoming { next: self.upcoming, stride };
        let mut first = 0;
        while first < count {
            let remaining = count - first;
            // Seven or eight rows are done sooner as two short tiles.
            let is_short = ROWS > SHORT && (remaining <= SHORT || (ROWS < remaining && remaining <= 2 * SHORT));
            let rows = remaining.min(if is_short { SHORT } else { ROWS });
            // SAFETY: the caller's promise, and these rows exist.
            unsafe {
                if is_short {
                    let sums = self.sums::<S, M, SHORT, VECTORS>(simd, step, first, rows, upcoming);
                    self.finish(simd, first, rows, sums);
                } else {
                    let sums = self.sums::<S, M, ROWS, VECTORS>(simd, step, first, rows, upcoming);
                    self.finish(simd, first, rows, sums);
                }
            }
            upcoming.next = upcoming.next.wrapping_add(depth / UNROLL * stride);
            first += rows;
        }
    }

    /// Always computes `ROWS` rows. Those past the tile's last repeat that row.
    ///
    /// # Safety
    /// As for `run_with`, and there are `rows` rows from `first` on, which is at least one.
    #[inline(always)]
    unsafe fn sums<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        step: M,
        first: usize,
        rows: usize,
        mut upcoming: Upcoming,
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let width = VECTORS * S::F32_LANES;
        let mut bias = [simd.splat_f32s(0.0); VECTORS];
        let mut left = [self.left; ROWS];
        // SAFETY: the caller's promise. The loops take one step for each float of the runs.
        unsafe {
            if !self.bias.is_null() {
                for vector in 0..VECTORS {
                    bias[vector] = load::<S>(self.bias.add(vector * S::F32_LANES));
                }
            }
            for row in 0..ROWS {
                left[row] = self.left.add(self.left_rows.start(first + row.min(rows - 1)));
            }
            let mut sums = [bias; ROWS];
            let mut right = self.right;
            for run in self.runs {
                let mut along = run.offset;
                for _ in 0..run.len / UNROLL {
                    for line in 0..(width / 16).max(1) {
                        prefetch(upcoming.next.wrapping_add(16 * line));
                    }
                    upcoming.next = upcoming.next.wrapping_add(upcoming.stride);
                    for _ in 0..UNROLL {
                        add_products(simd, step, &mut sums, &left, along, right);
                        right = right.add(width);
                        along += 1;
                    }
                }
                for _ in 0..run.len % UNROLL {
                    add_products(simd, step, &mut sums, &left, along, right);
                    right = right.add(width);
                    along += 1;
                }
            }
            sums
        }
    }

    /// # Safety
    /// As for `sums`, and `rows` is at most `ROWS`.
    #[inline(always)]
    unsafe fn finish<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first: usize,
        rows: usize,
        mut sums: [[S::f32s; VECTORS]; ROWS],
    ) {
        let is_cheap = matches!(self.function, Function::Identity | Function::Relu | Function::HardSwish);
        if rows < ROWS || self.last_lanes < S::F32_LANES || !is_cheap {
            // A copy, so that the sums themselves need no address.
            let mut spilled = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    spilled[row][vector] = sums[row][vector];
                }
            }
            // SAFETY: the caller's promise.
            return unsafe { self.finish_from_memory(simd, first, &mut spilled[..rows]) };
        }
        for row in 0..ROWS {
            let start = self.output_rows.start(first + row);
            let sums = &mut sums[row];
            // SAFETY: the row exists, and all its vectors are whole.
            unsafe {
                if !self.addend.is_null() {
                    for vector in 0..VECTORS {
                        let addend = load::<S>(self.addend.add(start + vector * self.vector_stride));
                        sums[vector] = simd.add_f32s(sums[vector], addend);
                    }
                }
                for vector in 0..VECTORS {
                    let value = match self.function {
                        Function::Relu => at_least(simd, sums[vector], 0.0),
                        Function::HardSwish => hard_swish(simd, sums[vector]),
                        _ => sums[vector],
                    };
                    store::<S>(self.output.add(start + vector * self.vector_stride), value);
                }
            }
        }
    }

    /// For any function, and for tiles that the output has no room for.
    ///
    /// # Safety
    /// As for `run_with`, and each row of `sums` is a row of the output, from `first` on.
    #[inline(always)]
    unsafe fn finish_from_memory<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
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
                    sums[vector] = simd.add_f32s(sums[vector], crate::simd::load_some(simd, addend));
                }
            }
        }
        with_function!(simd, self.function, |apply| for (row, sums) in sums.iter().enumerate() {
            let start = self.output_rows.start(first + row);
            for vector in 0..VECTORS {
                let offset = start + vector * self.vector_stride;
                // SAFETY: these floats are in one of the output's rows, which nothing else uses.
                let output = unsafe { slice::from_raw_parts_mut(self.output.add(offset), lanes_of(vector)) };
                crate::simd::store_some(simd, output, apply(sums[vector]));
            }
        });
    }
}

/// Where prefetching has got to, and how far it moves with each turn of the innermost loop.
#[derive(Clone, Copy)]
struct Upcoming {
    next: *const f32,
    stride: usize,
}

/// # Safety
/// Each row of `left` is readable at `along`, and `right` for the tile's width.
#[inline(always)]
unsafe fn add_products<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    step: M,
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

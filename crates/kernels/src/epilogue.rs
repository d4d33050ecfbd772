//! What is done to a convolution's outputs while they are still in registers.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use pulp::Simd;

use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::simd::{load, store};

/// Bias, residual and ReLU, applied in that order.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// One value for each output channel.
    pub bias: Option<&'a [f32]>,
    /// One value for each output.
    pub residual: Option<&'a [f32]>,
    pub relu: bool,
}

/// An [`Epilogue`] and a task's moments as pointers, at one place in the output. A null one leaves its part out.
#[derive(Clone, Copy, PartialEq)]
pub struct RawEpilogue {
    bias: *const f32,
    residual: *const f32,
    relu: bool,
    sums: *mut f32,
    squares: *mut f32,
}

impl RawEpilogue {
    pub const NOTHING: Self =
        Self { bias: ptr::null(), residual: ptr::null(), relu: false, sums: ptr::null_mut(), squares: ptr::null_mut() };

    /// The same for the output that is `offset` floats further on, and `channels` channels higher.
    #[inline(always)]
    pub fn advanced(self, offset: usize, channels: usize) -> Self {
        #[inline(always)]
        fn advance(pointer: *const f32, by: usize) -> *const f32 {
            if pointer.is_null() { pointer } else { pointer.wrapping_add(by) }
        }
        Self {
            bias: advance(self.bias, channels),
            residual: advance(self.residual, offset),
            relu: self.relu,
            sums: advance(self.sums, channels).cast_mut(),
            squares: advance(self.squares, channels).cast_mut(),
        }
    }

    /// For prefetching.
    #[inline(always)]
    pub fn residual(&self) -> *const f32 {
        self.residual
    }
}

/// One task's view of a convolution's whole `[pixel, channel]` output, with an epilogue that covers all of it.
pub struct TaskOutput<'a> {
    matrix: &'a SharedMatrix<'a>,
    epilogue: RawEpilogue,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> TaskOutput<'a> {
    /// `moments` is empty, or gathers each channel's sum and then each channel's sum of squares.
    /// [`WriteMode::Add`] takes the output's old values as the residual, so each must be written only once.
    pub fn new(matrix: &'a SharedMatrix<'a>, epilogue: Epilogue<'a>, mode: WriteMode, moments: &'a mut [f32]) -> Self {
        let channels = matrix.columns();
        let mut raw = RawEpilogue { relu: epilogue.relu, ..RawEpilogue::NOTHING };
        if let Some(bias) = epilogue.bias {
            assert_eq!(bias.len(), channels, "the bias has the wrong length");
            raw.bias = bias.as_ptr();
        }
        if let Some(residual) = epilogue.residual {
            assert_eq!(residual.len(), matrix.rows() * channels, "the residual has the wrong length");
            assert_eq!(mode, WriteMode::Replace, "there is room for only one residual");
            raw.residual = residual.as_ptr();
        }
        if mode == WriteMode::Add {
            raw.residual = matrix.start();
        }
        if !moments.is_empty() {
            assert_eq!(moments.len(), 2 * channels, "the moments have the wrong length");
            let (sums, squares) = moments.split_at_mut(channels);
            raw.sums = sums.as_mut_ptr();
            raw.squares = squares.as_mut_ptr();
        }
        Self { matrix, epilogue: raw, borrow: PhantomData }
    }

    pub fn matrix(&self) -> &SharedMatrix<'a> {
        self.matrix
    }

    pub fn epilogue(&self) -> RawEpilogue {
        self.epilogue
    }

    /// Panics unless the block is inside the output.
    ///
    /// # Safety
    /// No other task uses these channels of these pixels.
    pub unsafe fn block(&mut self, pixels: Range<usize>, channels: Range<usize>) -> OutputBlock<'_> {
        let epilogue = self.epilogue.advanced(pixels.start * self.matrix.columns() + channels.start, channels.start);
        // SAFETY: the caller's promise. This task has one block at a time, since `self` is borrowed mutably.
        let matrix = unsafe { self.matrix.block(pixels, channels) };
        OutputBlock { matrix, epilogue }
    }
}

/// Some channels of some pixels that one task alone writes, with an epilogue that covers them.
pub struct OutputBlock<'a> {
    matrix: MatrixMut<'a>,
    epilogue: RawEpilogue,
}

impl<'a> OutputBlock<'a> {
    pub fn matrix(&self) -> &MatrixMut<'a> {
        &self.matrix
    }

    pub fn epilogue(&self) -> &RawEpilogue {
        &self.epilogue
    }

    /// Writes `values` through the epilogue one float at a time, for channels that do not fill whole vectors.
    pub fn write_scalars(self, values: Matrix) {
        let Self { matrix, epilogue } = self;
        assert!(values.rows() == matrix.rows() && values.columns() == matrix.columns(), "the sizes differ");
        let scalar = pulp::Scalar::new();
        for channel in 0..matrix.columns() {
            // SAFETY: the epilogue covers each channel of the block, and its moments are this task's.
            let mut writer =
                unsafe { Writer::new(scalar, epilogue.advanced(channel, channel), matrix.start().add(channel)) };
            for row in 0..matrix.rows() {
                // SAFETY: the float is in the block.
                unsafe { writer.write(row * matrix.stride(), scalar.splat_f32s(values.row(row)[channel])) };
            }
            writer.close();
        }
    }
}

/// Applies the epilogue to one vector of channels of several pixels, and stores them.
pub struct Writer<S: Simd> {
    simd: S,
    epilogue: RawEpilogue,
    output: *mut f32,
    bias: S::f32s,
    floor: S::f32s,
    sum: S::f32s,
    square: S::f32s,
}

impl<S: Simd> Writer<S> {
    /// # Safety
    /// While the writer lives, the epilogue's bias and moments are null or valid for a whole vector,
    /// and no other thread uses the moments.
    #[inline(always)]
    pub unsafe fn new(simd: S, epilogue: RawEpilogue, output: *mut f32) -> Self {
        let zero = simd.splat_f32s(0.0);
        // SAFETY: the caller's promise.
        let bias = if epilogue.bias.is_null() { zero } else { unsafe { load::<S>(epilogue.bias) } };
        let floor = if epilogue.relu { zero } else { simd.splat_f32s(f32::NEG_INFINITY) };
        Self { simd, epilogue, output, bias, floor, sum: zero, square: zero }
    }

    /// # Safety
    /// The output, and the residual if there is one, have a whole vector at `offset`.
    /// No other thread uses that vector of the output.
    #[inline(always)]
    pub unsafe fn write(&mut self, offset: usize, value: S::f32s) {
        let simd = self.simd;
        let mut value = simd.add_f32s(value, self.bias);
        if !self.epilogue.residual.is_null() {
            // SAFETY: the caller's promise.
            value = simd.add_f32s(value, unsafe { load::<S>(self.epilogue.residual.add(offset)) });
        }
        // Not `max`, which would hide a NaN.
        value = simd.select_f32s(simd.less_than_f32s(value, self.floor), self.floor, value);
        self.sum = simd.add_f32s(self.sum, value);
        self.square = simd.mul_add_e_f32s(value, value, self.square);
        // SAFETY: the caller's promise.
        unsafe { store::<S>(self.output.add(offset), value) }
    }

    /// Adds what was written to the moments.
    #[inline(always)]
    pub fn close(self) {
        let RawEpilogue { sums, squares, .. } = self.epilogue;
        if !sums.is_null() {
            // SAFETY: promised to `new`. The two pointers are null together.
            unsafe {
                store::<S>(sums, self.simd.add_f32s(load::<S>(sums), self.sum));
                store::<S>(squares, self.simd.add_f32s(load::<S>(squares), self.square));
            }
        }
    }
}

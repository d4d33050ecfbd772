//! What is done to the outputs of Winograd's algorithm while they are still in registers.

use std::ptr;

use pulp::Simd;

use crate::matrix::{SharedMatrix, WriteMode};
use crate::simd::{load, store};

/// Bias, residual and ReLU, applied in that order.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Epilogue<'a> {
    /// One value for each output channel.
    pub bias: Option<&'a [f32]>,
    /// One value for each output.
    pub residual: Option<&'a [f32]>,
    pub relu: bool,
}

/// An [`Epilogue`] as pointers, at one place in the output. A null one leaves its part out.
#[derive(Clone, Copy)]
pub struct RawEpilogue {
    bias: *const f32,
    residual: *const f32,
    relu: bool,
}

impl RawEpilogue {
    /// The same for the output that is `offset` floats further on, and `channels` channels higher.
    #[inline(always)]
    pub fn advanced(self, offset: usize, channels: usize) -> Self {
        #[inline(always)]
        fn advance(pointer: *const f32, by: usize) -> *const f32 {
            if pointer.is_null() { pointer } else { pointer.wrapping_add(by) }
        }
        Self { bias: advance(self.bias, channels), residual: advance(self.residual, offset), relu: self.relu }
    }

    pub fn adds(&self) -> bool {
        !self.residual.is_null()
    }

    /// Whether it has a bias or a ReLU.
    pub fn activates(&self) -> bool {
        !self.bias.is_null() || self.relu
    }
}

/// A convolution's whole `[pixel, channel]` output, with an epilogue that covers all of it.
pub struct Destination<'a> {
    matrix: SharedMatrix<'a>,
    epilogue: Epilogue<'a>,
    mode: WriteMode,
}

impl<'a> Destination<'a> {
    /// [`WriteMode::Add`] takes the output's old values as the residual, so each must be written only once.
    pub fn new(matrix: SharedMatrix<'a>, epilogue: Epilogue<'a>, mode: WriteMode) -> Self {
        if let Some(bias) = epilogue.bias {
            assert_eq!(bias.len(), matrix.columns(), "the bias has the wrong length");
        }
        if let Some(residual) = epilogue.residual {
            assert_eq!(residual.len(), matrix.rows() * matrix.columns(), "the residual has the wrong length");
            assert_eq!(mode, WriteMode::Replace, "there is room for only one residual");
        }
        Self { matrix, epilogue, mode }
    }

    pub fn matrix(&self) -> &SharedMatrix<'a> {
        &self.matrix
    }

    pub fn epilogue(&self) -> RawEpilogue {
        let Epilogue { bias, residual, relu } = self.epilogue;
        let pointer = |values: Option<&[f32]>| values.map_or(ptr::null(), <[f32]>::as_ptr);
        let residual = if self.mode == WriteMode::Add { self.matrix.start() } else { pointer(residual) };
        RawEpilogue { bias: pointer(bias), residual, relu }
    }
}

/// Applies the epilogue to one vector of channels of several pixels, and stores them. `ADDS` and `ACTIVATES` say
/// which parts to apply.
pub struct Writer<S: Simd, const ADDS: bool, const ACTIVATES: bool> {
    simd: S,
    residual: *const f32,
    output: *mut f32,
    bias: S::f32s,
    floor: S::f32s,
}

impl<S: Simd, const ADDS: bool, const ACTIVATES: bool> Writer<S, ADDS, ACTIVATES> {
    /// # Safety
    /// The epilogue's bias is null or valid for a whole vector.
    #[inline(always)]
    pub unsafe fn new(simd: S, epilogue: RawEpilogue, output: *mut f32) -> Self {
        let zero = simd.splat_f32s(0.0);
        // SAFETY: the caller's promise.
        let bias = if epilogue.bias.is_null() { zero } else { unsafe { load::<S>(epilogue.bias) } };
        let floor = if epilogue.relu { zero } else { simd.splat_f32s(f32::NEG_INFINITY) };
        Self { simd, residual: epilogue.residual, output, bias, floor }
    }

    /// # Safety
    /// The output, and with `ADDS` the residual, have a whole vector at `offset`.
    /// No other thread uses that vector of the output.
    #[inline(always)]
    pub unsafe fn write(&self, offset: usize, mut value: S::f32s) {
        let simd = self.simd;
        if ACTIVATES {
            value = simd.add_f32s(value, self.bias);
        }
        if ADDS {
            // SAFETY: the caller's promise.
            value = simd.add_f32s(value, unsafe { load::<S>(self.residual.add(offset)) });
        }
        if ACTIVATES {
            // Not `max`, which would hide a NaN.
            value = simd.select_f32s(simd.less_than_f32s(value, self.floor), self.floor, value);
        }
        // SAFETY: the caller's promise.
        unsafe { store::<S>(self.output.add(offset), value) }
    }
}

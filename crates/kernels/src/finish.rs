//! What is done to a convolution's outputs while they are still in registers.

use std::ptr;

use pulp::Simd;

use super::simd::{load, store};

/// Bias, residual and ReLU, applied in that order.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
    /// Takes the output's old values as the residual. Only for Winograd's algorithm, which writes each once.
    pub(super) accumulate: bool,
    pub relu: bool,
}

impl<'a> Epilogue<'a> {
    pub fn new(bias: &'a [f32], residual: Option<&'a [f32]>, relu: bool) -> Self {
        Self { bias: Some(bias), residual, accumulate: false, relu }
    }
}

/// An [`Epilogue`] for one task, as pointers; a null one leaves its part out.
#[derive(Clone, Copy, PartialEq)]
pub struct Finish {
    bias: *const f32,
    pub residual: *const f32,
    relu: bool,
    sums: *mut f32,
    squares: *mut f32,
}

impl Finish {
    pub const NOTHING: Self =
        Self { bias: ptr::null(), residual: ptr::null(), relu: false, sums: ptr::null_mut(), squares: ptr::null_mut() };

    /// `moments` is empty, or gathers each channel's sum and then each channel's sum of squares.
    pub fn new(epilogue: &Epilogue, output: *const f32, moments: &mut [f32]) -> Self {
        let mut finish = Self { relu: epilogue.relu, ..Self::NOTHING };
        finish.bias = epilogue.bias.map_or(ptr::null(), <[f32]>::as_ptr);
        finish.residual =
            if epilogue.accumulate { output } else { epilogue.residual.map_or(ptr::null(), <[f32]>::as_ptr) };
        if !moments.is_empty() {
            let (sums, squares) = moments.split_at_mut(moments.len() / 2);
            (finish.sums, finish.squares) = (sums.as_mut_ptr(), squares.as_mut_ptr());
        }
        finish
    }

    /// The same for an output that starts `offset` floats further on, at `channel`.
    #[inline(always)]
    pub fn at(self, offset: usize, channel: usize) -> Self {
        #[inline(always)]
        fn moved(pointer: *const f32, by: usize) -> *const f32 {
            if pointer.is_null() { pointer } else { pointer.wrapping_add(by) }
        }
        Self {
            bias: moved(self.bias, channel),
            residual: moved(self.residual, offset),
            relu: self.relu,
            sums: moved(self.sums, channel).cast_mut(),
            squares: moved(self.squares, channel).cast_mut(),
        }
    }
}

/// Finishes and stores several pixels' worth of one vector of channels.
pub struct Writer<S: Simd> {
    simd: S,
    finish: Finish,
    output: *mut f32,
    bias: S::f32s,
    floor: S::f32s,
    sum: S::f32s,
    square: S::f32s,
}

impl<S: Simd> Writer<S> {
    /// # Safety
    /// `finish` must reach a whole vector of channels, at `output` and at each offset written;
    /// no other thread may use those outputs or the moments.
    #[inline(always)]
    pub unsafe fn new(simd: S, finish: Finish, output: *mut f32) -> Self {
        let zero = simd.splat_f32s(0.0);
        // SAFETY: the caller's promise.
        let bias = if finish.bias.is_null() { zero } else { unsafe { load::<S>(finish.bias) } };
        let floor = if finish.relu { zero } else { simd.splat_f32s(f32::NEG_INFINITY) };
        Self { simd, finish, output, bias, floor, sum: zero, square: zero }
    }

    #[inline(always)]
    pub fn write(&mut self, offset: usize, value: S::f32s) {
        let simd = self.simd;
        let mut value = simd.add_f32s(value, self.bias);
        if !self.finish.residual.is_null() {
            // SAFETY: promised to `new`.
            value = simd.add_f32s(value, unsafe { load::<S>(self.finish.residual.add(offset)) });
        }
        // Not `max`, which would hide a NaN.
        value = simd.select_f32s(simd.less_than_f32s(value, self.floor), self.floor, value);
        self.sum = simd.add_f32s(self.sum, value);
        self.square = simd.mul_add_e_f32s(value, value, self.square);
        // SAFETY: promised to `new`.
        unsafe { store::<S>(self.output.add(offset), value) }
    }

    #[inline(always)]
    pub fn close(self) {
        let Finish { sums, squares, .. } = self.finish;
        if !sums.is_null() {
            // SAFETY: promised to `new`.
            unsafe {
                store::<S>(sums, self.simd.add_f32s(load::<S>(sums), self.sum));
                store::<S>(squares, self.simd.add_f32s(load::<S>(squares), self.square));
            }
        }
    }
}

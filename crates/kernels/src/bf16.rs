//! Products in bfloat16. Two neighbouring numbers share the bits of one float, so a matrix has half the columns
//! and is otherwise laid out as before. Sums stay in f32.

use std::sync::LazyLock;

use pulp::Simd;

use crate::buffer::Buffer;
use crate::matrix::Matrix;

/// What the operands of a layer's products are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    /// Emulated, slowly, where the CPU lacks the instructions.
    Bf16,
}

impl Precision {
    /// How many numbers share one float's bits.
    pub(crate) fn packing(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
        }
    }
}

/// The instruction set, if it has AVX512-BF16's dot product.
#[cfg(target_arch = "x86_64")]
pub(crate) fn native() -> Option<pulp::x86::V4> {
    match *crate::simd::ARCH {
        pulp::Arch::V4(token) if is_x86_feature_detected!("avx512bf16") => Some(token),
        _ => None,
    }
}

/// Whether the CPU multiplies in bf16, or `DAWNWATCH_SIMD=emulated-bf16` asks to act as if it did.
pub fn has_bf16() -> bool {
    static IS_EMULATED: LazyLock<bool> =
        LazyLock::new(|| std::env::var("DAWNWATCH_SIMD").is_ok_and(|value| value == "emulated-bf16"));
    #[cfg(target_arch = "x86_64")]
    if native().is_some() {
        return true;
    }
    *IS_EMULATED
}

/// Both rounded to the nearest, with ties to even.
#[inline(always)]
pub fn pair(first: f32, second: f32) -> f32 {
    #[inline(always)]
    fn rounded(value: f32) -> u32 {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
    }
    f32::from_bits(rounded(first) | rounded(second) << 16)
}

/// A dense matrix in which every two columns are one. An odd last one is paired with zeros.
pub fn paired_columns(matrix: Matrix) -> Buffer {
    let width = matrix.columns().div_ceil(2);
    let mut pairs = Buffer::new(matrix.rows() * width);
    vectorized!(|_| for (row, targets) in pairs.chunks_mut(width).enumerate() {
        let (whole, rest) = matrix.row(row).as_chunks();
        for (target, &[first, second]) in targets.iter_mut().zip(whole) {
            *target = pair(first, second);
        }
        if let [last] = *rest {
            targets[width - 1] = pair(last, 0.0);
        }
    });
    pairs
}

/// The same for every two rows, into `target`.
pub fn pair_rows(matrix: Matrix, target: &mut [f32]) {
    assert_eq!(target.len(), matrix.rows().div_ceil(2) * matrix.columns(), "the target has the wrong length");
    vectorized!(|_| for (index, targets) in target.chunks_mut(matrix.columns()).enumerate() {
        let firsts = targets.iter_mut().zip(matrix.row(2 * index));
        if 2 * index + 1 < matrix.rows() {
            for ((target, &first), &second) in firsts.zip(matrix.row(2 * index + 1)) {
                *target = pair(first, second);
            }
        } else {
            for (target, &first) in firsts {
                *target = pair(first, 0.0);
            }
        }
    });
}

pub fn paired_rows(matrix: Matrix) -> Buffer {
    let mut pairs = Buffer::new(matrix.rows().div_ceil(2) * matrix.columns());
    pair_rows(matrix, &mut pairs);
    pairs
}

/// One step of a product's sums.
pub trait MultiplyAdd<S: Simd>: Copy {
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s;
}

#[derive(Clone, Copy)]
pub struct Floats;

impl<S: Simd> MultiplyAdd<S> for Floats {
    #[inline(always)]
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(left, right, sum)
    }
}

/// What the instruction does, in the same order. Only subnormal numbers differ, which it takes as zero.
#[derive(Clone, Copy)]
pub struct EmulatedPairs;

impl<S: Simd> MultiplyAdd<S> for EmulatedPairs {
    #[inline(always)]
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s {
        #[inline(always)]
        fn halves<S: Simd>(simd: S, pairs: S::f32s) -> [S::f32s; 2] {
            let bits = simd.transmute_u32s_f32s(pairs);
            let first = simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(16));
            let second = simd.and_u32s(bits, simd.splat_u32s(0xffff_0000));
            [simd.transmute_f32s_u32s(first), simd.transmute_f32s_u32s(second)]
        }
        let left = halves(simd, left);
        let right = halves(simd, right);
        simd.mul_add_e_f32s(left[0], right[0], simd.mul_add_e_f32s(left[1], right[1], sum))
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct NativePairs(());

#[cfg(target_arch = "x86_64")]
impl NativePairs {
    /// # Safety
    /// The CPU has AVX512-BF16.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

#[cfg(target_arch = "x86_64")]
impl MultiplyAdd<pulp::x86::V4> for NativePairs {
    #[inline(always)]
    fn multiply_add(
        self,
        _: pulp::x86::V4,
        left: pulp::f32x16,
        right: pulp::f32x16,
        sum: pulp::f32x16,
    ) -> pulp::f32x16 {
        use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps};
        use std::mem::transmute;

        use pulp::f32x16;
        // SAFETY: `self` shows that the CPU has the instruction. All these types are any 512 bits.
        unsafe {
            let left = transmute::<f32x16, __m512bh>(left);
            let right = transmute::<f32x16, __m512bh>(right);
            transmute::<__m512, f32x16>(_mm512_dpbf16_ps(transmute::<f32x16, __m512>(sum), left, right))
        }
    }
}

//! Products in bfloat16. Two neighbouring numbers share the bits of one float, so a matrix has half the columns
//! and is otherwise laid out as before. Sums stay in f32.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    __m512, __m512bh, _mm512_cvtne2ps_pbh, _mm512_cvtneps_pbh, _mm512_dpbf16_ps, _mm512_permutexvar_epi16,
};
#[cfg(target_arch = "x86_64")]
use std::mem::transmute;
use std::sync::LazyLock;

use pulp::Simd;

use crate::arena::LINE;
use crate::buffer::Buffer;
use crate::matrix::{Matrix, MatrixMut};

/// Evaluates `$body` with `$rounding` bound to the CPU's own rounding, or else to the emulation.
macro_rules! with_rounding {
    (|$rounding:ident| $body:expr) => {
        'done: {
            #[cfg(target_arch = "x86_64")]
            if native().is_some() {
                let body = crate::simd::once(
                    #[inline(always)]
                    || {
                        // SAFETY: the CPU has AVX512-BF16.
                        let $rounding = unsafe { NativePairs::new() };
                        $body
                    },
                );
                // SAFETY: the CPU has these instructions.
                unsafe { with_native_instructions(body) };
                break 'done;
            }
            let $rounding = EmulatedPairs;
            vectorized!(|_| $body)
        }
    };
}

/// # Safety
/// The CPU has AVX512-BF16.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,bmi1,bmi2")]
unsafe fn with_native_instructions(work: impl FnOnce()) {
    work()
}

/// What the operands of a layer's products are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    /// Emulated, slowly, where the CPU lacks the instructions.
    Bf16,
}

impl Precision {
    /// bf16 on AMD's CPUs that have it. On some Xeons it is slower than f32.
    pub fn fastest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if native().is_some() && std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" {
            return Self::Bf16;
        }
        Self::F32
    }

    /// How many numbers share one float's bits.
    pub(crate) fn packing(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
        }
    }

    /// The floats that hold this many numbers.
    #[inline(always)]
    pub(crate) fn packed(self, numbers: usize) -> usize {
        numbers.div_ceil(self.packing())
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
fn pair(first: f32, second: f32) -> f32 {
    #[inline(always)]
    fn rounded(value: f32) -> u32 {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
    }
    f32::from_bits(rounded(first) | rounded(second) << 16)
}

/// A dense matrix in which every two columns are one. An odd last one is paired with zeros.
pub fn paired_columns(matrix: Matrix) -> Buffer {
    let mut pairs = Buffer::new(matrix.rows() * matrix.columns().div_ceil(2));
    pair_columns(matrix, &mut pairs);
    pairs
}

/// The same at the start of `pairs`.
pub fn pair_columns(matrix: Matrix, pairs: &mut [f32]) {
    let width = matrix.columns().div_ceil(2);
    let pairs = &mut pairs[..matrix.rows() * width];
    with_rounding!(|rounding| for (row, targets) in pairs.chunks_mut(width).enumerate() {
        let (whole, rest) = matrix.row(row).as_chunks::<{ 2 * LINE }>();
        let (lines, last_targets) = targets.split_at_mut(whole.len() * LINE);
        for (line, values) in lines.as_chunks_mut().0.iter_mut().zip(whole) {
            *line = rounding.neighbours(values);
        }
        for (target, values) in last_targets.iter_mut().zip(rest.chunks(2)) {
            *target = pair(values[0], values.get(1).copied().unwrap_or(0.0));
        }
    });
}

/// The same for every two rows, into `target`.
pub fn pair_rows(matrix: Matrix, mut target: MatrixMut) {
    let is_as_large = target.rows() == matrix.rows().div_ceil(2) && target.columns() == matrix.columns();
    assert!(is_as_large, "the target has the wrong size");
    with_rounding!(|rounding| for index in 0..matrix.rows() / 2 {
        let (lines, last_targets) = target.row_mut(index).as_chunks_mut();
        let (firsts, last_firsts) = matrix.row(2 * index).as_chunks();
        let (seconds, last_seconds) = matrix.row(2 * index + 1).as_chunks();
        for ((line, firsts), seconds) in lines.iter_mut().zip(firsts).zip(seconds) {
            *line = rounding.interleaved(firsts, seconds);
        }
        for ((target, &first), &second) in last_targets.iter_mut().zip(last_firsts).zip(last_seconds) {
            *target = pair(first, second);
        }
    });
    if matrix.rows() % 2 == 1 {
        let last = matrix.rows() - 1;
        vectorized!(|_| for (target, &first) in target.row_mut(last / 2).iter_mut().zip(matrix.row(last)) {
            *target = pair(first, 0.0);
        });
    }
}

/// Makes a cache line of pairs.
trait Rounding: Copy {
    fn neighbours(self, values: &[f32; 2 * LINE]) -> [f32; LINE];
    fn interleaved(self, firsts: &[f32; LINE], seconds: &[f32; LINE]) -> [f32; LINE];
}

impl Rounding for EmulatedPairs {
    #[inline(always)]
    fn neighbours(self, values: &[f32; 2 * LINE]) -> [f32; LINE] {
        std::array::from_fn(|index| pair(values[2 * index], values[2 * index + 1]))
    }

    #[inline(always)]
    fn interleaved(self, firsts: &[f32; LINE], seconds: &[f32; LINE]) -> [f32; LINE] {
        std::array::from_fn(|index| pair(firsts[index], seconds[index]))
    }
}

#[cfg(target_arch = "x86_64")]
impl Rounding for NativePairs {
    #[inline(always)]
    fn neighbours(self, values: &[f32; 2 * LINE]) -> [f32; LINE] {
        let [low, high] = bytemuck::cast(*values);
        // SAFETY: `self` shows that the CPU has the instruction. Both types are any 512 bits.
        unsafe { transmute(_mm512_cvtne2ps_pbh(high, low)) }
    }

    #[inline(always)]
    fn interleaved(self, firsts: &[f32; LINE], seconds: &[f32; LINE]) -> [f32; LINE] {
        const ORDER: [[u16; 2]; LINE] = {
            let mut order = [[0; 2]; LINE];
            let mut index = 0;
            while index < LINE {
                order[index] = [index as u16, (LINE + index) as u16];
                index += 1;
            }
            order
        };
        let rounded = self.neighbours(&bytemuck::cast([*firsts, *seconds]));
        // SAFETY: `self` shows that the CPU has AVX-512.
        bytemuck::cast(unsafe { _mm512_permutexvar_epi16(bytemuck::cast(ORDER), bytemuck::cast(rounded)) })
    }
}

/// One step of a product's sums.
pub trait MultiplyAdd<S: Simd>: Copy {
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s;

    /// Whether its operands are in bf16.
    const IS_PAIRED: bool = true;

    /// # Safety
    /// `to` is writable for a bf16 number from each lane, and no other thread uses those.
    #[inline(always)]
    unsafe fn store_rounded(self, to: *mut u16, vector: S::f32s) {
        for (lane, &value) in bytemuck::cast_slice(&[vector]).iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { to.add(lane).write(pair(value, 0.0).to_bits() as u16) }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Floats;

impl<S: Simd> MultiplyAdd<S> for Floats {
    const IS_PAIRED: bool = false;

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
    unsafe fn store_rounded(self, to: *mut u16, vector: pulp::f32x16) {
        // SAFETY: `self` shows that the CPU has the instruction, and the caller promises room for its 256 bits.
        unsafe { to.cast::<std::arch::x86_64::__m256bh>().write_unaligned(_mm512_cvtneps_pbh(bytemuck::cast(vector))) }
    }

    #[inline(always)]
    fn multiply_add(
        self,
        _: pulp::x86::V4,
        left: pulp::f32x16,
        right: pulp::f32x16,
        sum: pulp::f32x16,
    ) -> pulp::f32x16 {
        use pulp::f32x16;
        // SAFETY: `self` shows that the CPU has the instruction. All these types are any 512 bits.
        unsafe {
            let left = transmute::<f32x16, __m512bh>(left);
            let right = transmute::<f32x16, __m512bh>(right);
            transmute::<__m512, f32x16>(_mm512_dpbf16_ps(transmute::<f32x16, __m512>(sum), left, right))
        }
    }
}

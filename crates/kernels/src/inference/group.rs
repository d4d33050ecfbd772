//! Arithmetic on several vectors, one operation for all of them at a time.
//!
//! An activation is a long chain of operations that each wait for the one before. A core looks only a few such chains
//! ahead, so it idles unless they are interleaved.

use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

#[derive(Clone, Copy)]
pub struct Group<S: Simd, const N: usize> {
    pub simd: S,
    pub vectors: [S::f32s; N],
}

/// A group like `$like`, whose vector at each `$index` is `$value`.
macro_rules! each {
    ($like:expr, |$simd:ident, $index:ident| $value:expr) => {{
        let Group { simd: $simd, mut vectors } = $like;
        unrolled!(for $index in 0..N {
            vectors[$index] = $value;
        });
        Group { simd: $simd, vectors }
    }};
}

impl<S: Simd, const N: usize> Group<S, N> {
    /// Whether `max` and `min` give their second operand if that is a NaN, as x86's instructions do.
    const MAX_KEEPS_NAN: bool = cfg!(target_arch = "x86_64") && !S::IS_SCALAR;

    #[inline(always)]
    pub fn new(simd: S, vectors: [S::f32s; N]) -> Self {
        Self { simd, vectors }
    }

    /// A group of this size with `number` in every lane.
    #[inline(always)]
    pub fn all(self, number: f32) -> Self {
        Self::new(self.simd, [self.simd.splat_f32s(number); N])
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        each!(self, |simd, at| simd.mul_add_e_f32s(self.vectors[at], factor.vectors[at], term.vectors[at]))
    }

    /// The coefficients begin with the constant.
    #[inline(always)]
    pub fn polynomial<const TERMS: usize>(self, coefficients: [f32; TERMS]) -> Self {
        let mut sum = self.all(coefficients[TERMS - 1]);
        unrolled!(for done in 0..TERMS {
            if done > 0 {
                sum = sum.mul_add(self, self.all(coefficients[TERMS - 1 - done]));
            }
        });
        sum
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        each!(self, |simd, at| simd.abs_f32s(self.vectors[at]))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        each!(self, |simd, at| simd.sqrt_f32s(self.vectors[at]))
    }

    /// `less` where this is less than `limit`, and otherwise `other`, which a NaN gets too.
    #[inline(always)]
    pub fn where_less(self, limit: Self, less: Self, other: Self) -> Self {
        each!(self, |simd, at| {
            simd.select_f32s(
                simd.less_than_f32s(self.vectors[at], limit.vectors[at]),
                less.vectors[at],
                other.vectors[at],
            )
        })
    }

    /// A NaN stays one.
    #[inline(always)]
    pub fn at_least(self, low: f32) -> Self {
        let low = self.all(low);
        if Self::MAX_KEEPS_NAN {
            return each!(self, |simd, at| simd.max_f32s(low.vectors[at], self.vectors[at]));
        }
        self.where_less(low, low, self)
    }

    /// Likewise.
    #[inline(always)]
    pub fn at_most(self, high: f32) -> Self {
        let high = self.all(high);
        if Self::MAX_KEEPS_NAN {
            return each!(self, |simd, at| simd.min_f32s(high.vectors[at], self.vectors[at]));
        }
        high.where_less(self, high, self)
    }

    /// The bits moved up by `places`.
    #[inline(always)]
    pub fn shifted_left(self, places: u32) -> Self {
        each!(self, |simd, at| {
            let bits = simd.transmute_u32s_f32s(self.vectors[at]);
            simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(places)))
        })
    }

    /// Both rounded to bf16, and in one float. It may lose a NaN, so the caller must keep that in another way.
    #[inline(always)]
    pub fn paired_with(self, second: Self) -> Self {
        each!(self, |simd, at| {
            let half = simd.splat_u32s(0x8000);
            let low = simd.add_u32s(simd.transmute_u32s_f32s(self.vectors[at]), half);
            let high = simd.add_u32s(simd.transmute_u32s_f32s(second.vectors[at]), half);
            let low = simd.wrapping_dyn_shr_u32s(low, simd.splat_u32s(16));
            simd.transmute_f32s_u32s(simd.or_u32s(low, simd.and_u32s(high, simd.splat_u32s(0xffff_0000))))
        })
    }

    #[inline(always)]
    pub fn each_lane(mut self, function: impl Fn(f32) -> f32) -> Self {
        for lane in bytemuck::cast_slice_mut::<_, f32>(&mut self.vectors) {
            *lane = function(*lane);
        }
        self
    }
}

/// An operator between two groups, and between a group and a number.
macro_rules! operator {
    ($name:ident, $method:ident, $instruction:ident) => {
        impl<S: Simd, const N: usize> $name for Group<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(self, |simd, at| simd.$instruction(self.vectors[at], other.vectors[at]))
            }
        }

        impl<S: Simd, const N: usize> $name<f32> for Group<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, number: f32) -> Self {
                self.$method(self.all(number))
            }
        }
    };
}

operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

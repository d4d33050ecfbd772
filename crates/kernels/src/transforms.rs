//! Winograd's transforms for 3×3 kernels (Lavin and Gray, 2015), on vectors of channels.
//!
//! `M` is the side of an output tile, from 2 to 4; an input tile's side is `M + 2`. Lines
//! always have room for six values, and smaller ones leave the rest unused.

use std::marker::PhantomData;

use pulp::Simd;

pub type Line<S> = [<S as Simd>::f32s; 6];

/// F(4×4) evaluates at 0, infinity and these, with both signs. They round several times less than
/// the textbook's 1 and 2.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;
const NEAR2: f32 = NEAR * NEAR;
const FAR2: f32 = FAR * FAR;
/// Lagrange's weights at those points.
const AT_ZERO: f32 = 1.0 / (NEAR2 * FAR2);
const AT_NEAR: f32 = 0.5 / (NEAR2 * (NEAR2 - FAR2));
const AT_FAR: f32 = 0.5 / (FAR2 * (FAR2 - NEAR2));

/// A linear map from a line of `FROM` values to one of `TO`.
pub trait Transform {
    const FROM: usize;
    const TO: usize;

    fn line<S: Simd>(simd: S, values: Line<S>) -> Line<S>;
}

/// Where a tile comes from, a column at a time.
pub trait Columns<S: Simd> {
    /// Column `x` of a tile whose side is `len`, or `None` if it is all padding.
    ///
    /// # Safety
    /// The calls count `x` from zero to below `len`, and the source is readable for a tile of that side, as its type describes.
    unsafe fn column(&mut self, x: usize, len: usize) -> Option<Line<S>>;
}

/// Where a tile goes, a row at a time.
pub trait Rows<S: Simd> {
    /// # Safety
    /// The calls count `y` from zero to below `row.len()`, and the target is writable for a tile of that side, as its type describes.
    unsafe fn write_row(&mut self, y: usize, row: &[S::f32s]);
}

/// The transform along both axes.
///
/// # Safety
/// `from` is readable for a tile of side `T::FROM`, and `to` is writable for one of side `T::TO`.
#[inline(always)]
pub unsafe fn transform_tile<S: Simd, T: Transform>(simd: S, from: &mut impl Columns<S>, to: &mut impl Rows<S>) {
    // Spelt out, because loops of this size are not unrolled and would go through memory.
    macro_rules! each {
        ($index:ident below $len:expr, $body:expr) => {
            each!(@ $index, $len, $body, 0 1 2 3 4 5)
        };
        (@ $index:ident, $len:expr, $body:expr, $($value:literal)*) => {
            [$({ let $index = $value; if $index < $len { Some($body) } else { None } }),*]
        };
    }
    let zeros = [simd.splat_f32s(0.0); 6];
    let columns = each!(x below T::FROM, {
        // SAFETY: the caller's promise, and `x` counts up to `T::FROM`.
        match unsafe { from.column(x, T::FROM) } {
            Some(column) => T::line(simd, column),
            None => zeros,
        }
    });
    each!(y below T::TO, {
        let mut row = zeros;
        for x in 0..T::FROM {
            row[x] = columns[x].unwrap_or(zeros)[y];
        }
        let row = T::line(simd, row);
        // SAFETY: the caller's promise, and `y` counts up to `T::TO`.
        unsafe { to.write_row(y, &row[..T::TO]) };
    });
}

/// `factor · value + addend`.
#[inline(always)]
fn mul_add<S: Simd>(simd: S, factor: f32, value: S::f32s, addend: S::f32s) -> S::f32s {
    simd.mul_add_e_f32s(simd.splat_f32s(factor), value, addend)
}

#[inline(always)]
fn times<S: Simd>(simd: S, factor: f32, value: S::f32s) -> S::f32s {
    simd.mul_f32s(simd.splat_f32s(factor), value)
}

#[inline(always)]
fn sum_and_difference<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> (S::f32s, S::f32s) {
    (simd.add_f32s(a, b), simd.sub_f32s(a, b))
}

/// `even ± point · odd`.
#[inline(always)]
fn at_both_signs<S: Simd>(simd: S, point: f32, even: S::f32s, odd: S::f32s) -> (S::f32s, S::f32s) {
    (mul_add(simd, point, odd, even), simd.negate_mul_add_e_f32s(simd.splat_f32s(point), odd, even))
}

/// Bᵀ: input pixels to the Winograd domain.
pub struct Input<const M: usize>;

impl<const M: usize> Transform for Input<M> {
    const FROM: usize = M + 2;
    const TO: usize = M + 2;

    #[inline(always)]
    fn line<S: Simd>(s: S, d: Line<S>) -> Line<S> {
        if M == 2 {
            let (sum, difference) = sum_and_difference(s, d[2], d[1]);
            return [s.sub_f32s(d[0], d[2]), sum, difference, s.sub_f32s(d[1], d[3]), d[4], d[5]];
        }
        if M == 3 {
            let odd = s.sub_f32s(d[3], d[1]);
            let upper = s.sub_f32s(d[3], d[2]);
            return [
                mul_add(s, 2.0, s.sub_f32s(d[0], d[2]), odd),
                mul_add(s, -2.0, d[1], upper),
                mul_add(s, 2.0, s.sub_f32s(d[1], d[2]), upper),
                odd,
                mul_add(s, -2.0, odd, s.sub_f32s(d[4], d[2])),
                d[5],
            ];
        }
        let near = at_both_signs(s, NEAR, mul_add(s, -FAR2, d[2], d[4]), mul_add(s, -FAR2, d[1], d[3]));
        let far = at_both_signs(s, FAR, mul_add(s, -NEAR2, d[2], d[4]), mul_add(s, -NEAR2, d[1], d[3]));
        let first = mul_add(s, NEAR2 * FAR2, d[0], mul_add(s, -NEAR2 - FAR2, d[2], d[4]));
        let last = mul_add(s, NEAR2 * FAR2, d[1], mul_add(s, -NEAR2 - FAR2, d[3], d[5]));
        [first, near.0, near.1, far.0, far.1, last]
    }
}

/// G: weights to the Winograd domain.
pub struct Weights<const M: usize>;

impl<const M: usize> Transform for Weights<M> {
    const FROM: usize = 3;
    const TO: usize = M + 2;

    #[inline(always)]
    fn line<S: Simd>(s: S, g: Line<S>) -> Line<S> {
        let (sum, difference) = sum_and_difference(s, s.add_f32s(g[0], g[2]), g[1]);
        if M == 2 {
            return [g[0], times(s, 0.5, sum), times(s, 0.5, difference), g[2], g[4], g[5]];
        }
        if M == 3 {
            let far = mul_add(s, 1.0 / 6.0, g[0], mul_add(s, 1.0 / 3.0, g[1], times(s, 2.0 / 3.0, g[2])));
            return [times(s, 0.5, g[0]), times(s, -0.5, sum), times(s, -1.0 / 6.0, difference), far, g[2], g[5]];
        }
        let near = at_both_signs(s, NEAR * AT_NEAR, times(s, AT_NEAR, mul_add(s, NEAR2, g[2], g[0])), g[1]);
        let far = at_both_signs(s, FAR * AT_FAR, times(s, AT_FAR, mul_add(s, FAR2, g[2], g[0])), g[1]);
        [times(s, AT_ZERO, g[0]), near.0, near.1, far.0, far.1, g[2]]
    }
}

/// Aᵀ: products back to output pixels.
pub struct Output<const M: usize>;

impl<const M: usize> Transform for Output<M> {
    const FROM: usize = M + 2;
    const TO: usize = M;

    #[inline(always)]
    fn line<S: Simd>(s: S, m: Line<S>) -> Line<S> {
        let (sum, difference) = sum_and_difference(s, m[1], m[2]);
        if M == 2 {
            return [s.add_f32s(m[0], sum), s.sub_f32s(difference, m[3]), m[2], m[3], m[4], m[5]];
        }
        if M == 3 {
            let first = s.add_f32s(s.add_f32s(m[0], sum), m[3]);
            let last = s.add_f32s(mul_add(s, 4.0, m[3], sum), m[4]);
            return [first, mul_add(s, 2.0, m[3], difference), last, m[3], m[4], m[5]];
        }
        let (far_sum, far_difference) = sum_and_difference(s, m[3], m[4]);
        [
            s.add_f32s(s.add_f32s(m[0], sum), far_sum),
            mul_add(s, FAR, far_difference, times(s, NEAR, difference)),
            mul_add(s, FAR2, far_sum, times(s, NEAR2, sum)),
            mul_add(s, FAR * FAR2, far_difference, mul_add(s, NEAR * NEAR2, difference, m[5])),
            m[4],
            m[5],
        ]
    }
}

/// A: the gradient of [`Output`].
pub struct OutputGradient<const M: usize>;

impl<const M: usize> Transform for OutputGradient<M> {
    const FROM: usize = M;
    const TO: usize = M + 2;

    #[inline(always)]
    fn line<S: Simd>(s: S, y: Line<S>) -> Line<S> {
        if M == 2 {
            let (sum, difference) = sum_and_difference(s, y[0], y[1]);
            return [y[0], sum, difference, times(s, -1.0, y[1]), y[4], y[5]];
        }
        if M == 3 {
            let (sum, difference) = sum_and_difference(s, s.add_f32s(y[0], y[2]), y[1]);
            return [y[0], sum, difference, mul_add(s, 4.0, y[2], mul_add(s, 2.0, y[1], y[0])), y[2], y[5]];
        }
        let near = at_both_signs(s, NEAR, mul_add(s, NEAR2, y[2], y[0]), mul_add(s, NEAR2, y[3], y[1]));
        let far = at_both_signs(s, FAR, mul_add(s, FAR2, y[2], y[0]), mul_add(s, FAR2, y[3], y[1]));
        [y[0], near.0, near.1, far.0, far.1, y[3]]
    }
}

/// Gᵀ: the gradient of [`Weights`].
pub struct WeightsGradient<const M: usize>;

impl<const M: usize> Transform for WeightsGradient<M> {
    const FROM: usize = M + 2;
    const TO: usize = 3;

    #[inline(always)]
    fn line<S: Simd>(s: S, u: Line<S>) -> Line<S> {
        let (sum, difference) = sum_and_difference(s, u[1], u[2]);
        if M == 2 {
            let middle = times(s, 0.5, difference);
            return [mul_add(s, 0.5, sum, u[0]), middle, mul_add(s, 0.5, sum, u[3]), u[3], u[4], u[5]];
        }
        if M == 3 {
            let (even, odd) = sum_and_difference(s, times(s, -0.5, u[1]), times(s, -1.0 / 6.0, u[2]));
            let first = mul_add(s, 0.5, u[0], mul_add(s, 1.0 / 6.0, u[3], even));
            let last = s.add_f32s(mul_add(s, 2.0 / 3.0, u[3], even), u[4]);
            return [first, mul_add(s, 1.0 / 3.0, u[3], odd), last, u[3], u[4], u[5]];
        }
        let (far_sum, far_difference) = sum_and_difference(s, u[3], u[4]);
        [
            mul_add(s, AT_ZERO, u[0], mul_add(s, AT_NEAR, sum, times(s, AT_FAR, far_sum))),
            mul_add(s, NEAR * AT_NEAR, difference, times(s, FAR * AT_FAR, far_difference)),
            mul_add(s, NEAR2 * AT_NEAR, sum, mul_add(s, FAR2 * AT_FAR, far_sum, u[5])),
            u[3],
            u[4],
            u[5],
        ]
    }
}

/// Another transform, with its result in the opposite order.
pub struct Reversed<T>(PhantomData<T>);

impl<T: Transform> Transform for Reversed<T> {
    const FROM: usize = T::FROM;
    const TO: usize = T::TO;

    #[inline(always)]
    fn line<S: Simd>(simd: S, values: Line<S>) -> Line<S> {
        let forward = T::line(simd, values);
        let mut reversed = forward;
        for index in 0..T::TO {
            reversed[index] = forward[T::TO - 1 - index];
        }
        reversed
    }
}

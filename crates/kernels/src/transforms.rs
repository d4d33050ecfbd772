//! Winograd's transforms for 3×3 kernels (Lavin and Gray, 2015), on vectors of channels.
//!
//! `M` is the side of an output tile: 2, 3, 4, 6 or 8. An input tile's side is `M + 2`. Lines always have room for the
//! largest, and smaller ones leave the rest unused.

use std::marker::PhantomData;

use pulp::Simd;

use crate::points::Points;

pub const LONGEST_LINE: usize = 10;

pub type Line<S> = [<S as Simd>::f32s; LONGEST_LINE];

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
            each!(@ $index, $len, $body, 0 1 2 3 4 5 6 7 8 9)
        };
        (@ $index:ident, $len:expr, $body:expr, $($value:literal)*) => {
            [$(if const { $value < $len } { let $index = $value; Some($body) } else { None }),*]
        };
    }
    let zeros = [simd.splat_f32s(0.0); LONGEST_LINE];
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

/// `line` with other values at its start.
#[inline(always)]
fn starting_with<V: Copy, const N: usize>(values: [V; N], mut line: [V; LONGEST_LINE]) -> [V; LONGEST_LINE] {
    line[..N].copy_from_slice(&values);
    line
}

/// Every other value from the first, weighted by a polynomial's coefficients. The highest of those is one.
#[inline(always)]
fn weighted<S: Simd>(simd: S, coefficients: &[f32], degree: usize, values: &[S::f32s]) -> S::f32s {
    let mut sum = values[2 * degree];
    for term in 1..degree + 1 {
        sum = mul_add(simd, coefficients[degree - term], values[2 * (degree - term)], sum);
    }
    sum
}

/// The sum and the difference of the values at a point's two signs.
#[inline(always)]
fn of_pair<S: Simd>(simd: S, line: &Line<S>, pair: usize) -> (S::f32s, S::f32s) {
    sum_and_difference(simd, line[2 * pair + 1], line[2 * pair + 2])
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
            return starting_with([s.sub_f32s(d[0], d[2]), sum, difference, s.sub_f32s(d[1], d[3])], d);
        }
        if M == 3 {
            let odd = s.sub_f32s(d[3], d[1]);
            let upper = s.sub_f32s(d[3], d[2]);
            let values = [
                mul_add(s, 2.0, s.sub_f32s(d[0], d[2]), odd),
                mul_add(s, -2.0, d[1], upper),
                mul_add(s, 2.0, s.sub_f32s(d[1], d[2]), upper),
                odd,
                mul_add(s, -2.0, odd, s.sub_f32s(d[4], d[2])),
            ];
            return starting_with(values, d);
        }
        let Points { powers, of_all, of_others, .. } = const { &Points::for_side(M) };
        let mut line = d;
        line[0] = weighted(s, of_all, M / 2, &d);
        for pair in 0..M / 2 {
            let even = weighted(s, &of_others[pair], M / 2 - 1, &d[2..]);
            let odd = weighted(s, &of_others[pair], M / 2 - 1, &d[1..]);
            (line[2 * pair + 1], line[2 * pair + 2]) = at_both_signs(s, powers[pair][1], even, odd);
        }
        line[M + 1] = weighted(s, of_all, M / 2, &d[1..]);
        line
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
            return starting_with([g[0], times(s, 0.5, sum), times(s, 0.5, difference), g[2]], g);
        }
        if M == 3 {
            let far = mul_add(s, 1.0 / 6.0, g[0], mul_add(s, 1.0 / 3.0, g[1], times(s, 2.0 / 3.0, g[2])));
            let values = [times(s, 0.5, g[0]), times(s, -0.5, sum), times(s, -1.0 / 6.0, difference), far, g[2]];
            return starting_with(values, g);
        }
        let Points { powers, at_zero, at_point, .. } = const { &Points::for_side(M) };
        let mut line = g;
        line[0] = times(s, *at_zero, g[0]);
        for pair in 0..M / 2 {
            let even = times(s, at_point[pair], mul_add(s, powers[pair][2], g[2], g[0]));
            (line[2 * pair + 1], line[2 * pair + 2]) = at_both_signs(s, powers[pair][1] * at_point[pair], even, g[1]);
        }
        line[M + 1] = g[2];
        line
    }
}

/// Aᵀ: products back to output pixels.
pub struct Output<const M: usize>;

impl<const M: usize> Transform for Output<M> {
    const FROM: usize = M + 2;
    const TO: usize = M;

    #[inline(always)]
    fn line<S: Simd>(s: S, m: Line<S>) -> Line<S> {
        let (sum, difference) = of_pair(s, &m, 0);
        if M == 2 {
            return starting_with([s.add_f32s(m[0], sum), s.sub_f32s(difference, m[3])], m);
        }
        if M == 3 {
            let first = s.add_f32s(s.add_f32s(m[0], sum), m[3]);
            let last = s.add_f32s(mul_add(s, 4.0, m[3], sum), m[4]);
            return starting_with([first, mul_add(s, 2.0, m[3], difference), last], m);
        }
        let Points { powers, .. } = const { &Points::for_side(M) };
        let mut line = m;
        line[M - 1] = m[M + 1];
        for pair in 0..M / 2 {
            let (sum, difference) = of_pair(s, &m, pair);
            line[0] = s.add_f32s(line[0], sum);
            for pixel in 1..M {
                let (factor, value) = (powers[pair][pixel], if pixel % 2 == 0 { sum } else { difference });
                let is_first_term = pair == 0 && pixel < M - 1;
                line[pixel] =
                    if is_first_term { times(s, factor, value) } else { mul_add(s, factor, value, line[pixel]) };
            }
        }
        line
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
            return starting_with([y[0], sum, difference, times(s, -1.0, y[1])], y);
        }
        if M == 3 {
            let (sum, difference) = sum_and_difference(s, s.add_f32s(y[0], y[2]), y[1]);
            return starting_with([y[0], sum, difference, mul_add(s, 4.0, y[2], mul_add(s, 2.0, y[1], y[0])), y[2]], y);
        }
        let Points { powers, .. } = const { &Points::for_side(M) };
        let mut line = y;
        for pair in 0..M / 2 {
            let (mut even, mut odd) = (y[0], y[1]);
            for term in 1..M / 2 {
                even = mul_add(s, powers[pair][2 * term], y[2 * term], even);
                odd = mul_add(s, powers[pair][2 * term], y[2 * term + 1], odd);
            }
            (line[2 * pair + 1], line[2 * pair + 2]) = at_both_signs(s, powers[pair][1], even, odd);
        }
        line[M + 1] = y[M - 1];
        line
    }
}

/// Gᵀ: the gradient of [`Weights`].
pub struct WeightsGradient<const M: usize>;

impl<const M: usize> Transform for WeightsGradient<M> {
    const FROM: usize = M + 2;
    const TO: usize = 3;

    #[inline(always)]
    fn line<S: Simd>(s: S, u: Line<S>) -> Line<S> {
        let (sum, difference) = of_pair(s, &u, 0);
        if M == 2 {
            let middle = times(s, 0.5, difference);
            return starting_with([mul_add(s, 0.5, sum, u[0]), middle, mul_add(s, 0.5, sum, u[3])], u);
        }
        if M == 3 {
            let (even, odd) = sum_and_difference(s, times(s, -0.5, u[1]), times(s, -1.0 / 6.0, u[2]));
            let first = mul_add(s, 0.5, u[0], mul_add(s, 1.0 / 6.0, u[3], even));
            let last = s.add_f32s(mul_add(s, 2.0 / 3.0, u[3], even), u[4]);
            return starting_with([first, mul_add(s, 1.0 / 3.0, u[3], odd), last], u);
        }
        let Points { powers, at_zero, at_point, .. } = const { &Points::for_side(M) };
        let mut taps = [times(s, *at_zero, u[0]), s.splat_f32s(0.0), u[M + 1]];
        for pair in 0..M / 2 {
            let (sum, difference) = of_pair(s, &u, pair);
            taps[0] = mul_add(s, at_point[pair], sum, taps[0]);
            taps[1] = mul_add(s, powers[pair][1] * at_point[pair], difference, taps[1]);
            taps[2] = mul_add(s, powers[pair][2] * at_point[pair], sum, taps[2]);
        }
        starting_with(taps, u)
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

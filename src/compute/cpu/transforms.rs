//! Winograd's transforms for 3×3 kernels (Lavin and Gray, 2015), on vectors of channels.
//!
//! `M` is the side of an output tile, 2 or 4; an input tile's side is `M + 2`. Lines and tiles
//! always have room for six values a side, and smaller ones leave the rest unused.

use pulp::Simd;

pub type Line<S> = [<S as Simd>::f32s; 6];
pub type Tile<S> = [Line<S>; 6];

pub trait Transform {
    const FROM: usize;
    const TO: usize;

    fn line<S: Simd>(simd: S, values: Line<S>) -> Line<S>;

    /// The transform along both axes.
    #[inline(always)]
    fn tile<S: Simd>(simd: S, tile: &Tile<S>) -> Tile<S> {
        let mut across = zeros(simd);
        for row in 0..Self::FROM {
            let line = Self::line(simd, tile[row]);
            for column in 0..Self::TO {
                across[column][row] = line[column];
            }
        }
        let mut result = zeros(simd);
        for column in 0..Self::TO {
            let line = Self::line(simd, across[column]);
            for row in 0..Self::TO {
                result[row][column] = line[row];
            }
        }
        result
    }
}

#[inline(always)]
pub fn zeros<S: Simd>(simd: S) -> Tile<S> {
    [[simd.splat_f32s(0.0); 6]; 6]
}

/// `factor · value + addend`.
#[inline(always)]
fn scaled<S: Simd>(simd: S, factor: f32, value: S::f32s, addend: S::f32s) -> S::f32s {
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
        let (one, two) = sum_and_difference(s, scaled(s, -4.0, d[2], d[4]), scaled(s, -4.0, d[1], d[3]));
        let (even, odd) = (s.sub_f32s(d[4], d[2]), s.sub_f32s(d[3], d[1]));
        [
            scaled(s, 4.0, d[0], scaled(s, -5.0, d[2], d[4])),
            one,
            two,
            scaled(s, 2.0, odd, even),
            scaled(s, -2.0, odd, even),
            scaled(s, 4.0, d[1], scaled(s, -5.0, d[3], d[5])),
        ]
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
        let even = scaled(s, 1.0 / 24.0, g[0], times(s, 1.0 / 6.0, g[2]));
        [
            times(s, 0.25, g[0]),
            times(s, -1.0 / 6.0, sum),
            times(s, -1.0 / 6.0, difference),
            scaled(s, 1.0 / 12.0, g[1], even),
            scaled(s, -1.0 / 12.0, g[1], even),
            g[2],
        ]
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
        let (far_sum, far_difference) = sum_and_difference(s, m[3], m[4]);
        [
            s.add_f32s(s.add_f32s(m[0], sum), far_sum),
            scaled(s, 2.0, far_difference, difference),
            scaled(s, 4.0, far_sum, sum),
            s.add_f32s(scaled(s, 8.0, far_difference, difference), m[5]),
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
        let (one, two) = sum_and_difference(s, s.add_f32s(y[0], y[2]), s.add_f32s(y[1], y[3]));
        let (even, odd) = (scaled(s, 4.0, y[2], y[0]), scaled(s, 4.0, y[3], y[1]));
        [y[0], one, two, scaled(s, 2.0, odd, even), scaled(s, -2.0, odd, even), y[3]]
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
            return [scaled(s, 0.5, sum, u[0]), middle, scaled(s, 0.5, sum, u[3]), u[3], u[4], u[5]];
        }
        let (far_sum, far_difference) = sum_and_difference(s, u[3], u[4]);
        [
            scaled(s, 0.25, u[0], scaled(s, -1.0 / 6.0, sum, times(s, 1.0 / 24.0, far_sum))),
            scaled(s, -1.0 / 6.0, difference, times(s, 1.0 / 12.0, far_difference)),
            scaled(s, 1.0 / 6.0, s.sub_f32s(far_sum, sum), u[5]),
            u[3],
            u[4],
            u[5],
        ]
    }
}

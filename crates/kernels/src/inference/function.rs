//! Functions of one number, such as activations, on whole vectors. Each lets a NaN through.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use pulp::Simd;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Identity,
    Relu,
    Clamp {
        low: f32,
        high: f32,
    },
    LeakyRelu {
        slope: f32,
    },
    /// `x · sigmoid(slope · x)`, which is SiLU at a slope of one.
    Swish {
        slope: f32,
    },
    HardSwish,
    HardSigmoid {
        slope: f32,
        offset: f32,
    },
    Gelu,
    /// GELU's approximation by tanh.
    TanhGelu,
    Sigmoid,
    Tanh,
    Erf,
    Exp,
    Log,
    Softplus,
    Abs,
    Power(f32),
    /// The nearest multiple of `scale`, from `low` to `high` times it.
    Quantize {
        scale: f32,
        low: f32,
        high: f32,
    },
}

/// Evaluates `$body` with `$apply` bound to the function on vectors. Those that are common in a network's
/// large tensors get a loop of their own.
macro_rules! with_function {
    ($simd:ident, $function:expr, |$apply:ident| $body:expr) => {{
        use $crate::inference::function::{self as of, Function};
        match $function {
            Function::Identity => with_function!(@as $apply, x, x, $body),
            Function::Relu => with_function!(@as $apply, x, of::at_least($simd, x, 0.0), $body),
            Function::Clamp { low, high } => with_function!(@as $apply, x, of::clamp($simd, x, low, high), $body),
            Function::Swish { slope } => with_function!(@as $apply, x, of::swish($simd, x, slope), $body),
            Function::HardSwish => with_function!(@as $apply, x, of::hard_swish($simd, x), $body),
            Function::Gelu => with_function!(@as $apply, x, of::gelu($simd, x), $body),
            other => with_function!(@as $apply, x, of::any($simd, other, x), $body),
        }
    }};
    (@as $apply:ident, $x:ident, $value:expr, $body:expr) => {{
        let $apply = $crate::inference::function::on_vectors(#[inline(always)] |$x| $value);
        $body
    }};
}

/// Only gives a closure a place for its attribute, and a type.
#[inline(always)]
pub fn on_vectors<V, F: Fn(V) -> V>(closure: F) -> F {
    closure
}

/// Replaces each value by the function of it.
pub fn apply_in_place(function: Function, values: &mut [f32]) {
    #[inline(always)]
    fn with<S: Simd>(simd: S, function: Function, values: &mut [f32]) {
        let (vectors, rest) = S::as_mut_simd_f32s(values);
        with_function!(simd, function, |apply| {
            for vector in vectors {
                *vector = apply(*vector);
            }
        });
        if !rest.is_empty() {
            simd.partial_store_f32s(rest, any(simd, function, simd.partial_load_f32s(rest)));
        }
    }
    if function != Function::Identity {
        vectorized!(|simd| with(simd, function, values));
    }
}

/// Any function, in one place, so that the loops which call it stay small.
#[inline(never)]
pub fn any<S: Simd>(simd: S, function: Function, x: S::f32s) -> S::f32s {
    simd.vectorize(crate::simd::once(
        #[inline(always)]
        || choose(simd, function, x),
    ))
}

#[inline(always)]
fn choose<S: Simd>(simd: S, function: Function, x: S::f32s) -> S::f32s {
    let one = simd.splat_f32s(1.0);
    match function {
        Function::Identity => x,
        Function::Relu => at_least(simd, x, 0.0),
        Function::Clamp { low, high } => clamp(simd, x, low, high),
        Function::LeakyRelu { slope } => {
            let is_negative = simd.less_than_f32s(x, simd.splat_f32s(0.0));
            simd.select_f32s(is_negative, simd.mul_f32s(x, simd.splat_f32s(slope)), x)
        }
        Function::Swish { slope } => swish(simd, x, slope),
        Function::HardSwish => hard_swish(simd, x),
        Function::HardSigmoid { slope, offset } => clamp(simd, polynomial(simd, x, [offset, slope]), 0.0, 1.0),
        Function::Gelu => gelu(simd, x),
        Function::TanhGelu => {
            // Half of one plus tanh(y) is the sigmoid of 2y.
            const SLOPE: f32 = 2.0 * 0.797_884_6;
            let factor = polynomial(simd, simd.mul_f32s(x, x), [SLOPE, SLOPE * 0.044_715]);
            simd.div_f32s(x, inverse_sigmoid(simd, simd.mul_f32s(x, factor), 1.0))
        }
        Function::Sigmoid => {
            let sigmoid = simd.div_f32s(one, inverse_sigmoid(simd, x, 1.0));
            simd.select_f32s(simd.equal_f32s(x, x), sigmoid, x)
        }
        Function::Erf => {
            let scaled = simd.mul_f32s(simd.abs_f32s(x), simd.splat_f32s(SQRT_2));
            let magnitude = simd.sub_f32s(one, simd.div_f32s(simd.splat_f32s(2.0), inverse_normal_tail(simd, scaled)));
            simd.select_f32s(simd.less_than_f32s(x, simd.splat_f32s(0.0)), simd.neg_f32s(magnitude), magnitude)
        }
        Function::Abs => simd.abs_f32s(x),
        Function::Power(2.0) => simd.mul_f32s(x, x),
        Function::Power(0.5) => simd.sqrt_f32s(x),
        Function::Power(-1.0) => simd.div_f32s(one, x),
        Function::Power(exponent) => each_lane::<S>(x, |x| x.powf(exponent)),
        Function::Tanh => each_lane::<S>(x, f32::tanh),
        Function::Exp => each_lane::<S>(x, f32::exp),
        Function::Log => each_lane::<S>(x, f32::ln),
        Function::Softplus => each_lane::<S>(x, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
        Function::Quantize { scale, low, high } => {
            let scale = simd.splat_f32s(scale);
            let rounder = simd.splat_f32s(ROUNDER);
            let steps = clamp(simd, simd.div_f32s(x, scale), low, high);
            simd.mul_f32s(simd.sub_f32s(simd.add_f32s(steps, rounder), rounder), scale)
        }
    }
}

/// Adding this rounds a small number to the nearest whole one, and leaves that in the sum's lowest bits.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn each_lane<S: Simd>(mut x: S::f32s, function: impl Fn(f32) -> f32) -> S::f32s {
    for lane in bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut x)) {
        *lane = function(*lane);
    }
    x
}

/// The coefficients begin with the constant.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, coefficients: [f32; N]) -> S::f32s {
    let mut sum = simd.splat_f32s(coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        sum = simd.mul_add_e_f32s(sum, x, simd.splat_f32s(coefficients[index]));
    }
    sum
}

/// Not `max`, which would hide a NaN.
#[inline(always)]
pub fn at_least<S: Simd>(simd: S, x: S::f32s, low: f32) -> S::f32s {
    let low = simd.splat_f32s(low);
    simd.select_f32s(simd.less_than_f32s(x, low), low, x)
}

#[inline(always)]
pub fn clamp<S: Simd>(simd: S, x: S::f32s, low: f32, high: f32) -> S::f32s {
    let x = at_least(simd, x, low);
    let high = simd.splat_f32s(high);
    simd.select_f32s(simd.less_than_f32s(high, x), high, x)
}

/// Within 3e-7 of the value. The exponent is held within ±100, so that no result is subnormal, which would be slow.
/// This alone hides a NaN.
#[inline(always)]
pub fn power_of_two<S: Simd>(simd: S, exponent: S::f32s) -> S::f32s {
    const ON_A_FRACTION: [f32; 6] = [1.0, LN_2, 0.240_222_42, 0.055_507_34, 0.009_671_513, 0.001_326_473];
    let exponent = simd.min_f32s(simd.max_f32s(exponent, simd.splat_f32s(-100.0)), simd.splat_f32s(100.0));
    let rounder = simd.splat_f32s(ROUNDER);
    let rounded = simd.add_f32s(exponent, rounder);
    let power = polynomial(simd, simd.sub_f32s(exponent, simd.sub_f32s(rounded, rounder)), ON_A_FRACTION);
    let exponent_bits = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    simd.transmute_f32s_u32s(simd.add_u32s(simd.transmute_u32s_f32s(power), exponent_bits))
}

/// `1 + exp(-slope · x)`.
#[inline(always)]
fn inverse_sigmoid<S: Simd>(simd: S, x: S::f32s, slope: f32) -> S::f32s {
    simd.add_f32s(simd.splat_f32s(1.0), power_of_two(simd, simd.mul_f32s(x, simd.splat_f32s(-slope * LOG2_E))))
}

#[inline(always)]
pub fn swish<S: Simd>(simd: S, x: S::f32s, slope: f32) -> S::f32s {
    simd.div_f32s(x, inverse_sigmoid(simd, x, slope))
}

#[inline(always)]
pub fn hard_swish<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let gate = simd.max_f32s(polynomial(simd, x, [0.5, 1.0 / 6.0]), simd.splat_f32s(0.0));
    simd.mul_f32s(x, simd.min_f32s(gate, simd.splat_f32s(1.0)))
}

/// One over the share of a standard normal distribution that lies above `x`, which is not negative.
/// It is formula 7.1.28 of Abramowitz and Stegun's handbook, and the share is within 1e-6.
#[inline(always)]
fn inverse_normal_tail<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    const COEFFICIENTS: [f32; 7] = {
        let mut terms = [1.0, 0.070_523_08, 0.042_282_01, 0.009_270_527, 0.000_152_014_3, 0.000_276_567_2, 4.306_38e-5];
        // The formula is for the error function: this scales its argument, and doubles its sixteenth power.
        let mut factor = 1.044_273_8;
        let mut index = 0;
        while index < terms.len() {
            terms[index] *= factor;
            factor *= FRAC_1_SQRT_2;
            index += 1;
        }
        terms
    };
    let mut power = polynomial(simd, x, COEFFICIENTS);
    for _ in 0..4 {
        power = simd.mul_f32s(power, power);
    }
    power
}

#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let magnitude = simd.abs_f32s(x);
    // Further out the tail no longer shows, and would become subnormal.
    let tail = inverse_normal_tail(simd, simd.min_f32s(magnitude, simd.splat_f32s(12.0)));
    simd.sub_f32s(simd.max_f32s(x, simd.splat_f32s(0.0)), simd.div_f32s(magnitude, tail))
}

//! Functions of one number, such as activations, on whole vectors. Each lets a NaN through.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use pulp::Simd;

use super::group::Group;
use crate::simd::{load_some, store_some};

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

/// Adding this rounds a small number to the nearest whole one, and leaves that in the sum's lowest bits.
const ROUNDER: f32 = 12_582_912.0;

impl Function {
    /// Those that are common in a network's large tensors are compiled into the caller.
    #[inline(always)]
    pub(super) fn apply<S: Simd, const N: usize>(self, x: Group<S, N>) -> Group<S, N> {
        match self {
            Self::Identity => x,
            Self::Relu => x.at_least(0.0),
            Self::Clamp { low, high } => x.at_least(low).at_most(high),
            Self::Swish { slope } => x / inverse_sigmoid(x, slope),
            Self::HardSwish => x * x.polynomial([0.5, 1.0 / 6.0]).at_least(0.0).at_most(1.0),
            // Beyond 12 the tail no longer shows, and would become subnormal.
            Self::Gelu => x.at_least(0.0) - x.abs() / inverse_normal_tail(x.abs().at_most(12.0)),
            _ => {
                let mut vectors = x.vectors;
                self.apply_rare(x.simd, &mut vectors);
                Group::new(x.simd, vectors)
            }
        }
    }

    #[inline(never)]
    fn apply_rare<S: Simd>(self, simd: S, vectors: &mut [S::f32s]) {
        simd.vectorize(crate::simd::once(
            #[inline(always)]
            || {
                for vector in vectors {
                    [*vector] = self.rare(Group::new(simd, [*vector])).vectors;
                }
            },
        ));
    }

    #[inline(always)]
    fn rare<S: Simd>(self, x: Group<S, 1>) -> Group<S, 1> {
        let zero = x.all(0.0);
        let one = x.all(1.0);
        match self {
            Self::LeakyRelu { slope } => x.where_less(zero, x * slope, x),
            Self::HardSigmoid { slope, offset } => x.polynomial([offset, slope]).at_least(0.0).at_most(1.0),
            Self::TanhGelu => {
                // Half of one plus tanh(y) is the sigmoid of 2y.
                const SLOPE: f32 = 2.0 * 0.797_884_6;
                x / inverse_sigmoid(x * (x * x).polynomial([SLOPE, SLOPE * 0.044_715]), 1.0)
            }
            Self::Sigmoid => one / inverse_sigmoid(x, 1.0),
            Self::Erf => {
                let magnitude = one - x.all(2.0) / inverse_normal_tail(x.abs() * SQRT_2);
                x.where_less(zero, zero - magnitude, magnitude)
            }
            Self::Abs => x.abs(),
            Self::Power(2.0) => x * x,
            Self::Power(3.0) => x * x * x,
            Self::Power(0.5) => x.sqrt(),
            Self::Power(-1.0) => one / x,
            Self::Power(exponent) => x.each_lane(|x| x.powf(exponent)),
            Self::Tanh => x.each_lane(f32::tanh),
            Self::Exp => x.each_lane(f32::exp),
            Self::Log => x.each_lane(f32::ln),
            Self::Softplus => x.each_lane(|x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
            Self::Quantize { scale, low, high } => {
                ((x / scale).at_least(low).at_most(high) + ROUNDER - ROUNDER) * scale
            }
            Self::Identity | Self::Relu | Self::Clamp { .. } | Self::Swish { .. } | Self::HardSwish | Self::Gelu => {
                unreachable!("`apply` has these")
            }
        }
    }
}

/// Replaces each value by the function of it.
pub fn apply_in_place(function: Function, values: &mut [f32]) {
    #[inline(always)]
    fn with<S: Simd>(simd: S, function: Function, values: &mut [f32]) {
        const AT_ONCE: usize = 4;
        let mut groups = values.chunks_exact_mut(AT_ONCE * S::F32_LANES);
        for group in &mut groups {
            let vectors = S::as_mut_simd_f32s(group).0.first_chunk_mut::<AT_ONCE>().expect("the group is whole");
            *vectors = function.apply(Group::new(simd, *vectors)).vectors;
        }
        for rest in groups.into_remainder().chunks_mut(S::F32_LANES) {
            let [vector] = function.apply(Group::new(simd, [load_some(simd, rest)])).vectors;
            store_some(simd, rest, vector);
        }
    }
    if function != Function::Identity {
        vectorized!(|simd| with(simd, function, values));
    }
}

/// Multiplies each value of `gradient` by the slope of GELU at the input in the same place.
pub fn multiply_by_gelu_slope(gradient: &mut [f32], inputs: &[f32]) {
    #[inline(always)]
    fn slope<S: Simd, const N: usize>(x: Group<S, N>) -> Group<S, N> {
        const DENSITY_AT_ZERO: f32 = 0.398_942_3;
        let distance = x.abs().at_most(8.0);
        let density = power_of_two(distance * distance * (-0.5 * LOG2_E)) * DENSITY_AT_ZERO;
        let at_negative = x.all(1.0) / inverse_normal_tail(distance) - distance * density;
        x.where_less(x.all(0.0), at_negative, x.all(1.0) - at_negative)
    }
    #[inline(always)]
    fn with<S: Simd>(simd: S, gradient: &mut [f32], inputs: &[f32]) {
        const AT_ONCE: usize = 4;
        let mut groups = gradient.chunks_exact_mut(AT_ONCE * S::F32_LANES);
        let mut input_groups = inputs.chunks_exact(AT_ONCE * S::F32_LANES);
        for (group, inputs) in (&mut groups).zip(&mut input_groups) {
            let vectors = S::as_mut_simd_f32s(group).0.first_chunk_mut::<AT_ONCE>().expect("the group is whole");
            let inputs = S::as_simd_f32s(inputs).0.first_chunk().expect("the group is whole");
            *vectors = (slope(Group::new(simd, *inputs)) * Group::new(simd, *vectors)).vectors;
        }
        let rests = groups.into_remainder().chunks_mut(S::F32_LANES);
        for (rest, inputs) in rests.zip(input_groups.remainder().chunks(S::F32_LANES)) {
            let [factor] = slope(Group::new(simd, [load_some(simd, inputs)])).vectors;
            store_some(simd, rest, simd.mul_f32s(factor, load_some(simd, rest)));
        }
    }
    assert_eq!(gradient.len(), inputs.len(), "the inputs have the wrong length");
    vectorized!(|simd| with(simd, gradient, inputs));
}

/// Two to the power of `exponent`, within 3e-7 of it, as two factors.
/// The exponent is held within ±100, so that no result is subnormal, which would be slow.
#[inline(always)]
fn power_of_two_in_parts<S: Simd, const N: usize>(exponent: Group<S, N>) -> [Group<S, N>; 2] {
    const ON_A_FRACTION: [f32; 6] = [1.0, LN_2, 0.240_222_42, 0.055_507_34, 0.009_671_513, 0.001_326_473];
    // With the bias of a float's exponent, so that the lowest bits only have to be moved there.
    const BIASED_ROUNDER: f32 = ROUNDER + 127.0;
    let exponent = exponent.at_least(-100.0).at_most(100.0);
    let rounded = exponent + BIASED_ROUNDER;
    [(exponent - (rounded - BIASED_ROUNDER)).polynomial(ON_A_FRACTION), rounded.shifted_left(23)]
}

#[inline(always)]
pub(super) fn power_of_two<S: Simd, const N: usize>(exponent: Group<S, N>) -> Group<S, N> {
    let [of_fraction, of_whole] = power_of_two_in_parts(exponent);
    of_fraction * of_whole
}

/// `1 + exp(-slope · x)`.
#[inline(always)]
fn inverse_sigmoid<S: Simd, const N: usize>(x: Group<S, N>, slope: f32) -> Group<S, N> {
    let [of_fraction, of_whole] = power_of_two_in_parts(x * (-slope * LOG2_E));
    of_fraction.mul_add(of_whole, x.all(1.0))
}

/// One over the share of a standard normal distribution that lies above `x`, which is not negative.
/// It is formula 7.1.28 of Abramowitz and Stegun's handbook, and the share is within 1e-6.
#[inline(always)]
fn inverse_normal_tail<S: Simd, const N: usize>(x: Group<S, N>) -> Group<S, N> {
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
    let base = x.polynomial(COEFFICIENTS);
    let square = base * base;
    let fourth = square * square;
    let eighth = fourth * fourth;
    eighth * eighth
}

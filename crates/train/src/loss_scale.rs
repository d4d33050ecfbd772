//! Keeping fp16 gradients from underflowing. It all stays on the device, so that no step waits
//! for a read-back.

use burn::tensor::{Bool, Tensor};

use crate::compute::Compute;

const INITIAL_SCALE: f32 = 32_768.0;
const MIN_SCALE: f32 = 1.0;
const MAX_SCALE: f32 = 16_777_216.0;
/// The scale doubles over this many steps without an overflow. One overflow halves it.
const DOUBLING_STEPS: f32 = 2000.0;

pub struct LossScale(Tensor<1>);

/// Whether a step's gradients overflowed.
pub struct Overflow(Tensor<1, Bool>);

impl Overflow {
    /// `new`, unless the step is to be skipped.
    pub fn choose(&self, old: Tensor<1>, new: Tensor<1>) -> Tensor<1> {
        new.mask_where(self.0.clone().expand(old.dims()), old)
    }
}

impl LossScale {
    pub fn new(compute: &Compute) -> Self {
        Self(compute.flat(vec![INITIAL_SCALE]))
    }

    pub fn apply(&self, loss: Tensor<1>) -> Tensor<1> {
        loss * self.0.clone().autodiff()
    }

    /// Takes the scale out of the gradients, and adapts it to what they show.
    pub fn unscale(&mut self, gradients: &mut [Option<Tensor<1>>]) -> Overflow {
        let mut magnitudes = Vec::new();
        for gradient in gradients.iter_mut().flatten() {
            *gradient = gradient.clone() / self.0.clone();
            magnitudes.push(gradient.clone().abs().sum());
        }
        // A NaN is not below anything either.
        let overflow = Overflow(Tensor::cat(magnitudes, 0).sum().lower_elem(f32::MAX).bool_not());
        let halved = self.0.clone() * 0.5;
        let grown = self.0.clone() * DOUBLING_STEPS.recip().exp2();
        self.0 = overflow.choose(halved, grown).clamp(MIN_SCALE, MAX_SCALE);
        overflow
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_core::config::Kernels;

    use super::*;
    use crate::compute::read_back;

    #[test]
    fn an_overflow_skips_the_step_and_halves_the_scale() {
        let compute = Compute::cpu(Kernels::Stock);
        for (second, is_skipped) in [(1.0, false), (f32::INFINITY, true), (f32::NAN, true)] {
            let mut scale = LossScale::new(&compute);
            let mut gradients = [Some(compute.flat(vec![INITIAL_SCALE; 2])), None, Some(compute.flat(vec![second]))];
            let chosen = scale.unscale(&mut gradients).choose(compute.flat(vec![7.0; 2]), gradients[0].take().unwrap());
            assert_eq!(read_back(chosen).unwrap(), if is_skipped { [7.0; 2] } else { [1.0; 2] });
            let next = read_back(scale.0).unwrap()[0];
            assert!(if is_skipped { next == INITIAL_SCALE / 2.0 } else { next > INITIAL_SCALE }, "{next}");
        }
    }
}

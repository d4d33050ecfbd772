//! Keeping fp16 gradients from underflowing. It all stays on the device, so that no step waits
//! for a read-back.

use burn::tensor::{Bool, Tensor};

use crate::compute::Compute;

const FIRST: f32 = 32_768.0;
const LIMITS: (f32, f32) = (1.0, 16_777_216.0);
/// Sound steps that double the scale. One overflow halves it.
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
        Self(compute.flat(vec![FIRST]))
    }

    pub fn apply(&self, loss: Tensor<1>) -> Tensor<1> {
        loss * self.0.clone().autodiff()
    }

    /// Takes the scale out of the gradients, and adapts it to what they show.
    pub fn remove(&mut self, gradients: &mut [Option<Tensor<1>>]) -> Overflow {
        let mut sizes = Vec::new();
        for gradient in gradients.iter_mut().flatten() {
            *gradient = gradient.clone() / self.0.clone();
            sizes.push(gradient.clone().abs().sum());
        }
        // A NaN is not below anything either.
        let overflow = Overflow(Tensor::cat(sizes, 0).sum().lower_elem(f32::MAX).bool_not());
        let next = overflow.choose(self.0.clone() * 0.5, self.0.clone() * DOUBLING_STEPS.recip().exp2());
        self.0 = next.clamp(LIMITS.0, LIMITS.1);
        overflow
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compute::read_back;
    use crate::config::Kernels;

    #[test]
    fn an_overflow_skips_the_step_and_halves_the_scale() {
        let compute = Compute::cpu(Kernels::Stock);
        for (second, is_skipped) in [(1.0, false), (f32::INFINITY, true), (f32::NAN, true)] {
            let mut scale = LossScale::new(&compute);
            let mut gradients = [Some(compute.flat(vec![FIRST; 2])), None, Some(compute.flat(vec![second]))];
            let chosen = scale.remove(&mut gradients).choose(compute.flat(vec![7.0; 2]), gradients[0].take().unwrap());
            assert_eq!(read_back(chosen).unwrap(), if is_skipped { [7.0; 2] } else { [1.0; 2] });
            let next = read_back(scale.0).unwrap()[0];
            assert!(if is_skipped { next == FIRST / 2.0 } else { next > FIRST }, "{next}");
        }
    }
}

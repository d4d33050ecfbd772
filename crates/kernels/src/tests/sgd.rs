use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, any_threads, assert_close, on_threads, widen};
use crate::{SgdStep, sgd_update};

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn update(
        len in prop_oneof![0..70usize, 32_760..70_000usize],
        nesterov: bool,
        filters in proptest::option::of(prop_oneof![1..20usize, 1..40_000usize]),
        threads in any_threads(),
        seed: u64,
    ) {
        let mut random = Random::new(seed);
        let mut weights = random.values(len);
        let mut velocity = random.values(len);
        let gradient = random.values(len);

        let mut expected_weights = widen(&weights);
        let mut expected_velocity = widen(&velocity);
        let squares: f64 = expected_weights.iter().map(|weight| weight * weight).sum();
        let factor = filters.map_or(1.0, |filters| (squares / filters as f64).max(1.0));
        for index in 0..len {
            let decayed = factor * f64::from(gradient[index]) + 0.05 * expected_weights[index];
            expected_velocity[index] = 0.9 * expected_velocity[index] + decayed;
            let direction = if nesterov { decayed + 0.9 * expected_velocity[index] } else { expected_velocity[index] };
            expected_weights[index] -= 0.3 * direction;
        }

        let step = SgdStep { rate: 0.3, momentum: 0.9, nesterov, weight_decay: 0.05, relative_to_filters: filters };
        on_threads(threads, || sgd_update(&mut weights, &mut velocity, &gradient, step));
        assert_close("the weights", &weights, &expected_weights);
        assert_close("the velocity", &velocity, &expected_velocity);
    }
}

#[test]
fn a_subnormal_velocity_becomes_zero() {
    let mut velocity = [f32::MIN_POSITIVE];
    let step = SgdStep { rate: 0.1, momentum: 0.5, nesterov: false, weight_decay: 0.0, relative_to_filters: None };
    sgd_update(&mut [1.0], &mut velocity, &[0.0], step);
    assert_eq!(velocity, [0.0]);
}

use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, any_pool, any_summary, any_threads, assert_close, on_threads, reference, widen};
use crate::matrix::WriteMode;
use crate::pool::{self, MaxPool};
use crate::shape::len_of;

fn any_dims() -> impl Strategy<Value = [usize; 4]> {
    (1..4usize, 3..10usize, 3..10usize, 1..70usize).prop_map(<[usize; 4]>::from)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn selection_follows_the_scale_and_takes_the_first_of_equals(
        dims in any_dims(),
        window in any_pool(),
        (is_scaled, adds) in any::<(bool, bool)>(),
        threads in any_threads(),
        seed: u64,
    ) {
        let pool = MaxPool { input: dims, window };
        let mut random = Random::new(seed);
        let input = random.coarse_values(len_of(dims));
        let scale = if is_scaled { random.coarse_values(dims[3]) } else { vec![1.0; dims[3]] };
        let gradient = random.values(len_of(pool.output_dims()));
        let mut total = random.values(input.len());

        let scaled = reference::multiply(&widen(&input), &widen(&scale).repeat(input.len() / scale.len()));
        let largest = reference::argmax(&scaled, dims[3], &reference::pool_regions(dims, window));
        let scattered = reference::scatter(&widen(&gradient), &largest, input.len());
        let expected_total = if adds { reference::add(&widen(&total), &scattered) } else { scattered };

        let mut values = vec![f32::NAN; gradient.len()];
        let mut taps = vec![u8::MAX; gradient.len()];
        on_threads(threads, || pool.select(&input, is_scaled.then_some(&scale), &mut values, &mut taps));
        prop_assert_eq!(widen(&values), reference::gather(&widen(&input), &largest));
        let mode = if adds { WriteMode::Add } else { WriteMode::Replace };
        on_threads(threads, || pool.gradient(&gradient, &taps, &mut total, mode));
        assert_close("the gradient", &total, &expected_total);
    }

    #[test]
    fn summary_and_its_gradient(dims in any_dims(), summary in any_summary(), threads in any_threads(), seed: u64) {
        let mut random = Random::new(seed);
        let input = random.coarse_values(len_of(dims));
        let gradient = random.values(dims[0] * dims[3]);
        let found = on_threads(threads, || pool::global_pool(summary, &input, dims));
        assert_close("the summary", &found, &reference::global_pool(summary, &widen(&input), dims));
        let found = on_threads(threads, || pool::summary_gradient(summary, &input, dims, &gradient));
        assert_close("the gradient", &found, &reference::summary_gradient(summary, &widen(&input), dims, &widen(&gradient)));
    }
}

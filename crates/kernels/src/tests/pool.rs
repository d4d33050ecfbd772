use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, any_pool, any_summary, any_threads, assert_close, on_threads, reference, widen};
use crate::pool::{self, MaxPool};
use crate::shape::len_of;

fn any_dims() -> impl Strategy<Value = [usize; 4]> {
    (1..4usize, 3..10usize, 3..10usize, 1..70usize).prop_map(<[usize; 4]>::from)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn max_pool(dims in any_dims(), window in any_pool(), threads in any_threads(), seed: u64) {
        let input = Random::new(seed).values(len_of(dims));
        let output = on_threads(threads, || MaxPool { input: dims, window }.forward(&input));
        let largest = reference::argmax(&widen(&input), dims[3], &reference::pool_regions(dims, window));
        prop_assert_eq!(widen(&output), reference::gather(&widen(&input), &largest));
    }

    #[test]
    fn selection_follows_the_scale_and_takes_the_first_of_equals(
        dims in any_dims(),
        window in any_pool(),
        threads in any_threads(),
        seed: u64,
    ) {
        let pool = MaxPool { input: dims, window };
        let mut random = Random::new(seed);
        let input = random.coarse_values(len_of(dims));
        let scale = random.coarse_values(dims[3]);
        let gradient = random.values(len_of(pool.output_dims()));
        let mut total = random.values(input.len());

        let scaled = reference::multiply(&widen(&input), &widen(&scale).repeat(input.len() / scale.len()));
        let largest = reference::argmax(&scaled, dims[3], &reference::pool_regions(dims, window));
        let expected_total = reference::add(&widen(&total), &reference::scatter(&widen(&gradient), &largest, input.len()));

        let selection = on_threads(threads, || pool.select(&input, &scale));
        prop_assert_eq!(widen(&selection.values), reference::gather(&widen(&input), &largest));
        on_threads(threads, || pool.add_gradient(&gradient, &selection.taps, &mut total));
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

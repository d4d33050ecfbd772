use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, any_nonlinearity, any_threads, assert_close, on_threads, reference, widen};
use crate::Nonlinearity;
use crate::channel_sums::ChannelSums;
use crate::norm::BatchNorm;

const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, Debug)]
struct Case {
    pixels: usize,
    channels: usize,
    /// The batch is given in runs of this many pixels.
    slab_pixels: usize,
    nonlinearity: Nonlinearity,
    residual: bool,
    seed: u64,
}

fn any_case() -> impl Strategy<Value = Case> {
    // Some are several tasks.
    let sizes = prop_oneof![3 => (4..40usize, 1..70usize), 1 => (4000..6000usize, 3..8usize), 1 => (60..80usize, 250..270usize)];
    let slab_pixels = prop_oneof![1..50usize, Just(10_000)];
    (sizes, slab_pixels, any_nonlinearity(), any::<bool>(), any::<u64>()).prop_map(
        |((pixels, channels), slab_pixels, nonlinearity, residual, seed)| {
            let residual = residual && nonlinearity != Nonlinearity::Gelu;
            Case { pixels, channels, slab_pixels, nonlinearity, residual, seed }
        },
    )
}

fn check(case: Case) {
    let Case { pixels, channels, nonlinearity, .. } = case;
    let len = pixels * channels;
    let slab_len = case.slab_pixels * channels;
    let mut random = Random::new(case.seed);
    let values = random.values(len);
    // Large enough to reach GELU's tails.
    let gamma: Vec<_> = random.values(channels).iter().map(|gamma| 6.0 * gamma).collect();
    let beta = random.values(channels);
    let residual = case.residual.then(|| random.values(len));
    let mut gradient = random.values(len);

    let expected = reference::BatchNorm::new(&widen(&values), &widen(&gamma), &widen(&beta), EPSILON);
    let joined =
        residual.as_ref().map_or(expected.output.clone(), |added| reference::add(&expected.output, &widen(added)));
    let mut moments = ChannelSums::new(channels);
    for slab in values.chunks(slab_len) {
        moments.add_moments(slab);
    }
    let norm = BatchNorm::new(&moments, pixels, &gamma, &beta, EPSILON);
    assert_close("the mean", &norm.mean, &expected.mean);
    assert_close("the variance", &norm.variance, &expected.variance);
    let mut output = vec![f32::NAN; len];
    norm.apply(&values, residual.as_deref(), nonlinearity, &mut output);
    assert_close("the output", &output, &reference::apply(nonlinearity, &joined));

    // A ReLU's mask is taken from the checked output, since rounding can move a value across zero.
    let before = if nonlinearity == Nonlinearity::Relu { widen(&output) } else { joined };
    let reversed = reference::reverse(nonlinearity, &before, &widen(&gradient));
    let expected = expected.gradients(&reversed);
    let mut sums = ChannelSums::new(channels);
    for ((gradient, values), output) in
        gradient.chunks_mut(slab_len).zip(values.chunks(slab_len)).zip(output.chunks(slab_len))
    {
        norm.reverse_nonlinearity(nonlinearity, [values, output], gradient, &mut sums);
    }
    assert_close("the residual's gradient", &gradient, &reversed);
    let parameters = norm.gradients(&sums);
    assert_close("gamma's gradient", &parameters.gamma, &expected.gamma);
    assert_close("beta's gradient", &parameters.beta, &expected.beta);
    norm.input_gradient(&parameters, &values, &gradient, &mut output);
    assert_close("the input's gradient", &output, &expected.input);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn batch_norm_and_its_gradients(case in any_case(), threads in any_threads()) {
        on_threads(threads, || check(case));
    }
}

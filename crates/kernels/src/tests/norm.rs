use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, any_threads, assert_close, on_threads, reference, widen};
use crate::norm::{BatchNorm, OutputGradient, ReluMask};

const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, Debug)]
struct Case {
    pixels: usize,
    channels: usize,
    residual: bool,
    relu: bool,
    seed: u64,
}

fn any_case() -> impl Strategy<Value = Case> {
    // The last two have enough values for several tasks.
    let sizes = prop_oneof![(8..60usize, 1..70usize), (600..1200usize, 17..40usize), (60..140usize, 250..270usize)];
    (sizes, any::<[bool; 2]>(), any::<u64>()).prop_map(|((pixels, channels), [residual, relu], seed)| Case {
        pixels,
        channels,
        residual,
        relu,
        seed,
    })
}

fn check(case: Case) {
    let Case { pixels, channels, relu, .. } = case;
    let mut random = Random::new(case.seed);
    let mut values = random.values(pixels * channels);
    let gamma = random.values(channels);
    let beta = random.values(channels);
    let residual = case.residual.then(|| random.values(values.len()));
    let mut gradient = random.values(values.len());

    let expected = reference::BatchNorm::new(&widen(&values), &widen(&gamma), &widen(&beta), EPSILON);
    let mut expected_output = expected.output.clone();
    if let Some(residual) = &residual {
        expected_output = reference::add(&expected_output, &widen(residual));
    }
    if relu {
        expected_output = reference::relu(&expected_output);
    }
    let norm = BatchNorm::new(&reference::moments(&widen(&values), channels), pixels, &gamma, &beta, EPSILON);
    assert_close("the mean", &norm.mean, &expected.mean);
    assert_close("the variance", &norm.variance, &expected.variance);
    let output = norm.apply(&values, residual.as_deref(), relu);
    assert_close("the output", &output, &expected_output);

    // The mask is taken from the checked output, since rounding can move a value across zero.
    let masked = if relu { reference::relu_gradient(&widen(&output), &widen(&gradient)) } else { widen(&gradient) };
    let expected = expected.gradients(&masked);
    let mask = match &residual {
        _ if !relu => ReluMask::NoRelu,
        Some(_) => ReluMask::FromOutput(&output),
        None => ReluMask::Recomputed,
    };
    let parameters = norm.parameter_gradients(&values, &mut gradient, mask);
    assert_close("gamma's gradient", &parameters.gamma, &expected.gamma);
    assert_close("beta's gradient", &parameters.beta, &expected.beta);
    if case.residual {
        assert_close("the residual's gradient", &gradient, &masked);
    }
    norm.input_gradient(&mut values, Some(&parameters), Some(OutputGradient { values: &gradient, mask }));
    assert_close("the input's gradient", &values, &expected.input);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn batch_norm_and_its_gradients(case in any_case(), threads in any_threads()) {
        on_threads(threads, || check(case));
    }
}

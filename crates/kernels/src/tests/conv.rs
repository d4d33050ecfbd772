use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{POINTWISE, Random, THREE_BY_THREE, any_threads, assert_close, conv_shape, on_threads, reference, widen};
use crate::conv::WeightSums;
use crate::epilogue::Epilogue;
use crate::{Algorithm, BackwardPass, ConvShape, InputGradient, Precision, Window, WriteMode, on_this_thread};

/// Which parts of an [`Epilogue`] a case has.
#[derive(Clone, Copy, Debug)]
struct EpilogueParts {
    bias: bool,
    residual: bool,
    relu: bool,
}

const NO_EPILOGUE: EpilogueParts = EpilogueParts { bias: false, residual: false, relu: false };

fn any_epilogue() -> impl Strategy<Value = EpilogueParts> {
    any::<[bool; 3]>().prop_map(|[bias, residual, relu]| EpilogueParts { bias, residual, relu })
}

fn any_precision() -> impl Strategy<Value = Precision> {
    prop_oneof![2 => Just(Precision::F32), 1 => Just(Precision::Bf16)]
}

fn any_direct() -> impl Strategy<Value = Algorithm> {
    any_precision().prop_map(Algorithm::Direct)
}

/// An operand as the algorithm multiplies with it.
fn rounded(algorithm: Algorithm, values: &[f32]) -> Vec<f64> {
    match algorithm {
        Algorithm::Direct(Precision::Bf16) => values.iter().map(|&value| half::bf16::from_f32(value).into()).collect(),
        _ => widen(values),
    }
}

/// Winograd's algorithm rounds what it has transformed, which the naive loops cannot imitate.
#[track_caller]
fn assert_result(algorithm: Algorithm, what: &str, actual: &[f32], expected: &[f64]) {
    let what = format!("{algorithm:?}'s {what}");
    let allowed_share = match algorithm {
        // A quarter of what TF32 is off by.
        Algorithm::Winograd8 => 0.0..1e-4,
        _ if Algorithm::with_small_tiles(Precision::Bf16).contains(&algorithm) => 1e-4..0.02,
        _ => return assert_close(&what, actual, expected),
    };
    assert_eq!(actual.len(), expected.len(), "length of {what}");
    let error: f64 = widen(actual).iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    let size: f64 = expected.iter().map(|value| value * value).sum();
    let share = (error / size).sqrt();
    assert!(allowed_share.contains(&share), "{what} is off by {share} of its size");
}

/// Some cover only padding at the image's edge.
fn any_window() -> impl Strategy<Value = Window> {
    let size = prop_oneof![2 => Just(1), 2 => Just(2), 4 => Just(3), 1 => Just(7)];
    let padding = proptest::array::uniform2((0..3usize, 0..3usize));
    let general = (size, 1..4usize, padding).prop_map(|(size, stride, padding)| Window { size, stride, padding });
    prop_oneof![3 => general, 1 => Just(POINTWISE)]
}

fn direct_shape() -> impl Strategy<Value = ConvShape> {
    let few = || prop_oneof![2 => 1..12usize, 1 => Just(16)];
    // The batch, the output's height and width, and a group's inputs and outputs.
    let sizes = prop_oneof![
        2 => (1..4usize, 1..7usize, 1..7usize, few(), few()),
        1 => (2..5usize, 10..18usize, 10..18usize, 1..4usize, 1..10usize),
        1 => (1..3usize, 1..4usize, 1..4usize, prop_oneof![Just(64), 30..80usize, 257..300usize], few()),
        1 => (1..3usize, 1..4usize, 1..4usize, few(), prop_oneof![Just(64), 30..80usize, 257..300usize]),
    ];
    let groups = prop_oneof![2 => Just(1), 1 => 2..4usize];
    (sizes, groups, any_window(), 0..3usize).prop_map(
        |((batch, down, across, inputs, outputs), groups, window, spare)| {
            // `spare` leaves the last pixels outside every window.
            let extent = |outputs: usize, axis: usize| {
                let covered = (outputs - 1) * window.stride + window.size + spare % window.stride;
                covered.saturating_sub(window.padding[axis].0 + window.padding[axis].1).max(1)
            };
            let input = [batch, extent(down, 0), extent(across, 1), inputs * groups];
            ConvShape { groups, ..conv_shape(input, outputs * groups, window) }
        },
    )
}

fn winograd_shape() -> impl Strategy<Value = ConvShape> {
    let few = || prop_oneof![Just(16), Just(32)];
    let many = || prop_oneof![Just(48), Just(64), Just(144), Just(272)];
    let sizes = prop_oneof![
        2 => (1..3usize, 1..8usize, 1..8usize, few(), few()),
        1 => (2..7usize, 9..15usize, 9..15usize, Just(16), Just(16)),
        1 => (1..3usize, 1..5usize, 1..5usize, many(), Just(16)),
        1 => (1..3usize, 1..5usize, 1..5usize, Just(16), many()),
    ];
    sizes.prop_map(|(batch, height, width, inputs, outputs)| {
        conv_shape([batch, height, width, inputs], outputs, THREE_BY_THREE)
    })
}

fn check_forward(algorithms: &[Algorithm], shape: &ConvShape, parts: EpilogueParts, seed: u64) {
    let mut random = Random::new(seed);
    let input = random.values(shape.input_len());
    let weights = random.values(shape.weight_len());
    let bias = parts.bias.then(|| random.values(shape.outputs));
    let residual = parts.residual.then(|| random.values(shape.output_len()));
    let epilogue = Epilogue { bias: bias.as_deref(), residual: residual.as_deref(), relu: parts.relu };

    let mut finished = reference::convolve(shape, &rounded(algorithms[0], &input), &rounded(algorithms[0], &weights));
    if let Some(bias) = &bias {
        finished = reference::add(&finished, &widen(bias).repeat(shape.output_pixels()));
    }
    if let Some(residual) = &residual {
        finished = reference::add(&finished, &widen(residual));
    }
    if parts.relu {
        finished = reference::relu(&finished);
    }

    for algorithm in algorithms {
        let packed = algorithm.pack(shape, &weights);
        let output = algorithm.forward_with(shape, &input, &packed, epilogue);
        assert_result(*algorithm, "output", &output, &finished);
    }
}

fn check_gradients(algorithms: &[Algorithm], shape: &ConvShape, seed: u64) {
    let mut random = Random::new(seed);
    let input = random.values(shape.input_len());
    let weights = random.values(shape.weight_len());
    let gradient = random.values(shape.output_len());
    let earlier = random.values(shape.input_len());
    let [exact_input, exact_weights, exact_gradient] =
        [&input, &weights, &gradient].map(|values| rounded(algorithms[0], values));
    let expected = reference::conv_gradients(shape, &exact_input, &exact_weights, &exact_gradient);
    let expected_total = reference::add(&expected.input, &widen(&earlier));
    let weights_only = || BackwardPass { shape, input: &input, gradient: &gradient, input_gradient: None };
    for &algorithm in algorithms {
        let weights = &algorithm.pack_reversed(shape, &weights);
        let mut found = earlier.clone();
        let input_gradient = Some(InputGradient { weights, values: &mut found, mode: WriteMode::Replace });
        let kernel = algorithm.backward(BackwardPass { input_gradient, ..weights_only() });
        assert_result(algorithm, "input gradient", &found, &expected.input);
        assert_result(algorithm, "weight gradient", &kernel, &expected.weights);

        let mut found = earlier.clone();
        let mut sums = WeightSums::new(algorithm, shape);
        on_this_thread(|| {
            sums.add(weights_only());
            let input_gradient = Some(InputGradient { weights, values: &mut found, mode: WriteMode::Add });
            sums.add(BackwardPass { input_gradient, ..weights_only() });
        });
        assert_result(algorithm, "added input gradient", &found, &expected_total);
        let twice = reference::add(&expected.weights, &expected.weights);
        assert_result(algorithm, "weight gradient over two passes", &sums.into_gradient(), &twice);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn direct_forward(shape in direct_shape(), direct in any_direct(), threads in any_threads(), seed: u64) {
        on_threads(threads, || check_forward(&[direct], &shape, NO_EPILOGUE, seed));
    }

    #[test]
    fn direct_gradients(shape in direct_shape(), direct in any_direct(), threads in any_threads(), seed: u64) {
        on_threads(threads, || check_gradients(&[direct], &shape, seed));
    }

    #[test]
    fn winograd_forward(
        shape in winograd_shape(),
        precision in any_precision(),
        parts in any_epilogue(),
        threads in any_threads(),
        seed: u64,
    ) {
        on_threads(threads, || check_forward(&Algorithm::with_small_tiles(precision), &shape, parts, seed));
    }

    #[test]
    fn winograd_gradients(shape in winograd_shape(), precision in any_precision(), threads in any_threads(), seed: u64) {
        on_threads(threads, || check_gradients(&Algorithm::with_small_tiles(precision), &shape, seed));
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn winograd_in_large_tiles(shape in winograd_shape(), parts in any_epilogue(), threads in any_threads(), seed: u64) {
        on_threads(threads, || {
            check_forward(&Algorithm::LARGE_TILES, &shape, parts, seed);
            check_gradients(&Algorithm::LARGE_TILES, &shape, seed);
        });
    }
}

#[test]
fn only_training_in_f32_on_many_wide_tiles_takes_large_ones() {
    let shape = |batch, side, channels| conv_shape([batch, side, side, channels], channels, THREE_BY_THREE);
    let choice = |shape, precision, threads| on_threads(threads, || Algorithm::for_training(&shape, precision));
    let usual = Algorithm::Winograd4(Precision::F32);
    assert_eq!([6, 8].map(|side| choice(shape(500, side, 256), Precision::F32, 2)), Algorithm::LARGE_TILES);
    assert_eq!(choice(shape(500, 8, 256), Precision::F32, 16), usual);
    assert_eq!(choice(shape(128, 8, 64), Precision::F32, 2), usual);
    assert_eq!([32, 1024].map(|channels| choice(shape(500, 16, channels), Precision::F32, 2)), [usual; 2]);
    assert_eq!(choice(shape(500, 8, 256), Precision::Bf16, 2), Algorithm::Winograd4(Precision::Bf16));
    assert_eq!(Algorithm::winograd_for_scoring(&shape(500, 8, 256), Precision::F32), Some(usual));
    let in_a_task = || on_this_thread(|| Algorithm::for_training(&shape(500, 8, 256), Precision::F32));
    assert_eq!(on_threads(16, in_a_task), usual);
}

#[test]
fn winograd_gradients_of_a_wide_layer() {
    let shape = conv_shape([2, 3, 2, 144], 128, THREE_BY_THREE);
    for (precision, threads) in [(Precision::F32, 1), (Precision::Bf16, 2)] {
        on_threads(threads, || check_gradients(&Algorithm::with_small_tiles(precision), &shape, 1));
    }
    on_threads(1, || check_gradients(&Algorithm::LARGE_TILES, &shape, 1));
}

/// CUDA's has every bit of its payload set, which rounding by an addition would carry into zero.
#[test]
fn winograd_in_bf16_lets_any_nan_through() {
    let (shape, algorithm) = (conv_shape([1, 1, 1, 32], 32, THREE_BY_THREE), Algorithm::Winograd2(Precision::Bf16));
    let packed = algorithm.pack(&shape, &Random::new(1).values(shape.weight_len()));
    for channel in 0..32 {
        let mut input = [1.0; 32];
        input[channel] = f32::from_bits(0x7fff_ffff);
        assert!(algorithm.forward(&shape, &input, &packed).iter().all(|value| value.is_nan()));
    }
}

/// Rows of padding are read from a fixed array of zeros, which this fills to its end.
#[test]
fn winograd_at_its_most_channels() {
    let shape = conv_shape([1, 1, 17, crate::tiles::MAX_CHANNELS], 16, THREE_BY_THREE);
    check_forward(&[Algorithm::Winograd4(Precision::F32), Algorithm::Winograd8], &shape, NO_EPILOGUE, 1);
}

//! The inference kernels against naive loops. The graph's own tests cover those that only move values.

use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, any_threads, assert_close, on_threads, widen};
use crate::Precision;
use crate::inference::*;

const FUNCTIONS: [Function; 8] = [
    Function::Identity,
    Function::Relu,
    Function::Clamp { low: -0.5, high: 2.0 },
    Function::Swish { slope: 1.702 },
    Function::HardSwish,
    Function::Gelu,
    Function::TanhGelu,
    Function::Sigmoid,
];

/// By its series, which has only positive terms.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let mut term = x;
    let mut sum = 0.0;
    for n in 0..200 {
        sum += term;
        term *= 2.0 * x * x / f64::from(2 * n + 3);
    }
    sum * (-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI
}

fn exactly(function: Function, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match function {
        Function::Identity => x,
        Function::Relu => x.max(0.0),
        Function::Clamp { low, high } => x.clamp(low.into(), high.into()),
        Function::Swish { slope } => x * sigmoid(f64::from(slope) * x),
        Function::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Function::Gelu => x * (1.0 + erf(x / 2f64.sqrt())) / 2.0,
        Function::TanhGelu => {
            x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
        }
        Function::Sigmoid => sigmoid(x),
        Function::Erf => erf(x),
        Function::Quantize { scale, low, high } => {
            (x / f64::from(scale)).round_ties_even().clamp(low.into(), high.into()) * f64::from(scale)
        }
        other => unreachable!("{other:?} is not tested here"),
    }
}

fn in_bf16(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|value| half::bf16::from_f32(value).to_f32()).collect()
}

fn convolve(layer: &Layer, input: &[f64], weights: &[f32], bias: &[f32], residual: Option<&[f32]>) -> Vec<f64> {
    let Convolution { pixels: [height, width], inputs, outputs, groups, window } = layer.conv;
    let [output_height, output_width] = layer.conv.output_pixels();
    let group_inputs = inputs / groups;
    let mut result = Vec::new();
    for image in input.chunks(layer.conv.input_len()) {
        for pixel in 0..output_height * output_width {
            for output in 0..outputs {
                let mut sum = f64::from(bias[output]) + residual.map_or(0.0, |residual| residual[result.len()].into());
                for tap in 0..window.size[0] * window.size[1] {
                    let y = window.source(0, pixel / output_width, tap / window.size[1], height);
                    let Some((y, x)) = y.zip(window.source(1, pixel % output_width, tap % window.size[1], width))
                    else {
                        continue;
                    };
                    let first = (y * width + x) * inputs + output / (outputs / groups) * group_inputs;
                    for channel in 0..group_inputs {
                        sum += image[first + channel]
                            * f64::from(weights[(tap * group_inputs + channel) * outputs + output]);
                    }
                }
                result.push(exactly(layer.function, sum));
            }
        }
    }
    result
}

fn any_function() -> impl Strategy<Value = Function> {
    proptest::sample::select(&FUNCTIONS)
}

/// With enough padding to fit any image.
fn any_window() -> impl Strategy<Value = Sliding> {
    let axis = (1..8usize, 1..4usize, prop_oneof![3 => Just(1), 1 => 2..4usize], any::<usize>(), 0..3usize);
    proptest::array::uniform2(axis).prop_map(|axes| Sliding {
        size: axes.map(|axis| axis.0),
        stride: axes.map(|axis| axis.1),
        dilation: axes.map(|axis| axis.2),
        padding: axes.map(|(size, _, dilation, choice, spare)| {
            let needed = (size - 1) * dilation + spare;
            (choice % (needed + 1), needed - choice % (needed + 1))
        }),
    })
}

/// Small maps with many channels, or maps so large that they are taken in several bands.
fn any_depthwise() -> impl Strategy<Value = Convolution> {
    let sizes = prop_oneof![3 => (1..16usize, 1..16usize, 2..90usize), 1 => (40..50usize, 40..70usize, 20..40usize)];
    (sizes, any_window()).prop_map(|((height, width, channels), window)| Convolution {
        pixels: [height, width],
        inputs: channels,
        outputs: channels,
        groups: channels,
        window,
    })
}

fn any_convolution() -> impl Strategy<Value = Convolution> {
    let linear = prop_oneof![
        (1..300usize, 1..20usize, 1..20usize),
        (1..12usize, 300..900usize, 1..40usize),
        (1..20usize, 1..9usize, 1..200usize)
    ];
    let windowed = (proptest::array::uniform2(1..10usize), 1..4usize, 1..14usize, 1..20usize, any_window());
    prop_oneof![
        linear.prop_map(|(rows, inputs, outputs)| Convolution::linear(rows, inputs, outputs)),
        windowed.prop_map(|(pixels, groups, inputs, outputs, window)| {
            Convolution { pixels, inputs: groups * inputs, outputs: groups * outputs, groups, window }
        }),
        any_depthwise(),
        any_in_narrow_groups(),
    ]
}

/// As Winograd's algorithm takes them in f32.
fn any_in_narrow_groups() -> impl Strategy<Value = Convolution> {
    let groups = proptest::sample::select(&[(4, 4), (5, 4), (3, 8), (2, 16), (3, 24)]);
    (proptest::array::uniform2(7..9usize), groups).prop_map(|(pixels, (groups, width))| {
        let window = super::THREE_BY_THREE.into();
        Convolution { pixels, inputs: groups * width, outputs: groups * width, groups, window }
    })
}

/// Wide enough for Strassen's algorithm.
fn any_wide_layer() -> impl Strategy<Value = Convolution> {
    let width = 192;
    prop_oneof![8 => 1..4usize, 1 => 129..131usize].prop_map(move |rows| Convolution::linear(rows, width, width))
}

fn product(left: &[f64], right: &[f32], depth: usize) -> Vec<f64> {
    let columns = right.len() / depth;
    let entry =
        |row: &[f64], column: usize| (0..depth).map(|at| row[at] * f64::from(right[at * columns + column])).sum();
    left.chunks(depth).flat_map(|row| (0..columns).map(move |column| entry(row, column))).collect()
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}

fn shares(row: &[f64]) -> Vec<f64> {
    let sum: f64 = row.iter().map(|value| value.exp()).sum();
    row.iter().map(|value| value.exp() / sum).collect()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_layer_matches_naive_loops(
        (conv, function) in (any_convolution(), any_function()),
        (images, threads) in (1..3usize, any_threads()),
        (has_gate, has_residual, is_bf16, seed) in any::<(bool, bool, bool, u64)>(),
    ) {
        let mut random = Random::new(seed);
        let layer = Layer { conv, function };
        // These need no rounding, so that bf16 must give the same sums.
        let input = in_bf16(random.values(images * conv.input_len()));
        let weights = in_bf16(random.values(conv.depth() * conv.outputs));
        let gate = has_gate.then(|| random.values(images * conv.inputs).iter().map(|value| value.signum() / 2.0).collect::<Vec<_>>());
        let bias = random.values(conv.outputs);
        let residual = has_residual.then(|| random.values(images * conv.output_len()));
        let factor = |at: usize| gate.as_ref().map_or(1.0, |gate| gate[at / conv.input_len() * conv.inputs + at % conv.inputs]);
        let gated: Vec<f64> = input.iter().enumerate().map(|(at, value)| f64::from(value * factor(at))).collect();
        let precision = if is_bf16 { Precision::Bf16 } else { Precision::F32 };
        let operands = Operands { input: &input, gate: gate.as_deref(), residual: residual.as_deref() };
        let output = on_threads(threads, || PackedLayer::new(layer, &weights, &bias, images, precision).run(operands));
        assert_close("the output", &output, &convolve(&layer, &gated, &weights, &bias, residual.as_deref()));
    }

    #[test]
    fn a_layer_of_strassens_size_matches_naive_loops(
        (rows, inputs, outputs) in (prop_oneof![20 => 1..9usize, 1 => Just(129)], 6..9usize, 6..9usize),
        (function, threads, has_residual, seed) in (any_function(), any_threads(), any::<bool>(), any::<u64>()),
    ) {
        let mut random = Random::new(seed);
        let [inputs, outputs] = [inputs, outputs].map(|multiple| 32 * multiple);
        let layer = Layer { conv: Convolution::linear(rows, inputs, outputs), function };
        let [input, weights, bias] = [2 * rows * inputs, inputs * outputs, outputs].map(|len| random.values(len));
        let residual = has_residual.then(|| random.values(2 * rows * outputs));
        let operands = Operands { input: &input, gate: None, residual: residual.as_deref() };
        let output = on_threads(threads, || PackedLayer::new(layer, &weights, &bias, 1000, Precision::F32).run(operands));
        assert_close("the output", &output, &convolve(&layer, &widen(&input), &weights, &bias, residual.as_deref()));
    }

    #[test]
    fn an_image_that_overflows_leaves_its_neighbours_as_they_were(
        conv in prop_oneof![3 => any_convolution(), 1 => any_wide_layer()],
        (threads, is_bf16, seed) in (any_threads(), any::<bool>(), any::<u64>()),
    ) {
        let mut random = Random::new(seed);
        let lens = [3 * conv.input_len(), conv.depth() * conv.outputs, conv.outputs];
        let [mut input, weights, bias] = lens.map(|len| random.values(len));
        let precision = if is_bf16 { Precision::Bf16 } else { Precision::F32 };
        let layer = PackedLayer::new(Layer { conv, function: Function::Identity }, &weights, &bias, 1000, precision);
        let neighbours = |input: &[f32]| {
            let output = on_threads(threads, || layer.run(Operands { input, gate: None, residual: None }));
            output.chunks(conv.output_len()).step_by(2).collect::<Vec<_>>().concat()
        };
        let before = neighbours(&input);
        input[conv.input_len()..2 * conv.input_len()].fill(f32::INFINITY);
        prop_assert!(neighbours(&input) == before);
    }

    #[test]
    fn an_expanded_depthwise_layer_matches_its_two_parts(
        (conv, functions) in (any_depthwise(), proptest::array::uniform2(any_function())),
        (inputs, images, threads) in (1..12usize, 1..3usize, any_threads()),
        (is_bf16, seed) in any::<(bool, u64)>(),
    ) {
        let mut random = Random::new(seed);
        let expand = Convolution::linear(conv.pixels[0] * conv.pixels[1], inputs, conv.inputs);
        let layers = [Layer { conv: expand, function: functions[0] }, Layer { conv, function: functions[1] }];
        let input = in_bf16(random.values(images * expand.input_len()));
        let mut expected = widen(&input);
        let [first, second] = layers.map(|layer| {
            let weights = in_bf16(random.values(layer.conv.depth() * conv.outputs));
            let bias = random.values(conv.outputs);
            expected = convolve(&layer, &expected, &weights, &bias, None);
            let precision = if is_bf16 { Precision::Bf16 } else { Precision::F32 };
            if layer.conv == expand {
                return PackedLayer::row_by_row(layer, &weights, &bias, precision);
            }
            PackedLayer::new(layer, &weights, &bias, images, precision)
        });
        assert_close("the output", &on_threads(threads, || first.run_with_depthwise(&second, &input)), &expected);
    }

    #[test]
    fn a_large_product_matches_naive_loops(
        (rows, depth, columns) in (1..40usize, 1..40usize, 1..40usize),
        (threads, is_transposed, seed) in (any_threads(), any::<bool>(), any::<u64>()),
    ) {
        let mut random = Random::new(seed);
        let [left, right] = [rows * depth, depth * columns].map(|len| random.values(len));
        let given = if is_transposed { transposed(&left, depth) } else { left.clone() };
        let shape = ProductShape { rows, depth, columns };
        let output = on_threads(threads, || multiply_large(shape, &given, is_transposed, &right, Precision::F32));
        assert_close("the product", &output, &product(&widen(&left), &right, depth));
    }

    #[test]
    fn a_rounded_output_gives_the_next_layer_the_same_bits(
        (rows, inputs, vectors, function) in (1..20usize, 1..9usize, 1..8usize, any_function()),
        (threads, seed) in (any_threads(), any::<u64>()),
    ) {
        let (mut random, hidden) = (Random::new(seed), 16 * vectors);
        let [first, second] = [[2 * inputs, hidden], [hidden, 3]].map(|[inputs, outputs]| {
            let layer = Layer { conv: Convolution::linear(rows, inputs, outputs), function };
            PackedLayer::new(layer, &random.values(inputs * outputs), &random.values(outputs), 1, Precision::Bf16)
        });
        let input = random.values(rows * 2 * inputs);
        let run = |is_rounded: bool| {
            let hidden = first.run_rounded(Operands { input: &input, gate: None, residual: None }, Rounded { input: false, output: is_rounded });
            let output = second.run_rounded(Operands { input: &hidden, gate: None, residual: None }, Rounded { input: is_rounded, output: false });
            Vec::from_iter(output.iter().map(|value| value.to_bits()))
        };
        prop_assert!(first.can_round().output || crate::simd::lanes() == 1);
        prop_assert_eq!(on_threads(threads, || run(first.can_round().output)), run(false));
    }

    #[test]
    fn attention_and_its_parts_match_naive_loops(
        (rows, depth, columns, value_width) in (1..110usize, 1..40usize, 1..40usize, 1..20usize),
        (sets, heads, first, gap) in (1..3usize, 1..3usize, 0..3usize, 0..3usize),
        (threads, has_bias, seed) in (any_threads(), any::<bool>(), any::<u64>()),
    ) {
        let mut random = Random::new(seed);
        let dense = AttentionShape::dense(ProductShape { rows, depth, columns }, value_width, 1.0);
        let places = dense.sizes().map(|[_, width]| HeadPlace { first, row_len: first + heads * width + gap });
        let shape = AttentionShape { heads, places, scale: 0.7, ..dense };
        let [queries, keys, values] = [0, 1, 2].map(|at| random.values(sets * shape.sizes()[at][0] * places[at].row_len));
        let bias = has_bias.then(|| random.values(columns * rows));
        let (mut all_queries, mut all_keys, mut scores) = (Vec::new(), Vec::new(), Vec::new());
        let mut expected = vec![0.0; sets * rows * heads * value_width];
        for (set, head) in (0..sets * heads).map(|index| (index / heads, index % heads)) {
            let own = |at: usize, values: &[f32]| {
                let [rows, width] = shape.sizes()[at];
                let rows = values.chunks(places[at].row_len).skip(set * rows).take(rows);
                Vec::from_iter(rows.flat_map(|row| &row[first + head * width..][..width]).copied())
            };
            let keys = transposed(&own(1, &keys), depth);
            let plain = product(&widen(&own(0, &queries)), &keys, depth);
            let term = |at: usize| bias.as_ref().map_or(0.0, |bias| bias[at % columns * rows + at / columns].into());
            let biased: Vec<f64> = plain.iter().enumerate().map(|(at, score)| 0.7 * score + term(at)).collect();
            let output = product(&biased.chunks(columns).flat_map(shares).collect::<Vec<_>>(), &own(2, &values), columns);
            for (row, output) in output.chunks(value_width).enumerate() {
                expected[((set * rows + row) * heads + head) * value_width..][..value_width].copy_from_slice(output);
            }
            all_queries.extend(own(0, &queries));
            all_keys.extend(keys);
            scores.extend(plain);
        }
        on_threads(threads, || {
            let [exact, rounded] = [Precision::F32, Precision::Bf16].map(|it| attention(shape, [&queries, &keys, &values], bias.as_deref(), it));
            assert_close("attention", &exact, &expected);
            let worst = rounded.iter().zip(&expected).map(|(&ours, right)| (f64::from(ours) - right).abs()).fold(0.0, f64::max);
            assert!(worst > 0.0 && worst < 0.02, "attention in bf16 is off by {worst}");
            let products = multiply_matrices(shape.scores, &all_queries, &all_keys);
            assert_close("the products", &products, &scores);
            assert_close("softmax", &softmax(&products, columns), &scores.chunks(columns).flat_map(shares).collect::<Vec<_>>());
        });
    }

    #[test]
    fn layer_norm_and_means_match_naive_loops(rows in 1..20usize, width in 1..150usize, seed: u64) {
        let mut random = Random::new(seed);
        // Far from zero, where the mean of the squares less the square of the mean would lose the variance.
        let input: Vec<f32> = random.values(rows * width).iter().map(|value| value + 30.0).collect();
        let [scale, bias] = [(); 2].map(|()| random.values(width));
        let mean = |values: &mut dyn Iterator<Item = f64>, count: usize| values.sum::<f64>() / count as f64;
        let wide = widen(&input);
        let mut expected = Vec::new();
        for row in wide.chunks(width) {
            let centre = mean(&mut row.iter().copied(), width);
            let deviation = (mean(&mut row.iter().map(|value| (value - centre).powi(2)), width) + 0.1).sqrt();
            expected.extend((0..width).map(|at| (row[at] - centre) / deviation * f64::from(scale[at]) + f64::from(bias[at])));
        }
        assert_close("layer norm", &layer_norm(&input, &scale, &bias, 0.1), &expected);
        let columns: Vec<f64> = (0..width).map(|at| mean(&mut wide[at..].iter().step_by(width).copied(), rows)).collect();
        assert_close("the columns' means", &reduce(Reduction::Mean, &input, rows, width), &columns);
    }
}

#[test]
fn functions_are_within_two_millionths_however_far_out() {
    let far = (4..40).flat_map(|power| [1.0, -1.0].map(|sign| sign * 2f32.powi(power)));
    let inputs: Vec<f32> = (-700..700).map(|step| step as f32 / 64.0).chain(far).collect();
    for function in
        FUNCTIONS.into_iter().chain([Function::Erf, Function::Quantize { scale: 0.25, low: -9.0, high: 20.0 }])
    {
        for (&x, &value) in inputs.iter().zip(&map(function, &inputs)[..]) {
            let expected = exactly(function, x.into());
            assert!(
                (f64::from(value) - expected).abs() < 2e-6 * expected.abs().max(1.0),
                "{function:?} of {x} is {value}, not {expected}"
            );
        }
    }
}

#[test]
fn a_nan_is_never_lost() {
    let mut values = vec![1.0; 37];
    for place in [0, 36] {
        values.fill(1.0);
        values[place] = f32::NAN;
        for function in FUNCTIONS.into_iter().chain([Function::Erf]) {
            assert!(map(function, &values)[place].is_nan(), "{function:?}");
        }
        assert!(softmax(&values, 37)[1].is_nan() && reduce(Reduction::Max, &values, 37, 1)[0].is_nan());
        assert!(pool(Pooling::Max, &values, [37, 1, 1], &Sliding { size: [37, 1], ..Sliding::POINT })[0].is_nan());
        for precision in [Precision::F32, Precision::Bf16] {
            let layer = Layer { conv: Convolution::linear(37, 2, 16), function: Function::Relu };
            let input = values.repeat(2);
            let output = PackedLayer::new(layer, &[1.0; 32], &[0.0; 16], 1, precision).run(Operands {
                input: &input,
                gate: None,
                residual: None,
            });
            assert!(output[place / 2 * 16].is_nan());
        }
    }
}

#[test]
fn bf16_rounds_both_operands_to_the_nearest() {
    let mut random = Random::new(1);
    let layer = Layer { conv: Convolution::linear(9, 40, 20), function: Function::Identity };
    let [input, weights, bias] = [360, 800, 20].map(|len| random.values(len));
    let output = PackedLayer::new(layer, &weights, &bias, 1, Precision::Bf16).run(Operands {
        input: &input,
        gate: None,
        residual: None,
    });
    assert_close("the output", &output, &convolve(&layer, &widen(&in_bf16(input)), &in_bf16(weights), &bias, None));
}

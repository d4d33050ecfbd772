//! The CPU kernels against Burn's own operations, over awkward shapes.

use burn::tensor::Tensor;
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::cpu::conv::{Algorithm, Epilogue};
use super::ops::{self, FrozenConv, UnitWeights};
use super::{Activation, Compute, ConvShape, SgdStep, Window, read_back};
use crate::config::Kernels;
use crate::testing::seeded;

struct Values(Pcg64Mcg);

impl Values {
    fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }

    fn take(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.random_range(-1.0..1.0)).collect()
    }

    fn tensor<const D: usize>(&mut self, dims: [usize; D]) -> Tensor<D> {
        Compute::cpu(Kernels::Stock).tensor(self.take(dims.iter().product()), dims)
    }

    fn tracked<const D: usize>(&mut self, dims: [usize; D]) -> Tensor<D> {
        self.tensor(dims).autodiff().require_grad()
    }
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    read_back(tensor).unwrap()
}

#[track_caller]
fn assert_close(actual: &[Vec<f32>], expected: &[Vec<f32>]) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual.len(), expected.len(), "length of result {index}");
        let scale = expected.iter().fold(1.0f32, |most, value| most.max(value.abs()));
        for (a, e) in actual.iter().zip(expected) {
            assert!((a - e).abs() <= 1e-4 * scale, "result {index}: {a} against {e}, scale {scale}");
        }
    }
}

fn any_shape() -> impl Strategy<Value = ConvShape> {
    let channels = || prop_oneof![1..20usize, Just(32), Just(48), Just(64), Just(70)];
    let padding = || (0..3usize, 0..3usize);
    let window = (prop_oneof![Just(1), Just(2), Just(3), Just(7)], 1..4usize, padding(), padding());
    (2..5usize, 4..12usize, 4..12usize, channels(), channels(), 1..4usize, window).prop_map(
        |(batch, height, width, inputs, outputs, groups, (size, stride, vertical, horizontal))| {
            let padding = if size == 1 { [(0, 0); 2] } else { [vertical, horizontal] };
            ConvShape {
                batch,
                height: height + size,
                width: width + size,
                inputs: inputs * groups,
                outputs: outputs * groups,
                groups,
                window: Window { size, stride, padding },
            }
        },
    )
}

fn winograd_shape() -> impl Strategy<Value = ConvShape> {
    let channels = || prop_oneof![Just(16), Just(32), Just(48), Just(64), Just(144), Just(272)];
    (1..7usize, 1..15usize, 1..15usize, channels(), channels()).prop_map(|(batch, height, width, inputs, outputs)| {
        let window = Window { size: 3, stride: 1, padding: [(1, 1); 2] };
        ConvShape { batch, height, width, inputs, outputs, groups: 1, window }
    })
}

/// A unit's three outputs and every gradient. Outputs where `open` is false pass none back.
fn unit_results(
    kernels: Kernels,
    (shape, relu, residual): (ConvShape, bool, bool),
    seed: u64,
    open: Option<&[bool]>,
) -> Vec<Vec<f32>> {
    let mut random = Values::new(seed);
    let input = random.tracked(shape.input_dims());
    let [kernel, gamma, beta] = [shape.weight_len(), shape.outputs, shape.outputs].map(|len| random.tracked([len]));
    let residual = residual.then(|| random.tracked(shape.output_dims()));
    let weights = UnitWeights { kernel: kernel.clone(), gamma: gamma.clone(), beta: beta.clone() };
    let activation = Activation { epsilon: 1e-5, relu };
    let unit = ops::conv_norm(kernels, input.clone(), weights, residual.clone(), shape, activation);
    let mut upstream = random.take(shape.output_len());
    for (value, &open) in upstream.iter_mut().zip(open.unwrap_or(&[])) {
        *value *= f32::from(open);
    }
    let upstream = Compute::cpu(kernels).tensor(upstream, shape.output_dims()).autodiff();
    let gradients = (unit.output.clone() * upstream).sum().backward();
    let mut results = vec![values(unit.output), values(unit.mean), values(unit.variance)];
    results.extend([kernel, gamma, beta].map(|t| values(t.grad(&gradients).unwrap())));
    results.extend([Some(input), residual].iter().flatten().map(|t| values(t.grad(&gradients).unwrap())));
    results
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn training_unit_matches_stock(
        shape in prop_oneof![3 => any_shape(), 1 => winograd_shape()],
        relu: bool,
        residual: bool,
        seed: u64,
    ) {
        prop_assume!(shape.output_pixels() >= 8);
        // Rounding may put a value on either side of the ReLU's kink: those pass no gradient.
        let before_relu = &unit_results(Kernels::Stock, (shape, false, residual), seed, None)[0];
        let open: Vec<bool> = before_relu.iter().map(|value| value.abs() > 1e-3).collect();
        let [tuned, stock] = [Kernels::Tuned, Kernels::Stock]
            .map(|kernels| unit_results(kernels, (shape, relu, residual), seed, Some(&open)));
        assert_close(&tuned, &stock);
    }

    #[test]
    fn frozen_convolution_matches_stock(
        shape in prop_oneof![any_shape(), winograd_shape()],
        relu: bool,
        residual: bool,
        seed: u64,
    ) {
        let [tuned, stock] = [Kernels::Tuned, Kernels::Stock].map(|kernels| {
            let mut random = Values::new(seed);
            let (weights, bias) = (random.tensor([shape.weight_len()]), random.tensor([shape.outputs]));
            let conv = FrozenConv::new(kernels, weights, bias, ConvShape { batch: 8, ..shape }, relu);
            let residual = residual.then(|| random.tensor(shape.output_dims()));
            [values(conv.apply(random.tensor(shape.input_dims()), residual))]
        });
        assert_close(&tuned, &stock);
    }

    #[test]
    fn winograd_matches_direct_in_all_three_passes(shape in winograd_shape(), seed: u64) {
        let mut random = Values::new(seed);
        let [input, weights, gradient] =
            [shape.input_len(), shape.weight_len(), shape.output_len()].map(|len| random.take(len));
        let passes = |algorithm: Algorithm| [
            algorithm.forward(&shape, &input, &algorithm.pack(&shape, &weights), Epilogue::default()),
            algorithm.input_gradient(&shape, &gradient, &weights),
            algorithm.weight_gradient(&shape, &input, &gradient),
        ].map(|buffer| buffer.to_vec());
        let direct = passes(Algorithm::Direct);
        assert_close(&passes(Algorithm::Winograd2), &direct);
        assert_close(&passes(Algorithm::Winograd4), &direct);
    }

    #[test]
    fn max_pool_matches_stock(
        dims in (1..4usize, 3..12usize, 3..12usize, 1..70usize),
        size in 2..4usize,
        stride in 1..3usize,
        padding in [(0..2usize, 0..2usize), (0..2usize, 0..2usize)],
        seed: u64,
    ) {
        let [tuned, stock] = [Kernels::Tuned, Kernels::Stock].map(|kernels| {
            let mut random = Values::new(seed);
            let input = random.tracked::<4>(dims.into());
            let output = ops::max_pool(kernels, input.clone(), Window { size, stride, padding });
            let gradients = (output.clone() * random.tensor(output.dims()).autodiff()).sum().backward();
            [values(output), values(input.grad(&gradients).unwrap())]
        });
        assert_close(&tuned, &stock);
    }

    #[test]
    fn sgd_matches_stock(len in 1..70_000usize, nesterov: bool, seed: u64) {
        let step = SgdStep { rate: 0.3, momentum: 0.9, nesterov, weight_decay: 0.05 };
        let [tuned, stock] = [Kernels::Tuned, Kernels::Stock].map(|kernels| {
            let mut random = Values::new(seed);
            let [weights, velocity, gradient] = [len; 3].map(|len| random.tensor([len]));
            <[_; 2]>::from(ops::sgd_update(kernels, weights, velocity, gradient, step)).map(values)
        });
        assert_close(&tuned, &stock);
    }
}

#[test]
fn gradients_repeat_bit_for_bit() {
    let window = Window { size: 3, stride: 1, padding: [(1, 1); 2] };
    let shape = ConvShape { batch: 32, height: 16, width: 16, inputs: 16, outputs: 32, groups: 1, window };
    for stride in [1, 2] {
        let shape = ConvShape { window: Window { stride, ..window }, ..shape };
        let run = || unit_results(Kernels::Tuned, (shape, true, true), 1, None);
        let first = run();
        assert!((0..5).all(|_| run() == first));
    }
}

#[test]
fn relu_and_pooling_let_a_nan_through() {
    let compute = Compute::cpu(Kernels::Tuned);
    let window = Window { size: 1, stride: 1, padding: [(0, 0); 2] };
    let shape = ConvShape { batch: 1, height: 2, width: 2, inputs: 1, outputs: 16, groups: 1, window };
    let conv = FrozenConv::new(Kernels::Tuned, compute.flat(vec![1.0; 16]), compute.flat(vec![0.0; 16]), shape, true);
    let output = conv.apply(compute.tensor(vec![1.0, f32::NAN, 2.0, -1.0], shape.input_dims()), None);
    let pooled = ops::max_pool(Kernels::Tuned, output, Window { size: 2, ..window });
    assert!(values(pooled).iter().all(|value| value.is_nan()));
}

//! The CPU kernels against Burn's own operations, over awkward shapes.

use burn::tensor::Tensor;
use dawnwatch_kernels::buffer::Buffer;
use dawnwatch_kernels::conv::{Algorithm, Epilogue};
use dawnwatch_testing::seeded;
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::ops::{self, FrozenUnit, Layers, TrainingUnit, Wiring};
use super::{Compute, ConvShape, SgdStep, Summary, UnitShape, Window, read_back};
use crate::config::Kernels;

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

fn any_pool() -> impl Strategy<Value = Window> {
    let padding = || (0..2usize, 0..2usize);
    (2..4usize, 1..3usize, padding(), padding()).prop_map(|(size, stride, down, across)| Window {
        size,
        stride,
        padding: [down, across],
    })
}

fn pointwise([batch, height, width, inputs]: [usize; 4], outputs: usize) -> UnitShape {
    let window = Window { size: 1, stride: 1, padding: [(0, 0); 2] };
    UnitShape {
        conv: ConvShape { batch, height, width, inputs, outputs, groups: 1, window },
        epsilon: 1e-5,
        relu: false,
        pool: None,
    }
}

/// Unit 1 is under test. Unit 0 takes in its input's gradient, and unit 2, which shares that input,
/// its residual's.
#[derive(Clone, Copy, Debug)]
struct Rig {
    shape: UnitShape,
    residual: bool,
    summary: Summary,
}

impl Wiring for Rig {
    fn run<L: Layers>(&self, layers: &mut L, images: L::Value) -> L::Value {
        let input = layers.unit(0, images, None);
        let residual = self.residual.then(|| layers.unit(2, input.clone(), None));
        let output = layers.unit(1, input, residual);
        layers.unit(if self.residual { 3 } else { 2 }, output, None)
    }

    fn summary(&self) -> Summary {
        self.summary
    }
}

impl Rig {
    /// The features, and every unit's moments and gradients.
    fn results(&self, kernels: Kernels, seed: u64) -> Vec<Vec<f32>> {
        let (mut random, conv) = (Values::new(seed), self.shape.conv);
        let mut shapes = vec![pointwise([conv.batch, conv.height, conv.width, 24], conv.inputs), self.shape];
        shapes.extend(self.residual.then_some(UnitShape { relu: false, ..self.shape }));
        // Without its ReLU, every pixel of an image would get one gradient.
        shapes.push(UnitShape { relu: true, ..pointwise(self.shape.output_dims(), 5) });
        let unit = |shape: UnitShape| {
            let parameters =
                [shape.conv.weight_len(), shape.conv.outputs, shape.conv.outputs].map(|len| random.tensor([len]));
            TrainingUnit { shape, parameters, learns: true }
        };
        let (units, mut results): (Vec<_>, _) = (shapes.into_iter().map(unit).collect(), Vec::new());
        let images = random.tensor(units[0].shape.conv.input_dims());
        let (found, _) = ops::differentiate(&Compute::cpu(kernels), (self, &units), images, |features| {
            results.push(values(features.clone().inner()));
            (features * random.tensor([conv.batch, 5]).autodiff()).sum()
        });
        results.extend(found.into_iter().flat_map(|unit| unit.moments.into_iter().chain(unit.gradients)).map(values));
        assert_eq!(results.len(), 1 + 5 * units.len());
        results
    }
}

/// Up to more threads than a small layer has blocks of pixels.
fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

fn any_threads() -> impl Strategy<Value = usize> {
    proptest::sample::select(vec![1, 2, 3, 64])
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_training_step_matches_stock(
        conv in prop_oneof![3 => any_shape(), 1 => winograd_shape()],
        pool in proptest::option::weighted(0.3, any_pool()),
        (relu, residual, by_max) in any::<(bool, bool, bool)>(),
        threads in any_threads(),
        seed: u64,
    ) {
        prop_assume!(conv.output_dims()[1..3].iter().all(|&side| side >= 3));
        let shape = UnitShape { conv, epsilon: 1e-5, relu, pool };
        prop_assume!(shape.output_dims()[..3].iter().product::<usize>() >= 8 && conv.batch > 1);
        let rig = Rig { shape, residual: residual && pool.is_none(), summary: if by_max { Summary::Max } else { Summary::Average } };
        let [tuned, stock] = [Kernels::Tuned, Kernels::Stock].map(|kernels| on_threads(threads, || rig.results(kernels, seed)));
        assert_close(&tuned, &stock);
    }

    #[test]
    fn a_frozen_unit_matches_stock(
        conv in prop_oneof![any_shape(), winograd_shape()],
        pool in proptest::option::weighted(0.3, any_pool()),
        (relu, residual) in any::<(bool, bool)>(),
        threads in any_threads(),
        seed: u64,
    ) {
        let pool = pool.filter(|_| conv.output_dims()[1..3].iter().all(|&side| side >= 3));
        let [tuned, stock] = [Kernels::Tuned, Kernels::Stock].map(|kernels| on_threads(threads, || {
            let mut random = Values::new(seed);
            let shape = UnitShape { conv: ConvShape { batch: 8, ..conv }, epsilon: 0.0, relu, pool };
            let unit = FrozenUnit::new(&Compute::cpu(kernels), random.take(conv.weight_len()), random.take(conv.outputs), shape);
            let residual = residual.then(|| random.tensor(conv.output_dims()));
            let output = unit.apply(random.tensor(conv.input_dims()), residual);
            let [average, most] = [Summary::Average, Summary::Max].map(|summary| values(ops::summarise(kernels, output.clone(), summary)));
            [values(output), average, most]
        }));
        assert_close(&tuned, &stock);
    }

    #[test]
    fn winograd_matches_direct_in_all_three_passes(shape in winograd_shape(), seed: u64) {
        let mut random = Values::new(seed);
        let [input, weights, gradient] =
            [shape.input_len(), shape.weight_len(), shape.output_len()].map(|len| random.take(len));
        let passes = |algorithm: Algorithm| [
            algorithm.forward(&shape, &input, &algorithm.pack(&shape, &weights), Epilogue::default()),
            algorithm.input_gradient(&shape, &gradient, &weights, None),
            algorithm.input_gradient(&shape, &gradient, &weights, Some(Buffer::copy_of(&input))),
            algorithm.weight_gradient(&shape, &input, &gradient),
        ].map(|buffer| buffer.to_vec());
        let direct = passes(Algorithm::Direct);
        for algorithm in [Algorithm::Winograd2, Algorithm::Winograd3, Algorithm::Winograd4] {
            assert_close(&passes(algorithm), &direct);
        }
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
        let conv = ConvShape { window: Window { stride, ..window }, ..shape };
        let rig = Rig {
            shape: UnitShape { conv, epsilon: 1e-5, relu: true, pool: None },
            residual: true,
            summary: Summary::Average,
        };
        for threads in [2, 64] {
            let run = || on_threads(threads, || rig.results(Kernels::Tuned, 1));
            let first = run();
            assert!((0..3).all(|_| run() == first));
        }
    }
}

#[test]
fn relu_and_pooling_let_a_nan_through() {
    let (compute, plain) = (Compute::cpu(Kernels::Tuned), pointwise([1, 2, 2, 1], 16));
    let shape = UnitShape { relu: true, pool: Some(Window { size: 2, ..plain.conv.window }), ..plain };
    let unit = FrozenUnit::new(&compute, vec![1.0; 16], vec![0.0; 16], shape);
    let output = unit.apply(compute.tensor(vec![1.0, f32::NAN, 2.0, -1.0], shape.conv.input_dims()), None);
    assert!(values(ops::summarise(Kernels::Tuned, output, Summary::Max)).iter().all(|value| value.is_nan()));
}

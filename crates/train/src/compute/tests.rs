//! The CPU kernels against Burn's own operations, over awkward shapes.

use burn::tensor::Tensor;
use dawnwatch_core::config::Kernels;
use dawnwatch_kernels::{
    Algorithm, BackwardPass, ConvShape, GlobalPool, InputGradient, Nonlinearity, Precision, UnitShape, Window,
    WriteMode,
};
use dawnwatch_models::builtin::{Layers, Wiring};
use dawnwatch_testing::seeded;
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::ops;
use super::step::TrainingUnit;
use super::{Compute, Parameters, SgdStep, read_back};

struct Random(Pcg64Mcg);

impl Random {
    fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }

    fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.random_range(-1.0..1.0)).collect()
    }

    fn tensor<const D: usize>(&mut self, dims: [usize; D]) -> Tensor<D> {
        Compute::cpu(Kernels::Stock).tensor(self.values(dims.iter().product()), dims)
    }
}

fn read<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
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

fn pointwise(input: [usize; 4], outputs: usize) -> UnitShape {
    let [batch, height, width, inputs] = input;
    let window = Window { size: 1, stride: 1, padding: [(0, 0); 2] };
    UnitShape {
        conv: ConvShape { batch, height, width, inputs, outputs, groups: 1, window },
        epsilon: 1e-5,
        nonlinearity: Nonlinearity::Identity,
        pool: None,
        pools_first: false,
    }
}

/// Unit 1 is under test. Unit 0 takes in its input's gradient, and unit 2, which shares that input,
/// its residual's.
#[derive(Clone, Copy, Debug)]
struct TestNetwork {
    shape: UnitShape,
    residual: bool,
    summary: GlobalPool,
}

impl Wiring for TestNetwork {
    fn run<L: Layers>(&self, layers: &mut L, images: L::Value) -> L::Value {
        let input = layers.unit(0, images, None);
        let residual = self.residual.then(|| layers.unit(2, input.clone(), None));
        let output = layers.unit(1, input, residual);
        layers.unit(if self.residual { 3 } else { 2 }, output, None)
    }

    fn summary(&self) -> GlobalPool {
        self.summary
    }
}

impl TestNetwork {
    fn units(&self, random: &mut Random) -> Vec<TrainingUnit> {
        let conv = self.shape.conv;
        let mut shapes = vec![pointwise([conv.batch, conv.height, conv.width, 24], conv.inputs), self.shape];
        if self.residual {
            shapes.push(UnitShape { nonlinearity: Nonlinearity::Identity, ..self.shape });
        }
        // Without its ReLU, every pixel of an image would get one gradient.
        shapes.push(UnitShape { nonlinearity: Nonlinearity::Relu, ..pointwise(self.shape.output_dims(), 5) });
        let mut units = Vec::new();
        for shape in shapes {
            let parameters = Parameters {
                kernel: random.tensor([shape.conv.weight_len()]),
                gamma: random.tensor([shape.conv.outputs]),
                beta: random.tensor([shape.conv.outputs]),
            };
            units.push(TrainingUnit { shape, parameters, learns: true });
        }
        units
    }

    /// The features, every unit's gradients in the order that they come, and its mean and variance.
    fn results(&self, kernels: Kernels, seed: u64) -> Vec<Vec<f32>> {
        let mut random = Random::new(seed);
        let units = self.units(&mut random);
        let images = random.tensor(units[0].shape.conv.input_dims());
        let mut results = Vec::new();
        let head = |features: Tensor<2>| {
            results.push(read(features.clone().inner()));
            (features * random.tensor([self.shape.conv.batch, 5]).autodiff()).sum()
        };
        let mut gradients = Vec::new();
        let take = |_, found: Parameters<_>| gradients.extend(found.map(read).into_array());
        let step = ops::differentiate(&Compute::cpu(kernels), self, &units, images, head, take);
        results.extend(gradients);
        for statistics in step.statistics {
            results.extend([read(statistics.mean), read(statistics.variance)]);
        }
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
        nonlinearity in proptest::sample::select(&[Nonlinearity::Identity, Nonlinearity::Relu, Nonlinearity::Gelu]),
        (pools_first, residual, by_max) in any::<(bool, bool, bool)>(),
        threads in any_threads(),
        seed: u64,
    ) {
        prop_assume!(conv.output_dims()[1..3].iter().all(|&side| side >= 3));
        let shape = UnitShape { conv, epsilon: 1e-5, nonlinearity, pool, pools_first };
        prop_assume!(shape.output_dims()[..3].iter().product::<usize>() >= 8 && conv.batch > 1);
        let summary = if by_max { GlobalPool::Max } else { GlobalPool::Average };
        let residual = residual && pool.is_none() && nonlinearity != Nonlinearity::Gelu;
        let network = TestNetwork { shape, residual, summary };
        let results = |kernels| on_threads(threads, || network.results(kernels, seed));
        assert_close(&results(Kernels::Tuned), &results(Kernels::Stock));
    }

    #[test]
    fn winograd_matches_direct_in_all_three_passes(shape in winograd_shape(), seed: u64) {
        let mut random = Random::new(seed);
        let input = random.values(shape.input_len());
        let weights = random.values(shape.weight_len());
        let gradient = random.values(shape.output_len());
        let passes = |algorithm: Algorithm| {
            let output = algorithm.forward(&shape, &input, &algorithm.pack(&shape, &weights));
            let weights = &algorithm.pack_reversed(&shape, &weights);
            let mut values = input.clone();
            let input_gradient = Some(InputGradient { weights, values: &mut values, mode: WriteMode::Add });
            let kernel = algorithm.backward(BackwardPass { shape: &shape, input: &input, gradient: &gradient, input_gradient });
            [output.to_vec(), values, kernel.to_vec()]
        };
        let direct = passes(Algorithm::Direct(Precision::F32));
        for winograd in [Algorithm::Winograd2, Algorithm::Winograd3, Algorithm::Winograd4] {
            assert_close(&passes(winograd(Precision::F32)), &direct);
        }
    }

    #[test]
    fn sgd_matches_stock(len in 1..70_000usize, nesterov: bool, filters in proptest::option::of(1..9000usize), seed: u64) {
        let step = SgdStep { rate: 0.3, momentum: 0.9, nesterov, weight_decay: 0.05, relative_to_filters: filters };
        let results = |kernels| {
            let mut random = Random::new(seed);
            let weights = random.tensor([len]);
            let velocity = random.tensor([len]);
            let gradient = random.tensor([len]);
            let (weights, velocity) = ops::sgd_update(kernels, weights, velocity, gradient, step);
            [read(weights), read(velocity)]
        };
        assert_close(&results(Kernels::Tuned), &results(Kernels::Stock));
    }
}

#[test]
fn gradients_repeat_bit_for_bit() {
    let window = Window { size: 3, stride: 1, padding: [(1, 1); 2] };
    let shape = ConvShape { batch: 32, height: 16, width: 16, inputs: 16, outputs: 32, groups: 1, window };
    for stride in [1, 2] {
        let conv = ConvShape { window: Window { stride, ..window }, ..shape };
        let network = TestNetwork {
            shape: UnitShape { conv, epsilon: 1e-5, nonlinearity: Nonlinearity::Relu, pool: None, pools_first: false },
            residual: true,
            summary: GlobalPool::Average,
        };
        for threads in [2, 64] {
            let run = || on_threads(threads, || network.results(Kernels::Tuned, 1));
            let first = run();
            assert!((0..3).all(|_| run() == first));
        }
    }
}

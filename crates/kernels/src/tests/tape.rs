use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{
    POINTWISE, Random, THREE_BY_THREE, any_nonlinearity, any_pool, any_summary, any_threads, assert_close, conv_shape,
    on_threads, reference, widen,
};
use crate::shape::len_of;
use crate::{GlobalPool, Nonlinearity, Parameters, Precision, Tape, Unit, UnitShape, Window};

/// Closer to a ReLU's corner or to a tie than this, rounding could send a gradient another way.
const SMALLEST_MARGIN: f64 = 1e-5;

#[derive(Clone, Copy, Debug)]
enum Block {
    /// One unit whose input is also its residual.
    Single,
    /// Two units around an identity shortcut.
    Identity,
    /// Two units around a projection, which halve the map.
    Projected,
    /// One unit without a shortcut.
    Plain(Nonlinearity),
}

#[derive(Clone, Debug)]
struct Case {
    images: [usize; 4],
    channels: usize,
    stem_pool: Option<Window>,
    pools_first: bool,
    stem_nonlinearity: Nonlinearity,
    stem_learns: bool,
    blocks: Vec<Block>,
    summary: GlobalPool,
    seed: u64,
}

fn any_case() -> impl Strategy<Value = Case> {
    // The larger batches are cut into parts and slabs.
    let images = (prop_oneof![3..5usize, 16..20usize], 5..9usize, 5..9usize, Just(3)).prop_map(<[usize; 4]>::from);
    // Sixteen channels allow Winograd's algorithm.
    let channels = prop_oneof![2 => 4..10usize, 1 => Just(16)];
    let stem = (proptest::option::weighted(0.5, any_pool()), any::<bool>(), any_nonlinearity(), any::<bool>());
    let plain = any_nonlinearity().prop_map(Block::Plain);
    let block = prop_oneof![Just(Block::Single), Just(Block::Identity), Just(Block::Projected), plain];
    let blocks = proptest::collection::vec(block, 0..4);
    (images, channels, stem, blocks, any_summary(), any::<u64>()).prop_map(
        |(images, channels, stem, blocks, summary, seed)| {
            let (stem_pool, pools_first, stem_nonlinearity, stem_learns) = stem;
            Case { images, channels, stem_pool, pools_first, stem_nonlinearity, stem_learns, blocks, summary, seed }
        },
    )
}

/// Activations are numbered from the images, so layer `n` gives activation `n + 1`.
struct Layer {
    shape: UnitShape,
    parameters: Parameters<Vec<f32>>,
    learns: bool,
    input: usize,
    residual: Option<usize>,
}

struct Network {
    layers: Vec<Layer>,
    /// Of each activation.
    dims: Vec<[usize; 4]>,
    images: Vec<f32>,
    summary: GlobalPool,
    summary_gradient: Vec<f32>,
}

/// The summary, each layer's mean and variance, and then the gradients of each layer that learns.
type Results<T> = Vec<Vec<T>>;

impl Network {
    fn new(case: &Case) -> Self {
        let mut random = Random::new(case.seed);
        let mut network = Self {
            layers: Vec::new(),
            dims: vec![case.images],
            images: random.values(len_of(case.images)),
            summary: case.summary,
            summary_gradient: random.values(case.images[0] * case.channels),
        };
        let mut push = |input: usize, window, pool, nonlinearity, residual| {
            let conv = conv_shape(network.dims[input], case.channels, window);
            let shape = UnitShape { conv, epsilon: 1e-2, nonlinearity, pool, pools_first: case.pools_first };
            let lens = Parameters { kernel: conv.weight_len(), gamma: case.channels, beta: case.channels };
            let learns = case.stem_learns || input > 0;
            network.layers.push(Layer {
                shape,
                parameters: lens.map(|len| random.values(len)),
                learns,
                input,
                residual,
            });
            network.dims.push(shape.output_dims());
            network.layers.len()
        };
        let mut last = push(0, THREE_BY_THREE, case.stem_pool, case.stem_nonlinearity, None);
        for block in &case.blocks {
            last = match block {
                Block::Plain(nonlinearity) => push(last, THREE_BY_THREE, None, *nonlinearity, None),
                Block::Single => push(last, THREE_BY_THREE, None, Nonlinearity::Relu, Some(last)),
                Block::Identity => {
                    let inner = push(last, POINTWISE, None, Nonlinearity::Relu, None);
                    push(inner, THREE_BY_THREE, None, Nonlinearity::Relu, Some(last))
                }
                Block::Projected => {
                    let shortcut = push(last, Window { stride: 2, ..POINTWISE }, None, Nonlinearity::Identity, None);
                    let inner = push(last, Window { stride: 2, ..THREE_BY_THREE }, None, Nonlinearity::Relu, None);
                    push(inner, POINTWISE, None, Nonlinearity::Relu, Some(shortcut))
                }
            };
        }
        network
    }

    fn run_on_tape(&self, large_output: usize) -> Results<f32> {
        let (mut tape, images) = Tape::new(&self.images, self.dims[0], large_output);
        let mut activations = vec![images];
        let mut results = Vec::new();
        for layer in &self.layers {
            let unit = Unit {
                shape: layer.shape,
                parameters: layer.parameters.as_ref().map(Vec::as_slice),
                learns: layer.learns,
                precision: Precision::F32,
            };
            let residual = layer.residual.map(|index| activations[index]);
            let output = tape.forward(unit, activations[layer.input], residual);
            results.extend([output.mean.to_vec(), output.variance.to_vec()]);
            activations.push(output.activation);
        }
        let last = activations.pop().unwrap();
        results.insert(0, tape.global_pool(last, self.summary).to_vec());
        let from_the_last: Vec<_> = tape.backward(last, self.summary, &self.summary_gradient).flatten().collect();
        for gradients in from_the_last.into_iter().rev() {
            results.extend(gradients.map(|gradient| gradient.to_vec()).into_array());
        }
        results
    }

    /// `None` if rounding could change the way of a gradient.
    fn run_naively(&self) -> Option<Results<f64>> {
        let mut activations = vec![widen(&self.images)];
        let mut passes = Vec::new();
        for layer in &self.layers {
            let pass = NaivePass::new(layer, &activations)?;
            activations.push(pass.output.clone());
            passes.push(pass);
        }
        let last = &activations[self.layers.len()];
        let dims = self.dims[self.layers.len()];
        if self.summary == GlobalPool::Max && has_near_tie(last, dims[3], &reference::image_regions(dims)) {
            return None;
        }
        let mut results = vec![reference::global_pool(self.summary, last, dims)];
        results.extend(passes.iter().flat_map(|pass| [pass.norm.mean.clone(), pass.norm.variance.clone()]));

        let mut gradients: Vec<_> = activations.iter().map(|values| vec![0.0; values.len()]).collect();
        gradients[self.layers.len()] =
            reference::summary_gradient(self.summary, last, dims, &widen(&self.summary_gradient));
        let mut learnt = Vec::new();
        for (layer, pass) in self.layers.iter().zip(&passes).rev() {
            let gradient = gradients.pop().unwrap();
            let parameters = pass.reverse(layer, &activations[layer.input], gradient, &mut gradients);
            if layer.learns {
                learnt.push(parameters);
            }
        }
        results.extend(learnt.into_iter().rev().flat_map(Parameters::into_array));
        Some(results)
    }
}

/// Exact ties do not count: they are a ReLU's zeros, which pass no gradient on.
fn has_near_tie(values: &[f64], channels: usize, regions: &[Vec<usize>]) -> bool {
    reference::argmax(values, channels, regions).into_iter().enumerate().any(|(index, largest)| {
        let mut gaps =
            regions[index / channels].iter().map(|pixel| values[largest] - values[pixel * channels + index % channels]);
        gaps.any(|gap| gap > 0.0 && gap < SMALLEST_MARGIN)
    })
}

/// A max pool's choices, or none.
struct NaivePool {
    indices: Vec<usize>,
    input_len: usize,
}

impl NaivePool {
    /// `None` near a tie.
    fn new(values: &[f64], dims: [usize; 4], window: Option<Window>) -> Option<Self> {
        let input_len = values.len();
        let Some(window) = window else { return Some(Self { indices: (0..input_len).collect(), input_len }) };
        let regions = reference::pool_regions(dims, window);
        let indices = reference::argmax(values, dims[3], &regions);
        (!has_near_tie(values, dims[3], &regions)).then_some(Self { indices, input_len })
    }

    fn reverse(&self, gradient: &[f64]) -> Vec<f64> {
        reference::scatter(gradient, &self.indices, self.input_len)
    }
}

/// One layer, computed in the order of its definition.
struct NaivePass {
    early_pool: NaivePool,
    norm: reference::BatchNorm,
    late_pool: NaivePool,
    before_nonlinearity: Vec<f64>,
    output: Vec<f64>,
}

impl NaivePass {
    fn new(layer: &Layer, activations: &[Vec<f64>]) -> Option<Self> {
        let UnitShape { conv, epsilon, nonlinearity, pool, pools_first } = layer.shape;
        let Parameters { kernel, gamma, beta } = layer.parameters.as_ref().map(|values| widen(values));
        let convolved = reference::convolve(&conv, &activations[layer.input], &kernel);
        let early_pool = NaivePool::new(&convolved, conv.output_dims(), pool.filter(|_| pools_first))?;
        let norm =
            reference::BatchNorm::new(&reference::gather(&convolved, &early_pool.indices), &gamma, &beta, epsilon);
        let late_pool = NaivePool::new(&norm.output, conv.output_dims(), pool.filter(|_| !pools_first))?;
        let mut before_nonlinearity = reference::gather(&norm.output, &late_pool.indices);
        if let Some(residual) = layer.residual {
            before_nonlinearity = reference::add(&before_nonlinearity, &activations[residual]);
        }
        if nonlinearity == Nonlinearity::Relu && before_nonlinearity.iter().any(|value| value.abs() < SMALLEST_MARGIN) {
            return None;
        }
        let output = reference::apply(nonlinearity, &before_nonlinearity);
        Some(Self { early_pool, norm, late_pool, before_nonlinearity, output })
    }

    /// Adds to the gradients of the `earlier` activations, and returns those of the parameters.
    fn reverse(
        &self,
        layer: &Layer,
        input: &[f64],
        gradient: Vec<f64>,
        earlier: &mut [Vec<f64>],
    ) -> Parameters<Vec<f64>> {
        let gradient = reference::reverse(layer.shape.nonlinearity, &self.before_nonlinearity, &gradient);
        if let Some(residual) = layer.residual {
            earlier[residual] = reference::add(&earlier[residual], &gradient);
        }
        let norm = self.norm.gradients(&self.late_pool.reverse(&gradient));
        let convolved = self.early_pool.reverse(&norm.input);
        let conv = reference::conv_gradients(&layer.shape.conv, input, &widen(&layer.parameters.kernel), &convolved);
        earlier[layer.input] = reference::add(&earlier[layer.input], &conv.input);
        Parameters { kernel: conv.weights, gamma: norm.gamma, beta: norm.beta }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_training_step_whether_outputs_are_kept_or_recomputed(case in any_case(), threads in any_threads()) {
        let network = Network::new(&case);
        let Some(expected) = network.run_naively() else { return Err(TestCaseError::reject("too close to a tie")) };
        let kept = on_threads(threads, || network.run_on_tape(usize::MAX));
        prop_assert_eq!(kept.len(), expected.len());
        for (index, (found, expected)) in kept.iter().zip(&expected).enumerate() {
            assert_close(&format!("result {index}"), found, expected);
        }
        let recomputed = on_threads(threads, || network.run_on_tape(0));
        prop_assert_eq!(recomputed, kept);
    }
}

/// The random cases are too small for a part to have several slabs.
#[test]
fn a_training_step_in_many_slabs() {
    let halving = Some(Window { size: 2, stride: 2, padding: [(0, 0); 2] });
    let blocks = [vec![Block::Plain(Nonlinearity::Gelu)], vec![Block::Identity], vec![Block::Projected]];
    for (index, blocks) in blocks.into_iter().enumerate() {
        let case = |seed| Case {
            images: [10, 31 + index % 2, 32, 3],
            channels: 16,
            stem_pool: halving,
            pools_first: index == 1,
            stem_nonlinearity: Nonlinearity::Gelu,
            stem_learns: true,
            blocks: blocks.clone(),
            summary: GlobalPool::Average,
            seed,
        };
        let far_from_ties = |seed| {
            let network = Network::new(&case(seed));
            Some((network.run_naively()?, network))
        };
        let (expected, network) = (0..100).find_map(far_from_ties).unwrap();
        for threads in [1, 2] {
            for (found, expected) in on_threads(threads, || network.run_on_tape(0)).iter().zip(&expected) {
                assert_close(&format!("a result of {blocks:?}"), found, expected);
            }
        }
    }
}

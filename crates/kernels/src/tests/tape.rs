use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{
    POINTWISE, Random, THREE_BY_THREE, any_pool, any_summary, any_threads, assert_close, conv_shape, on_threads,
    reference, widen,
};
use crate::shape::len_of;
use crate::{GlobalPool, Parameters, Tape, Unit, UnitShape, Window};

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
}

#[derive(Clone, Debug)]
struct Case {
    images: [usize; 4],
    channels: usize,
    stem_pool: Option<Window>,
    stem_learns: bool,
    blocks: Vec<Block>,
    summary: GlobalPool,
    seed: u64,
}

fn any_case() -> impl Strategy<Value = Case> {
    let images = (3..5usize, 5..8usize, 5..8usize, Just(3)).prop_map(<[usize; 4]>::from);
    // Sixteen channels allow Winograd's algorithm.
    let channels = prop_oneof![2 => 4..10usize, 1 => Just(16)];
    let stem_pool = proptest::option::weighted(0.4, any_pool());
    let block = prop_oneof![Just(Block::Single), Just(Block::Identity), Just(Block::Projected)];
    let blocks = proptest::collection::vec(block, 0..4);
    (images, channels, stem_pool, any::<bool>(), blocks, any_summary(), any::<u64>()).prop_map(
        |(images, channels, stem_pool, stem_learns, blocks, summary, seed)| Case {
            images,
            channels,
            stem_pool,
            stem_learns,
            blocks,
            summary,
            seed,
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
        let mut push = |input: usize, window, pool, relu, residual| {
            let conv = conv_shape(network.dims[input], case.channels, window);
            let shape = UnitShape { conv, epsilon: 1e-2, relu, pool };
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
        let mut last = push(0, THREE_BY_THREE, case.stem_pool, true, None);
        for block in &case.blocks {
            last = match block {
                Block::Single => push(last, THREE_BY_THREE, None, true, Some(last)),
                Block::Identity => {
                    let inner = push(last, POINTWISE, None, true, None);
                    push(inner, THREE_BY_THREE, None, true, Some(last))
                }
                Block::Projected => {
                    let shortcut = push(last, Window { stride: 2, ..POINTWISE }, None, false, None);
                    let inner = push(last, Window { stride: 2, ..THREE_BY_THREE }, None, true, None);
                    push(inner, POINTWISE, None, true, Some(shortcut))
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
            };
            let residual = layer.residual.map(|index| activations[index].clone());
            let output = tape.forward(unit, activations[layer.input].clone(), residual);
            results.extend([output.mean.to_vec(), output.variance.to_vec()]);
            activations.push(output.activation);
        }
        let last = activations.pop().unwrap();
        results.insert(0, last.global_pool(self.summary).to_vec());
        for gradients in tape.backward(last, self.summary, &self.summary_gradient).into_iter().flatten() {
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

/// One layer, computed in the order of its definition.
struct NaivePass {
    norm: reference::BatchNorm,
    before_relu: Vec<f64>,
    pooled_indices: Option<Vec<usize>>,
    output: Vec<f64>,
}

impl NaivePass {
    fn new(layer: &Layer, activations: &[Vec<f64>]) -> Option<Self> {
        let UnitShape { conv, epsilon, relu, pool } = layer.shape;
        let Parameters { kernel, gamma, beta } = layer.parameters.as_ref().map(|values| widen(values));
        let convolved = reference::convolve(&conv, &activations[layer.input], &kernel);
        let norm = reference::BatchNorm::new(&convolved, &gamma, &beta, epsilon);
        let before_relu = match layer.residual {
            Some(residual) => reference::add(&norm.output, &activations[residual]),
            None => norm.output.clone(),
        };
        if relu && before_relu.iter().any(|value| value.abs() < SMALLEST_MARGIN) {
            return None;
        }
        let mut output = if relu { reference::relu(&before_relu) } else { before_relu.clone() };
        let mut pooled_indices = None;
        if let Some(window) = pool {
            let regions = reference::pool_regions(conv.output_dims(), window);
            if has_near_tie(&output, conv.outputs, &regions) {
                return None;
            }
            let indices = reference::argmax(&output, conv.outputs, &regions);
            output = reference::gather(&output, &indices);
            pooled_indices = Some(indices);
        }
        Some(Self { norm, before_relu, pooled_indices, output })
    }

    /// Adds to the gradients of the `earlier` activations, and returns those of the parameters.
    fn reverse(
        &self,
        layer: &Layer,
        input: &[f64],
        mut gradient: Vec<f64>,
        earlier: &mut [Vec<f64>],
    ) -> Parameters<Vec<f64>> {
        if let Some(indices) = &self.pooled_indices {
            gradient = reference::scatter(&gradient, indices, self.before_relu.len());
        }
        if layer.shape.relu {
            gradient = reference::relu_gradient(&self.before_relu, &gradient);
        }
        if let Some(residual) = layer.residual {
            earlier[residual] = reference::add(&earlier[residual], &gradient);
        }
        let norm = self.norm.gradients(&gradient);
        let conv = reference::conv_gradients(&layer.shape.conv, input, &widen(&layer.parameters.kernel), &norm.input);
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

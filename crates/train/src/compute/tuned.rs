//! The CPU kernels on the tensors of Burn's Flex backend.

use std::collections::BTreeMap;

use burn::backend::flex::Layout;
use burn::backend::tensor::FloatTensor;
use burn::backend::{DType, Flex, Shape, TensorMetadata};
use burn::tensor::Tensor;
use dawnwatch_kernels::inference::{ProductShape, multiply_large};
use dawnwatch_kernels::{Activation, Buffer, LARGE_OUTPUT, Parameters, Precision, SgdStep, Tape, Unit};
use dawnwatch_models::builtin::{Layers, Wiring};

use super::step::{Statistics, StepResult, TrainingUnit};

type Primitive = FloatTensor<Flex>;

fn primitive(buffer: Buffer, shape: impl Into<Shape>) -> Primitive {
    Primitive::new(buffer.into_bytes(), Layout::contiguous(shape.into()), DType::F32)
}

fn tensor<const D: usize>(buffer: Buffer, dims: [usize; D]) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(primitive(buffer, dims))
}

fn flat(buffer: Buffer) -> Tensor<1> {
    let len = buffer.len();
    tensor(buffer, [len])
}

/// A tensor whose values lie in order.
struct Contiguous(Primitive);

impl Contiguous {
    fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        let tensor = tensor.try_into_primitive::<Flex>().expect("the tuned kernels are only chosen for the CPU");
        Self(if tensor.as_slice::<f32>().is_some() { tensor } else { tensor.to_contiguous() })
    }

    fn values(&self) -> &[f32] {
        self.0.as_slice().expect("made contiguous on construction")
    }

    /// Copies first if anything else can see the values.
    fn values_mut(&mut self) -> &mut [f32] {
        if !self.0.is_unique() || self.0.storage::<f32>().len() != self.values().len() {
            self.0 = primitive(Buffer::copy_of(self.values()), self.0.shape());
        }
        self.0.storage_mut()
    }

    fn into_flat(self) -> Tensor<1> {
        Tensor::from_primitive::<Flex>(self.0)
    }
}

pub fn sgd_update(
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    let mut weights = Contiguous::new(weights);
    let mut velocity = Contiguous::new(velocity);
    let gradient = Contiguous::new(gradient);
    dawnwatch_kernels::sgd_update(weights.values_mut(), velocity.values_mut(), gradient.values(), step);
    (weights.into_flat(), velocity.into_flat())
}

pub fn multiply(left: Tensor<2>, is_transposed: bool, right: Tensor<2>, precision: Precision) -> Tensor<2> {
    let [depth, columns] = right.dims();
    let shape = ProductShape { rows: left.dims()[usize::from(is_transposed)], depth, columns };
    let [left, right] = [left, right].map(Contiguous::new);
    tensor(multiply_large(shape, left.values(), is_transposed, right.values(), precision), [shape.rows, columns])
}

/// Adds a CPU tensor's values to `sums`.
pub fn add_on_the_host(tensor: Tensor<1>, sums: &mut [f32]) {
    let tensor = Contiguous::new(tensor);
    for (sum, value) in sums.iter_mut().zip(tensor.values()) {
        *sum += value;
    }
}

/// A CPU tensor in recycled memory.
pub fn copy_on_the_host(values: &[f32]) -> Tensor<1> {
    flat(Buffer::copy_of(values))
}

/// Runs units on a tape.
struct TapeLayers<'a> {
    tape: Tape<'a>,
    units: &'a [TrainingUnit],
    parameters: &'a [Parameters<Contiguous>],
    precision: Precision,
    statistics: BTreeMap<usize, Statistics>,
    /// The indices of the units that have run.
    order: Vec<usize>,
}

impl Layers for TapeLayers<'_> {
    type Value = Activation;

    fn unit(&mut self, index: usize, input: Activation, residual: Option<Activation>) -> Activation {
        let TrainingUnit { shape, learns, .. } = self.units[index];
        let parameters = self.parameters[index].as_ref().map(Contiguous::values);
        let output = self.tape.forward(Unit { shape, parameters, learns, precision: self.precision }, input, residual);
        let statistics =
            Statistics { mean: copy_on_the_host(output.mean), variance: copy_on_the_host(output.variance) };
        self.statistics.insert(index, statistics);
        self.order.push(index);
        output.activation
    }
}

/// The tape differentiates the units, and Burn the head.
pub fn differentiate(
    precision: Precision,
    wiring: &impl Wiring,
    units: &[TrainingUnit],
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
    mut take_gradients: impl FnMut(usize, Parameters<Tensor<1>>),
) -> StepResult {
    let parameters = &units.iter().map(|unit| unit.parameters.clone().map(Contiguous::new)).collect::<Vec<_>>();
    let dims = images.dims();
    let images = Contiguous::new(images);
    let (tape, images) = Tape::new(images.values(), dims, LARGE_OUTPUT);
    let mut layers = TapeLayers { tape, units, parameters, precision, statistics: BTreeMap::new(), order: Vec::new() };
    let last = wiring.run(&mut layers, images);
    let TapeLayers { mut tape, statistics, order, .. } = layers;

    let [batch, .., channels] = last.dims();
    let features = tensor(tape.global_pool(last, wiring.summary()), [batch, channels]).autodiff().require_grad();
    let mut head_gradients = head(features.clone()).backward();
    let feature_gradient = features.grad_remove(&mut head_gradients).expect("the loss depends on the features");
    let unit_gradients = tape.backward(last, wiring.summary(), Contiguous::new(feature_gradient).values());
    for (index, gradients) in order.into_iter().rev().zip(unit_gradients) {
        if let Some(gradients) = gradients {
            take_gradients(index, gradients.map(flat));
        }
    }
    StepResult { statistics: statistics.into_values().collect(), head_gradients }
}

//! The CPU kernels on the tensors of Burn's Flex backend.

use burn::backend::flex::Layout;
use burn::backend::tensor::FloatTensor;
use burn::backend::{DType, Flex, Shape, TensorMetadata};
use burn::tensor::{Gradients, Tensor};
use dawnwatch_kernels::buffer::Buffer;
use dawnwatch_kernels::conv::{Algorithm, Epilogue};
use dawnwatch_kernels::pool::{self, MaxPool};
use dawnwatch_kernels::sgd;
use dawnwatch_kernels::shape::{SgdStep, Summary, UnitShape, Window};
use dawnwatch_kernels::tape::{Tape, Value};

use super::ops::{Layers, TrainingUnit, UnitResult, Wiring};

type Primitive = FloatTensor<Flex>;

fn primitive(buffer: Buffer, shape: impl Into<Shape>) -> Primitive {
    Primitive::new(buffer.into_bytes(), Layout::contiguous(shape.into()), DType::F32)
}

fn tensor<const D: usize>(buffer: Buffer, dims: [usize; D]) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(primitive(buffer, dims))
}

pub fn flat(buffer: Buffer) -> Tensor<1> {
    let len = buffer.len();
    tensor(buffer, [len])
}

/// A tensor whose values lie in order.
struct Dense(Primitive);

impl Dense {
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
}

pub fn frozen_unit(
    algorithm: Algorithm,
    input: Tensor<4>,
    parameters: [Tensor<1>; 2],
    residual: Option<Tensor<4>>,
    shape: UnitShape,
) -> Tensor<4> {
    let ([packed, bias], residual) = (parameters.map(Dense::new), residual.map(Dense::new));
    let epilogue = Epilogue::new(bias.values(), residual.as_ref().map(Dense::values), shape.relu);
    let mut output = algorithm.forward(&shape.conv, Dense::new(input).values(), packed.values(), epilogue);
    if let Some(window) = shape.pool {
        output = MaxPool { input: shape.conv.output_dims(), window }.forward(&output);
    }
    tensor(output, shape.output_dims())
}

pub fn max_pool(input: Tensor<4>, window: Window) -> Tensor<4> {
    let pool = MaxPool { input: input.dims(), window };
    tensor(pool.forward(Dense::new(input).values()), pool.output_dims())
}

pub fn summarise(features: Tensor<4>, summary: Summary) -> Tensor<2> {
    let dims = features.dims();
    tensor(pool::summarise(summary, Dense::new(features).values(), dims), [dims[0], dims[3]])
}

pub fn sgd_update(
    weights: Tensor<1>,
    velocity: Tensor<1>,
    gradient: Tensor<1>,
    step: SgdStep,
) -> (Tensor<1>, Tensor<1>) {
    let [mut weights, mut velocity, gradient] = [weights, velocity, gradient].map(Dense::new);
    sgd::update(weights.values_mut(), velocity.values_mut(), gradient.values(), step);
    [weights, velocity].map(|dense| Tensor::from_primitive::<Flex>(dense.0)).into()
}

/// Adds a CPU tensor's values to `sums`.
pub fn add_on_the_host(tensor: Tensor<1>, sums: &mut [f32]) {
    sums.iter_mut().zip(Dense::new(tensor).values()).for_each(|(sum, value)| *sum += value);
}

/// A CPU tensor in recycled memory.
pub fn copy_on_the_host(values: &[f32]) -> Tensor<1> {
    flat(Buffer::copy_of(values))
}

struct Recording<'a> {
    tape: Tape<'a>,
    units: &'a [TrainingUnit],
    parameters: &'a [[Dense; 3]],
    results: Vec<UnitResult>,
    order: Vec<usize>,
}

impl Layers for Recording<'_> {
    type Value = Value;

    fn unit(&mut self, index: usize, input: Value, residual: Option<Value>) -> Value {
        let (TrainingUnit { shape, learns, .. }, parameters) = (&self.units[index], &self.parameters[index]);
        let (output, moments) =
            self.tape.unit((*shape, *learns), parameters.each_ref().map(Dense::values), input, residual);
        self.results[index].moments = moments.map(|values| flat(Buffer::copy_of(values))).into();
        self.order.push(index);
        output
    }
}

/// The tape differentiates the units, and Burn the head.
pub fn differentiate(
    (wiring, units): (&impl Wiring, &[TrainingUnit]),
    images: Tensor<4>,
    head: impl FnOnce(Tensor<2>) -> Tensor<1>,
) -> (Vec<UnitResult>, Gradients) {
    let parameters: Vec<_> = units.iter().map(|unit| unit.parameters.clone().map(Dense::new)).collect();
    let (dims, results) = (images.dims(), units.iter().map(|_| UnitResult::default()).collect());
    let (tape, images) = Tape::new(Dense::new(images).values(), dims);
    let mut recording = Recording { tape, units, parameters: &parameters, results, order: Vec::new() };
    let last = wiring.run(&mut recording, images);
    let Recording { tape, mut results, order, .. } = recording;

    let features = tensor(last.summary(wiring.summary()), [dims[0], last.dims[3]]).autodiff().require_grad();
    let mut of_head = head(features.clone()).backward();
    let of_features = Dense::new(features.grad_remove(&mut of_head).expect("the loss depends on the features"));
    for (index, gradients) in order.into_iter().zip(tape.backward((last, wiring.summary()), of_features.values())) {
        results[index].gradients = gradients.into_iter().flatten().map(flat).collect();
    }
    (results, of_head)
}

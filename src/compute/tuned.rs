//! The CPU kernels as Burn operations on the Flex backend, with their backward passes.

use std::sync::Arc;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::Layout;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, DType, ExtensionType, Flex, Shape, TensorMetadata, backend_extension};

use super::cpu::buffer::Buffer;
use super::cpu::conv::{Algorithm, Epilogue};
use super::cpu::norm::{Gate, Normalization};
use super::cpu::pool::MaxPool;
use super::cpu::sgd;
use super::shape::{Activation, ConvShape, SgdStep};

type Primitive = FloatTensor<Flex>;

/// An optional tensor, which an extension cannot take as an `Option`.
#[derive(ExtensionType)]
pub enum Residual<B: Backend> {
    Added(FloatTensor<B>),
    Absent,
}

#[backend_extension(Flex)]
pub trait PlainOps: Backend {
    fn pack_weights(weights: FloatTensor<Self>, shape: ConvShape, algorithm: Algorithm) -> FloatTensor<Self>;

    fn packed_conv(
        input: FloatTensor<Self>,
        packed: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        #[extension_type] residual: Residual<Self>,
        shape: ConvShape,
        algorithm: Algorithm,
        relu: bool,
    ) -> FloatTensor<Self>;

    fn sgd_update(
        weights: FloatTensor<Self>,
        velocity: FloatTensor<Self>,
        gradient: FloatTensor<Self>,
        step: SgdStep,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);
}

#[backend_extension(Flex, Autodiff)]
pub trait DifferentiableOps: Backend {
    /// The unit's output, the batch's mean and its biased variance.
    fn conv_norm(
        input: FloatTensor<Self>,
        weights: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        beta: FloatTensor<Self>,
        #[extension_type] residual: Residual<Self>,
        shape: ConvShape,
        activation: Activation,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    fn max_pool(input: FloatTensor<Self>, pool: MaxPool) -> FloatTensor<Self>;
}

fn tensor(buffer: Buffer, shape: impl Into<Shape>) -> Primitive {
    Primitive::new(buffer.into_bytes(), Layout::contiguous(shape.into()), DType::F32)
}

fn flat(buffer: Buffer) -> Primitive {
    let len = buffer.len();
    tensor(buffer, [len])
}

/// A tensor whose values lie in order.
#[derive(Clone, Debug)]
struct Dense(Primitive);

impl Dense {
    fn new(tensor: Primitive) -> Self {
        Self(if tensor.as_slice::<f32>().is_some() { tensor } else { tensor.to_contiguous() })
    }

    fn values(&self) -> &[f32] {
        self.0.as_slice().expect("made contiguous on construction")
    }

    /// Copies first if anything else can see the values.
    fn values_mut(&mut self) -> &mut [f32] {
        if !self.0.is_unique() || self.0.storage::<f32>().len() != self.values().len() {
            self.0 = tensor(Buffer::copy_of(self.values()), self.0.shape());
        }
        self.0.storage_mut()
    }
}

impl Residual<Flex> {
    fn dense(self) -> Option<Dense> {
        match self {
            Self::Added(tensor) => Some(Dense::new(tensor)),
            Self::Absent => None,
        }
    }
}

impl PlainOps for Flex {
    fn pack_weights(weights: Primitive, shape: ConvShape, algorithm: Algorithm) -> Primitive {
        flat(algorithm.pack(&shape, Dense::new(weights).values()))
    }

    fn packed_conv(
        input: Primitive,
        packed: Primitive,
        bias: Primitive,
        residual: Residual<Self>,
        shape: ConvShape,
        algorithm: Algorithm,
        relu: bool,
    ) -> Primitive {
        let ([input, packed, bias], residual) = ([input, packed, bias].map(Dense::new), residual.dense());
        let epilogue = Epilogue { bias: Some(bias.values()), residual: residual.as_ref().map(Dense::values), relu };
        let output = algorithm.forward(&shape, input.values(), packed.values(), epilogue);
        tensor(output, shape.output_dims())
    }

    fn sgd_update(
        weights: Primitive,
        velocity: Primitive,
        gradient: Primitive,
        step: SgdStep,
    ) -> (Primitive, Primitive) {
        let [mut weights, mut velocity, gradient] = [weights, velocity, gradient].map(Dense::new);
        sgd::update(weights.values_mut(), velocity.values_mut(), gradient.values(), step);
        (weights.0, velocity.0)
    }
}

/// A unit's forward pass, with all that its backward pass needs.
#[derive(Clone, Debug)]
struct UnitPass {
    shape: ConvShape,
    relu: bool,
    has_residual: bool,
    input: Dense,
    weights: Dense,
    convolved: Dense,
    normalization: Normalization,
    output: Dense,
}

impl UnitPass {
    fn run(
        operands: [Primitive; 4],
        residual: Option<Dense>,
        shape: ConvShape,
        Activation { epsilon, relu }: Activation,
    ) -> Self {
        let [input, weights, gamma, beta] = operands.map(Dense::new);
        let algorithm = Algorithm::for_training(&shape);
        let packed = algorithm.pack(&shape, weights.values());
        let (convolved, moments) = algorithm.forward_with_moments(&shape, input.values(), &packed);
        let normalization = Normalization::new(&moments, shape.output_pixels(), gamma.values(), beta.values(), epsilon);
        let output = normalization.apply(&convolved, residual.as_ref().map(Dense::values), relu);
        let [convolved, output] = [convolved, output].map(|b| Dense(tensor(b, shape.output_dims())));
        let has_residual = residual.is_some();
        Self { shape, relu, has_residual, input, weights, convolved, normalization, output }
    }

    fn results(&self) -> [Primitive; 3] {
        let Normalization { mean, variance, .. } = &self.normalization;
        [self.output.0.clone(), flat(Buffer::copy_of(mean)), flat(Buffer::copy_of(variance))]
    }
}

impl DifferentiableOps for Flex {
    fn conv_norm(
        input: Primitive,
        weights: Primitive,
        gamma: Primitive,
        beta: Primitive,
        residual: Residual<Self>,
        shape: ConvShape,
        activation: Activation,
    ) -> (Primitive, Primitive, Primitive) {
        UnitPass::run([input, weights, gamma, beta], residual.dense(), shape, activation).results().into()
    }

    fn max_pool(input: Primitive, pool: MaxPool) -> Primitive {
        tensor(pool.forward(Dense::new(input).values(), false).0, pool.output_dims())
    }
}

impl<C: CheckpointStrategy> DifferentiableOps for Autodiff<Flex, C> {
    fn conv_norm(
        input: FloatTensor<Self>,
        weights: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        beta: FloatTensor<Self>,
        residual: Residual<Self>,
        shape: ConvShape,
        activation: Activation,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>) {
        let untracked = FloatTensor::<Self>::new;
        let (residual, residual_node) = match residual {
            Residual::Added(tensor) => {
                let (primitive, node) = tensor.into_parts();
                (Some(Dense::new(primitive)), node)
            }
            Residual::Absent => (None, untracked(beta.primitive().clone()).into_parts().1),
        };
        let [input, weights, gamma, beta] = [input, weights, gamma, beta].map(|t| t.into_parts());
        let pass = UnitPass::run([input.0, weights.0, gamma.0, beta.0], residual, shape, activation);
        let [output, mean, variance] = pass.results();
        let parents = [input.1, weights.1, gamma.1, beta.1, residual_node];
        let output = match UnitBackward.prepare::<C>(parents).compute_bound().stateful() {
            OpsKind::Tracked(operation) => operation.finish(pass, output),
            OpsKind::UnTracked(operation) => operation.finish(output),
        };
        (output, untracked(mean), untracked(variance))
    }

    fn max_pool(input: FloatTensor<Self>, pool: MaxPool) -> FloatTensor<Self> {
        let (input, node) = input.into_parts();
        let (output, winners) = pool.forward(Dense::new(input).values(), true);
        let output = tensor(output, pool.output_dims());
        match PoolBackward.prepare::<C>([node]).compute_bound().stateful() {
            OpsKind::Tracked(operation) => operation.finish((pool, Arc::new(winners)), output),
            OpsKind::UnTracked(operation) => operation.finish(output),
        }
    }
}

#[derive(Debug)]
struct UnitBackward;

impl Backward<Flex, 5> for UnitBackward {
    type State = UnitPass;

    fn backward(self, ops: Ops<UnitPass, 5>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let UnitPass { shape, input, weights, mut convolved, normalization, output, .. } = ops.state;
        let mut gradient = Dense::new(gradients.consume::<Flex>(&ops.node));
        let gate = match (ops.state.relu, ops.state.has_residual) {
            (false, _) => Gate::Open,
            (true, false) => Gate::Recomputed,
            (true, true) => Gate::Output(output.values()),
        };
        let of_norm = normalization.backward(convolved.values_mut(), gradient.values_mut(), gate);
        drop(output);

        let [to_input, to_weights, to_gamma, to_beta, to_residual] = ops.parents;
        match to_residual {
            Some(node) => gradients.register::<Flex>(node.id, gradient.0),
            None => drop(gradient),
        }
        for (parent, values) in [to_gamma, to_beta].into_iter().zip(of_norm) {
            if let Some(node) = parent {
                gradients.register::<Flex>(node.id, flat(Buffer::copy_of(&values)));
            }
        }
        let algorithm = Algorithm::for_training(&shape);
        if let Some(node) = to_weights {
            let values = algorithm.weight_gradient(&shape, input.values(), convolved.values());
            gradients.register::<Flex>(node.id, flat(values));
        }
        if let Some(node) = to_input {
            let values = algorithm.input_gradient(&shape, convolved.values(), weights.values());
            gradients.register::<Flex>(node.id, tensor(values, shape.input_dims()));
        }
    }
}

#[derive(Debug)]
struct PoolBackward;

impl Backward<Flex, 1> for PoolBackward {
    type State = (MaxPool, Arc<Vec<u8>>);

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (pool, winners) = ops.state;
        let gradient = Dense::new(gradients.consume::<Flex>(&ops.node));
        if let [Some(node)] = ops.parents {
            let values = pool.backward(gradient.values(), &winners);
            gradients.register::<Flex>(node.id, tensor(values, pool.input));
        }
    }
}

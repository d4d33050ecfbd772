//! A ResNet's weights as an inference graph.

use std::sync::Arc;

use dawnwatch_core::config::ImageSize;
use dawnwatch_graph::{self as graph, Arithmetic, Convolution, Function, Graph, Id, Op, Pooling, Reduction};
use dawnwatch_kernels::{GlobalPool, Nonlinearity, UnitShape};

use super::weights::{Folded, Weights};
use super::wiring::{Layers, Wiring};

impl Weights {
    /// For images of exactly `size`.
    pub fn into_graph(self, size: ImageSize) -> (Graph, graph::Weights) {
        let Folded { architecture, units, classifier } = self.folded();
        let shapes = architecture.shapes(1, size);
        let mut builder = Builder { graph: Graph::new(size.rgb_len()), weights: Vec::new(), shapes, units };
        let last_map = architecture.run(&mut builder, Graph::INPUT);

        let features = architecture.features();
        let reduction = if architecture.summary == GlobalPool::Max { Reduction::Max } else { Reduction::Mean };
        let shape = vec![builder.graph[last_map].len / features, features];
        let summary = builder.graph.add(Op::Reduce { reduction, shape, is_reduced: vec![true, false] }, &[last_map]);
        builder.graph.output =
            builder.layer(summary, Convolution::linear(1, features, architecture.classes), classifier);
        (builder.graph, builder.weights)
    }
}

struct Builder {
    graph: Graph,
    weights: graph::Weights,
    shapes: Vec<UnitShape>,
    /// Each unit's kernel and bias, until they move into `weights`.
    units: Vec<[Vec<f32>; 2]>,
}

impl Builder {
    fn layer(&mut self, input: Id, conv: Convolution, kernel_and_bias: [Vec<f32>; 2]) -> Id {
        let mut inputs = vec![input];
        for values in kernel_and_bias {
            inputs.push(self.graph.add(Op::Weight { index: self.weights.len(), len: values.len() }, &[]));
            self.weights.push(Arc::new(values));
        }
        self.graph.add(Op::layer(conv), &inputs)
    }
}

impl Layers for Builder {
    type Value = Id;

    fn unit(&mut self, index: usize, input: Id, residual: Option<Id>) -> Id {
        let UnitShape { conv, nonlinearity, pool, .. } = self.shapes[index];
        let parameters = std::mem::take(&mut self.units[index]);
        let mut value = self.layer(input, conv.into(), parameters);
        if let Some(residual) = residual {
            value = self.graph.combine_rows(Arithmetic::Add, value, residual);
        }
        if nonlinearity == Nonlinearity::Relu {
            value = self.graph.add(Op::Map(Function::Relu), &[value]);
        }
        if let Some(window) = pool {
            let [_, image @ ..] = conv.output_dims();
            value = self.graph.add(Op::Pool { pooling: Pooling::Max, image, window: window.into() }, &[value]);
        }
        // Unlike a ReLU, it does not keep the order of values, so it must follow the pool.
        if nonlinearity == Nonlinearity::Gelu {
            value = self.graph.add(Op::Map(Function::Gelu), &[value]);
        }
        value
    }
}

//! A network as a TFLite graph of floats, for one image size.

mod quantize;
#[cfg(test)]
mod tests;

use dawnwatch_core::config::ImageSize;
use dawnwatch_formats::tflite::{Graph, OperatorKind, TensorId, Values};
pub use quantize::quantize;

use dawnwatch_kernels::{GlobalPool, Nonlinearity, UnitShape, Window};

use crate::builtin::{Architecture, Folded, Layers, WindowSpec, Wiring};

pub fn graph(network: Folded, image_size: ImageSize, config: String) -> Graph {
    let Folded { architecture, units, classifier: [weights, bias] } = network;
    let mut graph = Graph { config: Some(config), ..Graph::default() };
    let input = graph.add_tensor("images".into(), &image_size.batch_dims(1), Values::F32(Vec::new()));
    let shapes = architecture.shapes(1, image_size);
    let mut builder = GraphBuilder { architecture: &architecture, shapes, parameters: units, graph };
    let last_map = architecture.run(&mut builder, input);
    let mut graph = builder.graph;

    let width = architecture.features();
    let pool = if architecture.summary == GlobalPool::Max { OperatorKind::Max } else { OperatorKind::Mean };
    let axes = graph.add_tensor("axes".into(), &[2], Values::I32(vec![1, 2]));
    let features = graph.add_operator(pool, &[last_map, axes], "features".into(), &[1, width]);

    let classes = bias.len();
    let weights = graph.add_tensor("fc.weight".into(), &[classes, width], outputs_first(&weights, classes));
    let bias = graph.add_tensor("fc.bias".into(), &[classes], Values::F32(bias));
    let output = graph.add_operator(OperatorKind::Dense, &[features, weights, bias], "logits".into(), &[1, classes]);
    Graph { input, output, ..graph }
}

/// Transposes `[rows, outputs]` to `[outputs, rows]`.
fn outputs_first(values: &[f32], outputs: usize) -> Values {
    Values::F32((0..outputs).flat_map(|output| values[output..].iter().step_by(outputs).copied()).collect())
}

struct GraphBuilder<'a> {
    architecture: &'a Architecture,
    shapes: Vec<UnitShape>,
    /// Each unit's kernel and bias, until they move into the graph.
    parameters: Vec<[Vec<f32>; 2]>,
    graph: Graph,
}

impl GraphBuilder<'_> {
    /// TFLite's operators pad as `SAME` or not at all, so any other padding gets an operator of its own.
    /// Its zeros also suit a max pool, because one that is padded in this way follows a ReLU.
    /// Returns what the operator is to read, and whether it has to apply `SAME`.
    fn pad(&mut self, input: TensorId, dims: [usize; 4], window: Window, name: String) -> (TensorId, bool) {
        let same = window == WindowSpec::same(window.size, window.stride).over(dims);
        if same || window.padding == [(0, 0); 2] {
            return (input, same);
        }
        let [_, height, width, channels] = dims;
        let [(top, bottom), (left, right)] = window.padding;
        let amounts = [0, 0, top, bottom, left, right, 0, 0].map(|pixels| pixels as i32);
        let amounts = self.graph.add_tensor(format!("{name}.amounts"), &[4, 2], Values::I32(amounts.into()));
        let padded_dims = [1, height + top + bottom, width + left + right, channels];
        (self.graph.add_operator(OperatorKind::Pad, &[input, amounts], name, &padded_dims), false)
    }
}

impl Layers for GraphBuilder<'_> {
    type Value = TensorId;

    fn unit(&mut self, index: usize, input: TensorId, residual: Option<TensorId>) -> TensorId {
        let shape = self.shapes[index];
        let UnitShape { conv, nonlinearity, .. } = shape;
        let relu = nonlinearity == Nonlinearity::Relu;
        let conv_name = &self.architecture.units[index].conv_name;
        let named = |part: &str| format!("{conv_name}.{part}");

        let [kernel, bias] = std::mem::take(&mut self.parameters[index]);
        let [size, _, inputs, outputs] = conv.weight_dims();
        let kernel = outputs_first(&kernel, outputs);
        let kernel = self.graph.add_tensor(named("weight"), &[outputs, size, size, inputs], kernel);
        let bias = self.graph.add_tensor(named("bias"), &[outputs], Values::F32(bias));

        let dims = conv.output_dims();
        let (padded, same) = self.pad(input, conv.input_dims(), conv.window, named("padded"));
        let kind = OperatorKind::Conv { stride: conv.window.stride, same, relu: relu && residual.is_none() };
        let mut value = self.graph.add_operator(kind, &[padded, kernel, bias], named("output"), &dims);
        if let Some(residual) = residual {
            value = self.graph.add_operator(OperatorKind::Add { relu }, &[value, residual], named("joined"), &dims);
        }
        if let Some(window) = shape.pool {
            let (padded, same) = self.pad(value, dims, window, named("padded_for_pool"));
            let kind = OperatorKind::MaxPool { size: window.size, stride: window.stride, same };
            value = self.graph.add_operator(kind, &[padded], named("pooled"), &shape.output_dims());
        }
        if nonlinearity == Nonlinearity::Gelu {
            value = self.graph.add_operator(OperatorKind::Gelu, &[value], named("gelu"), &shape.output_dims());
        }
        value
    }
}

//! A network as a TFLite graph of floats, for one image size.

use crate::compute::ops::{Layers, Wiring};
use crate::compute::{Summary, UnitShape, Window};
use crate::model::{Architecture, Folded, Sliding};
use crate::tflite::{Graph, Kind, Values};

/// `[rows, outputs]` as `[outputs, rows]`.
fn outputs_first(values: &[f32], outputs: usize) -> Values {
    Values::F32((0..outputs).flat_map(|output| values[output..].iter().step_by(outputs).copied()).collect())
}

struct Building<'a> {
    architecture: &'a Architecture,
    shapes: Vec<UnitShape>,
    units: Vec<[Vec<f32>; 2]>,
    graph: Graph,
}

/// The window's input, and whether TensorFlow's `SAME` pads it. Any other padding takes an operator,
/// whose zeros also suit a max pool, since that follows a ReLU.
fn padded(
    graph: &mut Graph,
    input: usize,
    dims @ [_, height, width, channels]: [usize; 4],
    window: Window,
    name: String,
) -> (usize, bool) {
    let is_same = window == Sliding::same(window.size, window.stride).over(dims);
    let [(top, bottom), (left, right)] = window.padding;
    if is_same || window.padding == [(0, 0); 2] {
        return (input, is_same);
    }
    let amounts = Values::I32([0, 0, top, bottom, left, right, 0, 0].map(|pixels| pixels as i32).into());
    let amounts = graph.add_tensor(format!("{name}.amounts"), &[4, 2], amounts);
    (
        graph.add_operator(
            Kind::Pad,
            &[input, amounts],
            name,
            &[1, height + top + bottom, width + left + right, channels],
        ),
        false,
    )
}

impl Layers for Building<'_> {
    type Value = usize;

    fn unit(&mut self, index: usize, input: usize, residual: Option<usize>) -> usize {
        let (shape @ UnitShape { conv, relu, .. }, graph) = (self.shapes[index], &mut self.graph);
        let named = |part: &str| format!("{}.{part}", self.architecture.units[index].conv_name);
        let ([kernel, bias], [size, _, inputs, outputs]) = (std::mem::take(&mut self.units[index]), conv.weight_dims());
        let kernel = graph.add_tensor(named("weight"), &[outputs, size, size, inputs], outputs_first(&kernel, outputs));
        let bias = graph.add_tensor(named("bias"), &[outputs], Values::F32(bias));
        let (input, same) = padded(graph, input, conv.input_dims(), conv.window, named("padded"));
        let kind = Kind::Conv { stride: conv.window.stride, same, relu: relu && residual.is_none() };
        let mut value = graph.add_operator(kind, &[input, kernel, bias], named("output"), &conv.output_dims());
        if let Some(residual) = residual {
            value = graph.add_operator(Kind::Add { relu }, &[value, residual], named("joined"), &conv.output_dims());
        }
        let Some(window @ Window { size, stride, .. }) = shape.pool else { return value };
        let (value, same) = padded(graph, value, conv.output_dims(), window, named("padded_for_pool"));
        graph.add_operator(Kind::MaxPool { size, stride, same }, &[value], named("pooled"), &shape.output_dims())
    }
}

pub fn graph(
    Folded { architecture, units, classifier: [weights, bias] }: Folded,
    size: usize,
    config: String,
) -> Graph {
    let mut graph = Graph { config: Some(config), ..Graph::default() };
    let input = graph.add_tensor("images".into(), &[1, size, size, 3], Values::F32(Vec::new()));
    let mut building = Building { architecture: &architecture, shapes: architecture.shapes(1, size), units, graph };
    let (last, mut graph) = (architecture.run(&mut building, input), building.graph);

    let (width, classes, kind) = (
        architecture.features(),
        bias.len(),
        if architecture.summary == Summary::Max { Kind::Max } else { Kind::Mean },
    );
    let axes = graph.add_tensor("axes".into(), &[2], Values::I32(vec![1, 2]));
    let features = graph.add_operator(kind, &[last, axes], "features".into(), &[1, width]);
    let weights = graph.add_tensor("fc.weight".into(), &[classes, width], outputs_first(&weights, classes));
    let bias = graph.add_tensor("fc.bias".into(), &[classes], Values::F32(bias));
    let output = graph.add_operator(Kind::Dense, &[features, weights, bias], "logits".into(), &[1, classes]);
    Graph { input, output, ..graph }
}

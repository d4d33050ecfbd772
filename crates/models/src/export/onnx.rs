//! ONNX, opset 13, with batch norm folded in and free batch, height and width.

use std::f32::consts::SQRT_2;

use dawnwatch_formats::onnx::{Attribute, Axis, Graph, Model, Property, ValueInfo};
use dawnwatch_kernels::{GlobalPool, Nonlinearity};

use crate::builtin::{Architecture, Folded, Layers, Padding, WindowSpec, Wiring};
use crate::checkpoint::embedded::ONNX_KEY;

const IR_VERSION: i64 = 7;
const OPERATOR_SET: i64 = 13;
const INPUT: &str = "images";
const OUTPUT: &str = "logits";

pub fn encode(network: Folded, config: String) -> Vec<u8> {
    let metadata = vec![Property { key: ONNX_KEY.into(), value: config }];
    Model { metadata, ..Model::new(graph(network), IR_VERSION, OPERATOR_SET) }.to_bytes()
}

fn graph(network: Folded) -> Graph {
    let Folded { architecture, units, classifier: [weights, bias] } = network;
    let input_axes = vec![Axis::named("batch"), Axis::with_extent(3), Axis::named("height"), Axis::named("width")];
    let output_axes = vec![Axis::named("batch"), Axis::with_extent(architecture.classes)];
    let mut graph =
        Graph::new("dawnwatch", ValueInfo::floats(INPUT, input_axes), ValueInfo::floats(OUTPUT, output_axes));

    // Each unit has three parameters, of which the kernel is the first.
    let kernel_slots = architecture.parameters().into_iter().step_by(3);
    let mut parameters = Vec::new();
    for (([kernel, bias], slot), unit) in units.into_iter().zip(kernel_slots).zip(&architecture.units) {
        let kernel = graph.add_constant(slot.name.clone(), &slot.shape, &slot.to_pytorch(&kernel));
        let bias = graph.add_constant(format!("{}.bias", unit.conv_name), &[bias.len()], &bias);
        parameters.push([kernel, bias]);
    }
    let mut builder = GraphBuilder { architecture: &architecture, parameters, graph };
    let last_map = architecture.run(&mut builder, INPUT.into());
    let mut graph = builder.graph;

    let pool = if architecture.summary == GlobalPool::Max { "GlobalMaxPool" } else { "GlobalAveragePool" };
    let pooled = graph.add_node(pool, vec![last_map], Vec::new(), "pooled".into());
    let features = graph.add_node("Flatten", vec![pooled], vec![Attribute::int("axis", 1)], "features".into());
    let weights = graph.add_constant("fc.weight".into(), &[architecture.features(), bias.len()], &weights);
    let bias = graph.add_constant("fc.bias".into(), &[bias.len()], &bias);
    graph.add_node("Gemm", vec![features, weights, bias], Vec::new(), OUTPUT.into());
    graph
}

struct GraphBuilder<'a> {
    architecture: &'a Architecture,
    /// The names of each unit's kernel and bias.
    parameters: Vec<[String; 2]>,
    graph: Graph,
}

impl Layers for GraphBuilder<'_> {
    type Value = String;

    fn unit(&mut self, index: usize, input: String, residual: Option<String>) -> String {
        let unit = &self.architecture.units[index];
        let named = |part: &str| format!("{}.{part}", unit.conv_name);
        let [kernel, bias] = self.parameters[index].clone();
        let mut attributes = window_attributes(unit.window);
        attributes.push(Attribute::int("group", unit.groups as i64));
        let mut value = self.graph.add_node("Conv", vec![input, kernel, bias], attributes, named("output"));
        if let Some(residual) = residual {
            value = self.graph.add_node("Add", vec![value, residual], Vec::new(), named("joined"));
        }
        if unit.nonlinearity == Nonlinearity::Relu {
            value = self.graph.add_node("Relu", vec![value], Vec::new(), named("relu"));
        }
        if let Some(pool) = unit.pool {
            value = self.graph.add_node("MaxPool", vec![value], window_attributes(pool), named("pooled"));
        }
        if unit.nonlinearity == Nonlinearity::Gelu {
            value = add_gelu(&mut self.graph, value, &named("gelu"));
        }
        value
    }
}

/// Spelt out as PyTorch spells it, since this operator set has no GELU.
fn add_gelu(graph: &mut Graph, input: String, name: &str) -> String {
    let [root, one, half] = [("root_of_two", SQRT_2), ("one", 1.0), ("half", 0.5)]
        .map(|(part, value)| graph.add_constant(format!("{name}.{part}"), &[], &[value]));
    let mut node =
        |operator, inputs, part: &str| graph.add_node(operator, inputs, Vec::new(), format!("{name}.{part}"));
    let scaled = node("Div", vec![input.clone(), root], "scaled");
    let error_function = node("Erf", vec![scaled], "erf");
    let doubled_share = node("Add", vec![error_function, one], "doubled_share");
    let doubled = node("Mul", vec![input, doubled_share], "doubled");
    node("Mul", vec![doubled, half], "output")
}

fn window_attributes(window: WindowSpec) -> Vec<Attribute> {
    let WindowSpec { size, stride, padding } = window;
    let padding = match padding {
        Padding::Explicit([(top, bottom), (left, right)]) => Attribute::ints("pads", &[top, left, bottom, right]),
        // Without a stride, the padding does not depend on the image's size.
        Padding::Same if stride == 1 => Attribute::ints("pads", &[(size - 1) / 2, (size - 1) / 2, size / 2, size / 2]),
        Padding::Same => Attribute::string("auto_pad", "SAME_UPPER"),
    };
    vec![Attribute::ints("kernel_shape", &[size; 2]), Attribute::ints("strides", &[stride; 2]), padding]
}

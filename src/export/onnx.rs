//! ONNX, opset 13, with batch norm folded in and free batch, height and width.

use prost::Message;

use crate::checkpoint::embedded::{ONNX_KEY, OnnxProperty};
use crate::compute::Summary;
use crate::compute::ops::{Layers, Wiring};
use crate::model::{Architecture, Folded, Padding, Sliding};

const FLOAT: i32 = 1;

#[derive(Message)]
struct Model {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(string, tag = "2")]
    producer: String,
    #[prost(message, required, tag = "7")]
    graph: Graph,
    #[prost(message, required, tag = "8")]
    opset: Opset,
    #[prost(message, required, tag = "14")]
    config: OnnxProperty,
}

#[derive(Message)]
struct Opset {
    #[prost(string, required, tag = "1")]
    domain: String,
    #[prost(int64, tag = "2")]
    version: i64,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "5")]
    constants: Vec<Constant>,
    #[prost(message, required, tag = "11")]
    input: Port,
    #[prost(message, required, tag = "12")]
    output: Port,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, tag = "2")]
    output: String,
    #[prost(string, tag = "4")]
    operator: String,
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    integer: Option<i64>,
    #[prost(string, optional, tag = "4")]
    text: Option<String>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    integers: Vec<i64>,
    /// Which of the three it has.
    #[prost(int32, tag = "20")]
    kind: i32,
}

#[derive(Message)]
struct Constant {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    element: i32,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes, tag = "9")]
    bytes: Vec<u8>,
}

#[derive(Message)]
struct Port {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    kind: PortType,
}

#[derive(Message)]
struct PortType {
    #[prost(message, required, tag = "1")]
    tensor: TensorType,
}

#[derive(Message)]
struct TensorType {
    #[prost(int32, tag = "1")]
    element: i32,
    #[prost(message, required, tag = "2")]
    shape: Shape,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    axes: Vec<Axis>,
}

#[derive(Message)]
struct Axis {
    #[prost(int64, optional, tag = "1")]
    fixed: Option<i64>,
    #[prost(string, optional, tag = "2")]
    free: Option<String>,
}

fn wide(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

/// An axis is a number, or the name of a free one.
fn port(name: &str, axes: &[&str]) -> Port {
    let axis =
        |text: &&str| Axis { fixed: text.parse().ok(), free: text.parse::<i64>().is_err().then(|| (*text).to_owned()) };
    let tensor = TensorType { element: FLOAT, shape: Shape { axes: axes.iter().map(axis).collect() } };
    Port { name: name.into(), kind: PortType { tensor } }
}

fn integer(name: &str, value: usize) -> Attribute {
    Attribute { name: name.into(), integer: Some(value as i64), kind: 2, ..Attribute::default() }
}

fn window(Sliding { size, stride, padding }: Sliding) -> Vec<Attribute> {
    let list = |name: &str, values: &[usize]| Attribute {
        name: name.into(),
        integers: wide(values),
        kind: 7,
        ..Attribute::default()
    };
    let padding = match padding {
        Padding::Explicit([(top, bottom), (left, right)]) => list("pads", &[top, left, bottom, right]),
        Padding::Same if stride == 1 => list("pads", &[(size - 1) / 2, (size - 1) / 2, size / 2, size / 2]),
        Padding::Same => {
            Attribute { name: "auto_pad".into(), text: Some("SAME_UPPER".into()), kind: 3, ..Attribute::default() }
        }
    };
    vec![list("kernel_shape", &[size; 2]), list("strides", &[stride; 2]), padding]
}

impl Graph {
    fn constant(&mut self, name: String, shape: &[usize], values: &[f32]) -> String {
        self.constants.push(Constant {
            shape: wide(shape),
            element: FLOAT,
            name: name.clone(),
            bytes: bytemuck::cast_slice(values).to_vec(),
        });
        name
    }

    fn node(&mut self, operator: &str, inputs: Vec<String>, attributes: Vec<Attribute>, output: String) -> String {
        self.nodes.push(Node { inputs, output: output.clone(), operator: operator.into(), attributes });
        output
    }
}

struct Building<'a> {
    architecture: &'a Architecture,
    /// Each unit's kernel and bias, by name.
    parameters: Vec<[String; 2]>,
    graph: Graph,
}

impl Layers for Building<'_> {
    type Value = String;

    fn unit(&mut self, index: usize, input: String, residual: Option<String>) -> String {
        let (unit, [kernel, bias], graph) =
            (&self.architecture.units[index], self.parameters[index].clone(), &mut self.graph);
        let named = |part: &str| format!("{}.{part}", unit.conv_name);
        let attributes = window(unit.window).into_iter().chain([integer("group", unit.groups)]).collect();
        let mut value = graph.node("Conv", vec![input, kernel, bias], attributes, named("output"));
        if let Some(residual) = residual {
            value = graph.node("Add", vec![value, residual], Vec::new(), named("joined"));
        }
        if unit.relu {
            value = graph.node("Relu", vec![value], Vec::new(), named("relu"));
        }
        unit.pool
            .into_iter()
            .fold(value, |value, pool| graph.node("MaxPool", vec![value], window(pool), named("pooled")))
    }
}

pub fn encode(Folded { architecture, units, classifier: [weights, bias] }: Folded, config: String) -> Vec<u8> {
    let (input, output) = (
        port("images", &["batch", "3", "height", "width"]),
        port("logits", &["batch", &architecture.classes.to_string()]),
    );
    let mut graph = Graph { name: "dawnwatch".into(), input, output, ..Graph::default() };
    let slots = architecture.parameters().into_iter().step_by(3);
    let parameters =
        Vec::from_iter(units.into_iter().zip(slots).zip(&architecture.units).map(|(([kernel, bias], slot), unit)| {
            let kernel = graph.constant(slot.name.clone(), &slot.shape, &slot.rearranged(&kernel, true));
            [kernel, graph.constant(format!("{}.bias", unit.conv_name), &[bias.len()], &bias)]
        }));
    let mut building = Building { architecture: &architecture, parameters, graph };
    let (last, mut graph) = (architecture.run(&mut building, "images".into()), building.graph);

    let pool = if architecture.summary == Summary::Max { "GlobalMaxPool" } else { "GlobalAveragePool" };
    let pooled = graph.node(pool, vec![last], Vec::new(), "pooled".into());
    let features = graph.node("Flatten", vec![pooled], vec![integer("axis", 1)], "features".into());
    let weights = graph.constant("fc.weight".into(), &[architecture.features(), bias.len()], &weights);
    let bias = graph.constant("fc.bias".into(), &[bias.len()], &bias);
    graph.node("Gemm", vec![features, weights, bias], Vec::new(), "logits".into());
    let (opset, config) =
        (Opset { domain: String::new(), version: 13 }, OnnxProperty { key: ONNX_KEY.into(), value: config });
    Model { ir_version: 7, producer: "dawnwatch".into(), graph, opset, config }.encode_to_vec()
}

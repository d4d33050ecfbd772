//! The parts of `onnx.proto` that an export uses.

use dawnwatch_formats::onnx::Property;
use prost::Message;

/// Of `TensorProto.DataType`.
const FLOAT: i32 = 1;
// Of `AttributeProto.AttributeType`.
const INT: i32 = 2;
const STRING: i32 = 3;
const INTS: i32 = 7;

#[derive(Message)]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(string, tag = "2")]
    pub producer: String,
    #[prost(message, required, tag = "7")]
    pub graph: Graph,
    #[prost(message, required, tag = "8")]
    pub opset: Opset,
    #[prost(message, required, tag = "14")]
    pub config: Property,
}

#[derive(Message)]
pub struct Opset {
    #[prost(string, required, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "5")]
    constants: Vec<Constant>,
    #[prost(message, required, tag = "11")]
    input: ValueInfo,
    #[prost(message, required, tag = "12")]
    output: ValueInfo,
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
pub struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, optional, tag = "3")]
    integer: Option<i64>,
    #[prost(string, optional, tag = "4")]
    text: Option<String>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    integers: Vec<i64>,
    /// Which of the three fields above has the value.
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

/// The graph's input or output.
#[derive(Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    kind: ValueType,
}

#[derive(Message)]
struct ValueType {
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
pub struct Axis {
    #[prost(int64, optional, tag = "1")]
    fixed: Option<i64>,
    #[prost(string, optional, tag = "2")]
    free: Option<String>,
}

fn as_i64(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

impl Axis {
    pub fn with_extent(extent: usize) -> Self {
        Self { fixed: Some(extent as i64), free: None }
    }

    pub fn named(name: &str) -> Self {
        Self { fixed: None, free: Some(name.into()) }
    }
}

impl ValueInfo {
    pub fn floats(name: &str, axes: Vec<Axis>) -> Self {
        let tensor = TensorType { element: FLOAT, shape: Shape { axes } };
        Self { name: name.into(), kind: ValueType { tensor } }
    }
}

impl Attribute {
    pub fn int(name: &str, value: usize) -> Self {
        Self { name: name.into(), integer: Some(value as i64), kind: INT, ..Self::default() }
    }

    pub fn ints(name: &str, values: &[usize]) -> Self {
        Self { name: name.into(), integers: as_i64(values), kind: INTS, ..Self::default() }
    }

    pub fn string(name: &str, value: &str) -> Self {
        Self { name: name.into(), text: Some(value.into()), kind: STRING, ..Self::default() }
    }
}

impl Graph {
    pub fn new(name: &str, input: ValueInfo, output: ValueInfo) -> Self {
        Self { name: name.into(), input, output, ..Self::default() }
    }

    /// Returns `name`, by which nodes refer to the constant.
    pub fn add_constant(&mut self, name: String, shape: &[usize], values: &[f32]) -> String {
        let bytes = bytemuck::cast_slice(values).to_vec();
        self.constants.push(Constant { shape: as_i64(shape), element: FLOAT, name: name.clone(), bytes });
        name
    }

    /// Returns `output`, by which later nodes refer to the result.
    pub fn add_node(
        &mut self,
        operator: &str,
        inputs: Vec<String>,
        attributes: Vec<Attribute>,
        output: String,
    ) -> String {
        self.nodes.push(Node { inputs, output: output.clone(), operator: operator.into(), attributes });
        output
    }
}

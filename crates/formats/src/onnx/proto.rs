//! The parts of `onnx.proto` that we read or write.

use prost::Message;
use prost::bytes::Bytes;

use super::element;

// Of `AttributeProto.AttributeType`.
const FLOAT: i32 = 1;
const INT: i32 = 2;
const STRING: i32 = 3;
const INTS: i32 = 7;

#[derive(Clone, Message)]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(string, tag = "2")]
    pub producer: String,
    #[prost(message, required, tag = "7")]
    pub graph: Graph,
    #[prost(message, repeated, tag = "8")]
    pub operator_sets: Vec<OperatorSet>,
    #[prost(message, repeated, tag = "14")]
    pub metadata: Vec<Property>,
    /// Only so that a model that is written again keeps them.
    #[prost(bytes = "bytes", repeated, tag = "25")]
    pub functions: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub struct OperatorSet {
    #[prost(string, required, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, Message)]
pub struct Property {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub outputs: Vec<ValueInfo>,
}

#[derive(Clone, Message)]
pub struct Node {
    /// An empty name leaves an optional one out.
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "4")]
    pub operator: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub float: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub integer: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    pub text: Option<Vec<u8>>,
    #[prost(message, optional, boxed, tag = "5")]
    pub tensor: Option<Box<Tensor>>,
    #[prost(message, optional, boxed, tag = "6")]
    pub graph: Option<Box<Graph>>,
    #[prost(float, repeated, packed = "false", tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    pub integers: Vec<i64>,
    /// Which of the fields above has the value.
    #[prost(int32, tag = "20")]
    pub kind: i32,
}

/// Its values are in `bytes`, in an external file, or in the one list that suits its element.
#[derive(Clone, Message)]
pub struct Tensor {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub element: i32,
    #[prost(float, repeated, tag = "4")]
    pub floats: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub small_integers: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub integers: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub bytes: Bytes,
    #[prost(double, repeated, tag = "10")]
    pub doubles: Vec<f64>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Property>,
}

/// An input or an output of a graph.
#[derive(Clone, Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    kind: Option<ValueType>,
}

#[derive(Clone, Message)]
struct ValueType {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorType>,
}

#[derive(Clone, Message)]
struct TensorType {
    #[prost(int32, tag = "1")]
    element: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
}

#[derive(Clone, Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    axes: Vec<Axis>,
}

#[derive(Clone, Message)]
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
        let tensor = TensorType { element: element::F32, shape: Some(Shape { axes }) };
        Self { name: name.into(), kind: Some(ValueType { tensor: Some(tensor) }) }
    }

    /// One of [`element`]'s numbers. `None` if the file does not say.
    pub fn element(&self) -> Option<i32> {
        Some(self.kind.as_ref()?.tensor.as_ref()?.element)
    }

    /// `None` if the file does not say. An extent is `None` where it is dynamic.
    pub fn shape(&self) -> Option<Vec<Option<usize>>> {
        let axes = &self.kind.as_ref()?.tensor.as_ref()?.shape.as_ref()?.axes;
        Some(axes.iter().map(|axis| axis.fixed?.try_into().ok().filter(|&extent| extent > 0)).collect())
    }
}

impl Attribute {
    pub fn number(name: &str, value: f32) -> Self {
        Self { name: name.into(), float: Some(value), kind: FLOAT, ..Self::default() }
    }

    pub fn int(name: &str, value: i64) -> Self {
        Self { name: name.into(), integer: Some(value), kind: INT, ..Self::default() }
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
        Self { name: name.into(), inputs: vec![input], outputs: vec![output], ..Self::default() }
    }

    /// Returns `name`, by which nodes refer to the constant.
    pub fn add_constant(&mut self, name: String, shape: &[usize], values: &[f32]) -> String {
        self.add_initializer(name, shape, element::F32, bytemuck::cast_slice(values))
    }

    /// The same for a list of whole numbers.
    pub fn add_integers(&mut self, name: String, values: &[i64]) -> String {
        self.add_initializer(name, &[values.len()], element::I64, bytemuck::cast_slice(values))
    }

    fn add_initializer(&mut self, name: String, shape: &[usize], element: i32, bytes: &[u8]) -> String {
        let bytes = Bytes::copy_from_slice(bytes);
        self.initializers.push(Tensor {
            shape: as_i64(shape),
            element,
            name: name.clone(),
            bytes,
            ..Tensor::default()
        });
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
        let outputs = vec![output.clone()];
        self.nodes.push(Node { inputs, outputs, operator: operator.into(), attributes, domain: String::new() });
        output
    }
}

impl Model {
    /// `operator_set` is the version of ONNX's own operators.
    pub fn new(graph: Graph, ir_version: i64, operator_set: i64) -> Self {
        let operator_sets = vec![OperatorSet { domain: String::new(), version: operator_set }];
        Self { ir_version, producer: "dawnwatch".into(), graph, operator_sets, ..Self::default() }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }
}

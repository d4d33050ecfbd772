//! From a graph to a `.tflite` file. A FlatBuffer is built from its end, so whatever a table refers to is written first.

use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, WIPOffset};

use super::graph::{Graph, Operator, OperatorKind, Quantization, Tensor, Values};
use super::schema::{
    self, buffer, code, conv, elementwise, metadata, model, operator, options, pool, quantization, subgraph, tensor,
    window,
};

type Builder<'a> = FlatBufferBuilder<'a>;
type Table = WIPOffset<TableFinishedWIPOffset>;

/// LiteRT wants its buffers at multiples of this.
const ALIGNMENT: usize = 16;
/// The buffer that every activation refers to.
const EMPTY_BUFFER: usize = 0;

/// An entry of the model's list of the operators that it uses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct OperatorCode {
    number: i32,
    /// The first version of the operator that can do what is asked.
    version: i32,
}

impl OperatorCode {
    fn of(operator: &Operator, tensors: &[Tensor]) -> Self {
        let input = &tensors[operator.inputs[0]];
        let is_grouped = || tensors[operator.inputs[1]].shape[3] != input.shape[3];
        let (number, int8_version) = match operator.kind {
            OperatorKind::Conv { .. } if is_grouped() => return Self { number: schema::CONV_2D, version: 6 },
            OperatorKind::Conv { .. } => (schema::CONV_2D, 3),
            OperatorKind::MaxPool { .. } => (schema::MAX_POOL_2D, 2),
            OperatorKind::Add { .. } => (schema::ADD, 2),
            OperatorKind::Gelu => (schema::GELU, 2),
            OperatorKind::Pad => (schema::PAD, 2),
            OperatorKind::Mean => (schema::MEAN, 2),
            OperatorKind::Max => (schema::REDUCE_MAX, 2),
            OperatorKind::Dense => (schema::FULLY_CONNECTED, 4),
            OperatorKind::Quantize => (schema::QUANTIZE, 1),
            OperatorKind::Dequantize => (schema::DEQUANTIZE, 2),
        };
        Self { number, version: if input.quantization.is_some() { int8_version } else { 1 } }
    }
}

impl Graph {
    pub fn to_bytes(&self) -> Vec<u8> {
        let builder = &mut Builder::new();
        let mut buffers = vec![table(builder, |_| {})];
        let mut tensors = Vec::new();
        for tensor in &self.tensors {
            let mut buffer = EMPTY_BUFFER;
            if tensor.is_constant() {
                buffer = buffers.len();
                buffers.push(write_buffer(builder, as_bytes(&tensor.values)));
            }
            tensors.push(write_tensor(builder, tensor, buffer));
        }
        let mut metadata = Vec::new();
        if let Some(config) = &self.config {
            buffers.push(write_buffer(builder, config.as_bytes()));
            metadata.push(write_config_entry(builder, buffers.len() - 1));
        }

        let mut codes: Vec<_> = self.operators.iter().map(|each| OperatorCode::of(each, &self.tensors)).collect();
        codes.sort_unstable();
        codes.dedup();
        let mut operators = Vec::new();
        for operator in &self.operators {
            let code = OperatorCode::of(operator, &self.tensors);
            let code_index = codes.partition_point(|&other| other < code);
            operators.push(write_operator(builder, operator, code_index));
        }
        let code_tables: Vec<Table> = codes.into_iter().map(|code| write_code(builder, code)).collect();

        let main = write_subgraph(builder, self, &tensors, &operators);
        let root = write_model(builder, &code_tables, main, &buffers, &metadata);
        // What follows is the root's offset and the identifier.
        align(builder, 8);
        builder.finish(root, Some(schema::IDENTIFIER));
        builder.finished_data().to_vec()
    }
}

/// Pads so that the next `len` bytes to be written start at a multiple of [`ALIGNMENT`].
fn align(builder: &mut Builder, len: usize) {
    for _ in 0..(builder.unfinished_data().len() + len).wrapping_neg() % ALIGNMENT {
        builder.push(0u8);
    }
}

fn table<'a>(builder: &mut Builder<'a>, fill: impl FnOnce(&mut Builder<'a>)) -> Table {
    let start = builder.start_table();
    fill(builder);
    builder.end_table(start)
}

fn as_i32(values: &[usize]) -> Vec<i32> {
    values.iter().map(|&value| value as i32).collect()
}

fn as_bytes(values: &Values) -> &[u8] {
    match values {
        Values::F32(values) => bytemuck::cast_slice(values),
        Values::I8(values) => bytemuck::cast_slice(values),
        Values::I32(values) => bytemuck::cast_slice(values),
    }
}

fn write_buffer(builder: &mut Builder, bytes: &[u8]) -> Table {
    align(builder, bytes.len());
    let data = builder.create_vector(bytes);
    table(builder, |fields| fields.push_slot_always(buffer::DATA, data))
}

fn write_tensor(builder: &mut Builder, source: &Tensor, buffer_index: usize) -> Table {
    let name = builder.create_string(&source.name);
    let mut extents = as_i32(&source.shape);
    let shape = builder.create_vector(&extents);
    let mut signature = None;
    if !source.is_constant() {
        // An activation takes any number of images.
        extents[0] = -1;
        signature = Some(builder.create_vector(&extents));
    }
    let quantization = source.quantization.as_ref().map(|parameters| write_quantization(builder, parameters));
    let element = match source.values {
        Values::F32(_) => schema::F32,
        Values::I8(_) => schema::I8,
        Values::I32(_) => schema::I32,
    };
    table(builder, |fields| {
        fields.push_slot_always(tensor::SHAPE, shape);
        fields.push_slot_always(tensor::TYPE, element);
        fields.push_slot_always(tensor::BUFFER, buffer_index as u32);
        fields.push_slot_always(tensor::NAME, name);
        if let Some(quantization) = quantization {
            fields.push_slot_always(tensor::QUANTIZATION, quantization);
        }
        if let Some(signature) = signature {
            fields.push_slot_always(tensor::SIGNATURE, signature);
        }
    })
}

fn write_quantization(builder: &mut Builder, source: &Quantization) -> Table {
    let scales = builder.create_vector(&source.scales);
    let zero_points = builder.create_vector(&vec![i64::from(source.zero_point); source.scales.len()]);
    table(builder, |fields| {
        fields.push_slot_always(quantization::SCALES, scales);
        fields.push_slot_always(quantization::ZERO_POINTS, zero_points);
    })
}

fn write_config_entry(builder: &mut Builder, buffer_index: usize) -> Table {
    let name = builder.create_string(schema::CONFIG);
    table(builder, |fields| {
        fields.push_slot_always(metadata::NAME, name);
        fields.push_slot_always(metadata::BUFFER, buffer_index as u32);
    })
}

fn write_operator(builder: &mut Builder, source: &Operator, code_index: usize) -> Table {
    let inputs = builder.create_vector(&as_i32(&source.inputs));
    let outputs = builder.create_vector(&[source.output as i32]);
    let options = options_type(source.kind).map(|options_type| (options_type, write_options(builder, source.kind)));
    table(builder, |fields| {
        fields.push_slot_always(operator::CODE, code_index as u32);
        fields.push_slot_always(operator::INPUTS, inputs);
        fields.push_slot_always(operator::OUTPUTS, outputs);
        if let Some((options_type, options)) = options {
            fields.push_slot_always(operator::OPTIONS_TYPE, options_type);
            fields.push_slot_always(operator::OPTIONS, options);
        }
    })
}

fn options_type(kind: OperatorKind) -> Option<u8> {
    match kind {
        OperatorKind::Conv { .. } => Some(options::CONV),
        OperatorKind::MaxPool { .. } => Some(options::POOL),
        OperatorKind::Add { .. } => Some(options::ADD),
        OperatorKind::Gelu => Some(options::GELU),
        OperatorKind::Pad => Some(options::PAD),
        OperatorKind::Mean | OperatorKind::Max => Some(options::REDUCER),
        OperatorKind::Dense => Some(options::DENSE),
        OperatorKind::Quantize | OperatorKind::Dequantize => None,
    }
}

fn write_options(builder: &mut Builder, kind: OperatorKind) -> Table {
    table(builder, |fields| {
        if let OperatorKind::Conv { stride, same, .. } | OperatorKind::MaxPool { stride, same, .. } = kind {
            fields.push_slot_always(window::IS_VALID, !same);
            fields.push_slot_always(window::STRIDE_ACROSS, stride as i32);
            fields.push_slot_always(window::STRIDE_DOWN, stride as i32);
        }
        match kind {
            OperatorKind::Conv { relu, .. } => fields.push_slot_always(conv::ACTIVATION, relu),
            OperatorKind::Add { relu } => fields.push_slot_always(elementwise::ACTIVATION, relu),
            OperatorKind::MaxPool { size, .. } => {
                fields.push_slot_always(pool::WIDTH, size as i32);
                fields.push_slot_always(pool::HEIGHT, size as i32);
            }
            _ => {}
        }
    })
}

fn write_code(builder: &mut Builder, source: OperatorCode) -> Table {
    table(builder, |fields| {
        fields.push_slot_always(code::DEPRECATED_BUILTIN, source.number.min(schema::LARGEST_DEPRECATED) as i8);
        fields.push_slot_always(code::VERSION, source.version);
        fields.push_slot_always(code::BUILTIN, source.number);
    })
}

fn write_subgraph(builder: &mut Builder, graph: &Graph, tensors: &[Table], operators: &[Table]) -> Table {
    let inputs = builder.create_vector(&[graph.input as i32]);
    let outputs = builder.create_vector(&[graph.output as i32]);
    let tensors = builder.create_vector(tensors);
    let operators = builder.create_vector(operators);
    table(builder, |fields| {
        fields.push_slot_always(subgraph::TENSORS, tensors);
        fields.push_slot_always(subgraph::INPUTS, inputs);
        fields.push_slot_always(subgraph::OUTPUTS, outputs);
        fields.push_slot_always(subgraph::OPERATORS, operators);
    })
}

fn write_model(builder: &mut Builder, codes: &[Table], main: Table, buffers: &[Table], metadata: &[Table]) -> Table {
    let codes = builder.create_vector(codes);
    let subgraphs = builder.create_vector(&[main]);
    let buffers = builder.create_vector(buffers);
    let metadata = builder.create_vector(metadata);
    let description = builder.create_string("dawnwatch");
    table(builder, |fields| {
        fields.push_slot_always(model::VERSION, schema::VERSION);
        fields.push_slot_always(model::DESCRIPTION, description);
        fields.push_slot_always(model::CODES, codes);
        fields.push_slot_always(model::SUBGRAPHS, subgraphs);
        fields.push_slot_always(model::BUFFERS, buffers);
        fields.push_slot_always(model::METADATA, metadata);
    })
}

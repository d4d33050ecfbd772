//! From a `.tflite` file to a graph.

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;

use super::flatbuffer::{DAMAGED, FlatBuffer, Table};
use super::graph::{Graph, Operator, OperatorKind, Quantization, Tensor, Values, unsupported};
use super::schema::{
    self, buffer, code, conv, dense, elementwise, metadata, model, operator, pool, quantization, subgraph, tensor,
    window,
};

impl Graph {
    /// Checks the file's structure, but not that each operator's operands exist and fit it.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.get(4..8) == Some(schema::IDENTIFIER.as_bytes()), DAMAGED);
        let file = FlatBuffer::new(bytes);
        let root = file.root()?;
        let main = item(&root.tables(model::SUBGRAPHS)?, 0)?;
        let codes = root.tables(model::CODES)?;
        let buffers = root.tables(model::BUFFERS)?;
        let inputs = unsigned_list(main, subgraph::INPUTS)?;
        let outputs = unsigned_list(main, subgraph::OUTPUTS)?;
        ensure!(inputs.len() == 1 && outputs.len() == 1, unsupported("it must have one input and one output"));
        let config = read_config(root, &buffers)?;
        let operators = main.tables(subgraph::OPERATORS)?;
        let tensors = main.tables(subgraph::TENSORS)?;
        Ok(Self {
            operators: operators.into_iter().map(|table| read_operator(table, &codes)).collect::<Result<_>>()?,
            tensors: tensors.into_iter().map(|table| read_tensor(table, &buffers)).collect::<Result<_>>()?,
            input: inputs[0],
            output: outputs[0],
            config,
        })
    }
}

fn item<T: Copy>(items: &[T], index: u32) -> Result<T> {
    items.get(index as usize).copied().context(DAMAGED)
}

/// A shape, or tensors' indices. Other models use −1 in both.
fn unsigned_list(table: Table, slot: u16) -> Result<Vec<usize>> {
    table
        .list::<i32>(slot)?
        .into_iter()
        .map(|number| number.try_into().context(unsupported("it has a dynamic shape, or an optional operand")))
        .collect()
}

fn read_config(root: Table, buffers: &[Table]) -> Result<Option<String>> {
    let mut config = None;
    for entry in root.tables(model::METADATA)? {
        if entry.text(metadata::NAME)? == schema::CONFIG {
            let content = item(buffers, entry.number(metadata::BUFFER, 0)?)?;
            config = Some(content.text(buffer::DATA)?);
        }
    }
    Ok(config)
}

fn read_tensor(table: Table, buffers: &[Table]) -> Result<Tensor> {
    let name = table.text(tensor::NAME)?;
    let content = item(buffers, table.number(tensor::BUFFER, 0)?)?;
    let bytes = content.list::<u8>(buffer::DATA)?;
    let values = match table.number(tensor::TYPE, schema::F32)? {
        schema::F32 => Values::F32(bytemuck::pod_collect_to_vec(&bytes)),
        schema::I8 => Values::I8(bytemuck::pod_collect_to_vec(&bytes)),
        schema::I32 => Values::I32(bytemuck::pod_collect_to_vec(&bytes)),
        other => bail!(unsupported(format!("its tensor {name} has type number {other}"))),
    };
    let quantization = match table.table(tensor::QUANTIZATION)? {
        Some(parameters) => read_quantization(parameters, &name)?,
        None => None,
    };
    ensure!(!table.has(tensor::SPARSITY)?, unsupported(format!("its tensor {name} is sparse")));
    Ok(Tensor { name, shape: unsigned_list(table, tensor::SHAPE)?, values, quantization })
}

fn read_quantization(table: Table, tensor_name: &str) -> Result<Option<Quantization>> {
    let scales = table.list::<f32>(quantization::SCALES)?;
    let zero_points = table.list::<i64>(quantization::ZERO_POINTS)?;
    let zero_point = i8::try_from(zero_points.first().copied().unwrap_or(0)).context(DAMAGED)?;
    let has_one_zero_point = zero_points.iter().all(|&other| other == i64::from(zero_point));
    ensure!(
        has_one_zero_point && table.number(quantization::AXIS, 0)? == 0,
        unsupported(format!("its tensor {tensor_name} is quantised in an unusual way"))
    );
    Ok((!scales.is_empty()).then_some(Quantization { scales, zero_point }))
}

fn read_operator(table: Table, codes: &[Table]) -> Result<Operator> {
    let code = item(codes, table.number(operator::CODE, 0)?)?;
    let options = table.table(operator::OPTIONS)?;
    // Older files have the operator's number only in a field of one byte.
    let builtin: i32 = code.number(code::BUILTIN, 0)?;
    let deprecated_builtin: i8 = code.number(code::DEPRECATED_BUILTIN, 0)?;
    let stored = StoredOperator { number: builtin.max(deprecated_builtin.into()), options };
    let kind = stored.kind()?;
    let [output] = unsigned_list(table, operator::OUTPUTS)?[..] else { return Err(stored.unsupported()) };
    Ok(Operator { kind, inputs: unsigned_list(table, operator::INPUTS)?, output })
}

struct StoredOperator<'a> {
    number: i32,
    options: Option<Table<'a>>,
}

impl StoredOperator<'_> {
    fn kind(&self) -> Result<OperatorKind> {
        Ok(match self.number {
            schema::CONV_2D if self.square(conv::DILATION_ACROSS, conv::DILATION_DOWN)? == 1 => OperatorKind::Conv {
                stride: self.square(window::STRIDE_ACROSS, window::STRIDE_DOWN)?,
                same: !self.flag(window::IS_VALID)?,
                relu: self.flag(conv::ACTIVATION)?,
            },
            schema::MAX_POOL_2D if self.option(pool::ACTIVATION, 0u8)? == 0 => OperatorKind::MaxPool {
                size: self.square(pool::WIDTH, pool::HEIGHT)?,
                stride: self.square(window::STRIDE_ACROSS, window::STRIDE_DOWN)?,
                same: !self.flag(window::IS_VALID)?,
            },
            schema::ADD => OperatorKind::Add { relu: self.flag(elementwise::ACTIVATION)? },
            schema::FULLY_CONNECTED if self.option(dense::ACTIVATION, 0u8)? == 0 => OperatorKind::Dense,
            schema::GELU if !self.flag(schema::gelu::IS_APPROXIMATE)? => OperatorKind::Gelu,
            schema::PAD => OperatorKind::Pad,
            schema::MEAN => OperatorKind::Mean,
            schema::REDUCE_MAX => OperatorKind::Max,
            schema::QUANTIZE => OperatorKind::Quantize,
            schema::DEQUANTIZE => OperatorKind::Dequantize,
            _ => return Err(self.unsupported()),
        })
    }

    fn option<T: Pod>(&self, slot: u16, default: T) -> Result<T> {
        self.options.map_or(Ok(default), |options| options.number(slot, default))
    }

    /// An enumeration of which only the first two values are supported, such as no activation and ReLU.
    fn flag(&self, slot: u16) -> Result<bool> {
        match self.option(slot, 0u8)? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(self.unsupported()),
        }
    }

    /// A size that must be the same across and down.
    fn square(&self, across_slot: u16, down_slot: u16) -> Result<usize> {
        let across = self.option(across_slot, 1u32)?;
        match self.option(down_slot, 1u32) {
            Ok(down) if down == across => Ok(across as usize),
            _ => Err(self.unsupported()),
        }
    }

    fn unsupported(&self) -> anyhow::Error {
        unsupported(format!("it has an operator (number {}) that our exports do not", self.number)).into()
    }
}

//! A graph as a FlatBuffer.

use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, WIPOffset};

use super::schema::{
    self, buffer, code, conv, metadata, model, operator, options, plain, pool, quantization, subgraph, tensor, window,
};
use super::{Graph, Kind, Operator, Tensor, Values};

type Builder<'a> = FlatBufferBuilder<'a>;
type Table = WIPOffset<TableFinishedWIPOffset>;

/// LiteRT wants its buffers at multiples of this.
const ALIGNMENT: usize = 16;

/// Aligns the start of the next `len` bytes. The builder works backwards from the file's end.
fn pad(builder: &mut Builder, len: usize) {
    for _ in 0..(builder.unfinished_data().len() + len).wrapping_neg() % ALIGNMENT {
        builder.push(0u8);
    }
}

fn table<'a>(builder: &mut Builder<'a>, fill: impl FnOnce(&mut Builder<'a>)) -> Table {
    let start = builder.start_table();
    fill(builder);
    builder.end_table(start)
}

fn integers(values: &[usize]) -> Vec<i32> {
    values.iter().map(|&value| value as i32).collect()
}

fn write_buffer(builder: &mut Builder, bytes: &[u8]) -> Table {
    pad(builder, bytes.len());
    let data = builder.create_vector(bytes);
    table(builder, |buffer| buffer.push_slot_always(buffer::DATA, data))
}

fn write_tensor(builder: &mut Builder, found: &Tensor, buffer: usize) -> Table {
    let (mut shape, name) = (integers(&found.shape), builder.create_string(&found.name));
    let fixed = builder.create_vector(&shape);
    let signature = (!found.is_constant()).then(|| {
        shape[0] = -1;
        builder.create_vector(&shape)
    });
    let quantization = found.quantization.as_ref().map(|found| {
        let (scales, zeros) = (
            builder.create_vector(&found.scales),
            builder.create_vector(&vec![i64::from(found.zero); found.scales.len()]),
        );
        table(builder, |fields| {
            fields.push_slot_always(quantization::SCALES, scales);
            fields.push_slot_always(quantization::ZEROS, zeros);
        })
    });
    let element = match found.values {
        Values::F32(_) => schema::F32,
        Values::I8(_) => schema::I8,
        Values::I32(_) => schema::I32,
    };
    table(builder, |fields| {
        fields.push_slot_always(tensor::SHAPE, fixed);
        fields.push_slot_always(tensor::TYPE, element);
        fields.push_slot_always(tensor::BUFFER, buffer as u32);
        fields.push_slot_always(tensor::NAME, name);
        quantization.into_iter().for_each(|offset| fields.push_slot_always(tensor::QUANTIZATION, offset));
        signature.into_iter().for_each(|offset| fields.push_slot_always(tensor::SIGNATURE, offset));
    })
}

fn write_options(builder: &mut Builder, kind: Kind) -> Option<(u8, Table)> {
    let slide = |fields: &mut Builder, stride: usize, same: bool| {
        fields.push_slot_always(window::IS_VALID, !same);
        [window::STRIDE_ACROSS, window::STRIDE_DOWN]
            .into_iter()
            .for_each(|field| fields.push_slot_always(field, stride as i32));
    };
    Some(match kind {
        Kind::Conv { stride, same, relu } => (
            options::CONV,
            table(builder, |fields| {
                slide(fields, stride, same);
                fields.push_slot_always(conv::ACTIVATION, relu);
            }),
        ),
        Kind::MaxPool { size, stride, same } => (
            options::POOL,
            table(builder, |fields| {
                slide(fields, stride, same);
                [pool::WIDTH, pool::HEIGHT].into_iter().for_each(|field| fields.push_slot_always(field, size as i32));
            }),
        ),
        Kind::Add { relu } => (options::ADD, table(builder, |fields| fields.push_slot_always(plain::ACTIVATION, relu))),
        Kind::Pad => (options::PAD, table(builder, |_| {})),
        Kind::Mean | Kind::Max => (options::REDUCER, table(builder, |_| {})),
        Kind::Dense => (options::DENSE, table(builder, |_| {})),
        Kind::Quantize | Kind::Dequantize => return None,
    })
}

impl Graph {
    /// An operator's number, and the first version of it that can do what is asked.
    fn code(&self, Operator { kind, inputs, .. }: &Operator) -> (i32, i32) {
        let first = &self.tensors[inputs[0]];
        let (number, for_int8) = match kind {
            Kind::Conv { .. } if self.tensors[inputs[1]].shape[3] != first.shape[3] => return (schema::CONV_2D, 6),
            Kind::Conv { .. } => (schema::CONV_2D, 3),
            Kind::MaxPool { .. } => (schema::MAX_POOL_2D, 2),
            Kind::Add { .. } => (schema::ADD, 2),
            Kind::Pad => (schema::PAD, 2),
            Kind::Mean => (schema::MEAN, 2),
            Kind::Max => (schema::REDUCE_MAX, 2),
            Kind::Dense => (schema::FULLY_CONNECTED, 4),
            Kind::Quantize => (schema::QUANTIZE, 1),
            Kind::Dequantize => (schema::DEQUANTIZE, 2),
        };
        (number, if first.quantization.is_some() { for_int8 } else { 1 })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let builder = &mut Builder::new();
        let (mut buffers, mut tensors) = (vec![table(builder, |_| {})], Vec::new());
        for found in &self.tensors {
            let bytes: &[u8] = match &found.values {
                Values::F32(values) => bytemuck::cast_slice(values),
                Values::I8(values) => bytemuck::cast_slice(values),
                Values::I32(values) => bytemuck::cast_slice(values),
            };
            buffers.extend(found.is_constant().then(|| write_buffer(builder, bytes)));
            tensors.push(write_tensor(builder, found, if found.is_constant() { buffers.len() - 1 } else { 0 }));
        }
        let entries = Vec::from_iter(self.config.as_ref().map(|config| {
            buffers.push(write_buffer(builder, config.as_bytes()));
            let name = builder.create_string(schema::CONFIG);
            table(builder, |fields| {
                fields.push_slot_always(metadata::NAME, name);
                fields.push_slot_always(metadata::BUFFER, buffers.len() as u32 - 1);
            })
        }));

        let mut codes: Vec<_> = self.operators.iter().map(|found| self.code(found)).collect();
        codes.sort_unstable();
        codes.dedup();
        let operators = Vec::from_iter(self.operators.iter().map(|found| {
            let (inputs, outputs) =
                (builder.create_vector(&integers(&found.inputs)), builder.create_vector(&[found.output as i32]));
            let options = write_options(builder, found.kind);
            table(builder, |fields| {
                fields.push_slot_always(operator::CODE, codes.partition_point(|&code| code < self.code(found)) as u32);
                fields.push_slot_always(operator::INPUTS, inputs);
                fields.push_slot_always(operator::OUTPUTS, outputs);
                if let Some((member, options)) = options {
                    fields.push_slot_always(operator::OPTIONS_TYPE, member);
                    fields.push_slot_always(operator::OPTIONS, options);
                }
            })
        }));
        let codes = Vec::from_iter(codes.into_iter().map(|(number, version)| {
            table(builder, |fields| {
                fields.push_slot_always(code::SMALL, number as i8);
                fields.push_slot_always(code::VERSION, version);
                fields.push_slot_always(code::BUILTIN, number);
            })
        }));

        let [inputs, outputs] = [self.input, self.output].map(|index| builder.create_vector(&[index as i32]));
        let [tensors, operators] = [tensors, operators].map(|tables| builder.create_vector(&tables));
        let main = table(builder, |fields| {
            fields.push_slot_always(subgraph::TENSORS, tensors);
            fields.push_slot_always(subgraph::INPUTS, inputs);
            fields.push_slot_always(subgraph::OUTPUTS, outputs);
            fields.push_slot_always(subgraph::OPERATORS, operators);
        });
        let lists = [
            (model::CODES, codes),
            (model::SUBGRAPHS, vec![main]),
            (model::BUFFERS, buffers),
            (model::METADATA, entries),
        ];
        let lists = lists.map(|(field, tables)| (field, builder.create_vector(&tables)));
        let description = builder.create_string("dawnwatch");
        let root = table(builder, |fields| {
            fields.push_slot_always(model::VERSION, schema::VERSION);
            fields.push_slot_always(model::DESCRIPTION, description);
            lists.into_iter().for_each(|(field, list)| fields.push_slot_always(field, list));
        });
        // What follows is the root's offset and the identifier.
        pad(builder, 8);
        builder.finish(root, Some(schema::IDENTIFIER));
        builder.finished_data().to_vec()
    }
}

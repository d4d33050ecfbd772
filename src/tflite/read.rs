//! A FlatBuffer as a graph. The crate's own reader is unsafe without generated code, so every offset is checked here.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;

use super::schema::{
    self, buffer, code, conv, metadata, model, operator, plain, pool, quantization, subgraph, tensor, window,
};
use super::{Graph, Kind, Operator, Quantization, Tensor, Values};

const DAMAGED: &str = "it is cut short, or not a TFLite model";
pub(super) const OTHER_MODELS: &str = "Score it with LiteRT through --eval_command";

struct File<'a> {
    bytes: &'a [u8],
    /// Tables may share their lists, which would let a small file fill the memory.
    allowance: Cell<usize>,
}

#[derive(Clone, Copy)]
struct Table<'a> {
    file: &'a File<'a>,
    at: usize,
}

impl File<'_> {
    fn value<T: Pod>(&self, at: usize) -> Result<T> {
        Ok(bytemuck::pod_read_unaligned(self.bytes.get(at..at + size_of::<T>()).context(DAMAGED)?))
    }

    fn follow(&self, at: usize) -> Result<usize> {
        Ok(at + self.value::<u32>(at)? as usize)
    }
}

impl<'a> Table<'a> {
    fn field(self, slot: u16) -> Result<Option<usize>> {
        let vtable = self.at.checked_add_signed(-(self.file.value::<i32>(self.at)? as isize)).context(DAMAGED)?;
        let offset: u16 =
            if slot < self.file.value(vtable)? { self.file.value(vtable + usize::from(slot))? } else { 0 };
        Ok((offset > 0).then_some(self.at + usize::from(offset)))
    }

    fn number<T: Pod>(self, slot: u16, default: T) -> Result<T> {
        self.field(slot)?.map_or(Ok(default), |at| self.file.value(at))
    }

    fn table(self, slot: u16) -> Result<Option<Self>> {
        self.field(slot)?.map(|at| Ok(Self { at: self.file.follow(at)?, ..self })).transpose()
    }

    /// Where a list's items start, and the items.
    fn located<T: Pod>(self, slot: u16) -> Result<(usize, Vec<T>)> {
        let Some(Self { at, file }) = self.table(slot)? else { return Ok((0, Vec::new())) };
        let len = file.value::<u32>(at)? as usize * size_of::<T>();
        file.allowance.set(file.allowance.get().checked_sub(len).context(DAMAGED)?);
        Ok((at + 4, bytemuck::pod_collect_to_vec(file.bytes.get(at + 4..at + 4 + len).context(DAMAGED)?)))
    }

    fn list<T: Pod>(self, slot: u16) -> Result<Vec<T>> {
        Ok(self.located(slot)?.1)
    }

    fn sizes(self, slot: u16) -> Result<Vec<usize>> {
        self.list::<i32>(slot)?.into_iter().map(|size| size.try_into().context(OTHER_MODELS)).collect()
    }

    fn text(self, slot: u16) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.list(slot)?).into_owned())
    }

    fn tables(self, slot: u16) -> Result<Vec<Self>> {
        let (start, offsets) = self.located::<u32>(slot)?;
        Ok(offsets
            .into_iter()
            .enumerate()
            .map(|(index, offset)| Self { at: start + 4 * index + offset as usize, ..self })
            .collect())
    }
}

fn item<T: Copy>(items: &[T], index: u32) -> Result<T> {
    items.get(index as usize).copied().context(DAMAGED)
}

fn read_tensor(found: Table, buffers: &[Table]) -> Result<Tensor> {
    let (name, bytes) =
        (found.text(tensor::NAME)?, item(buffers, found.number(tensor::BUFFER, 0)?)?.list::<u8>(buffer::DATA)?);
    let values = match found.number(tensor::TYPE, schema::F32)? {
        schema::F32 => Values::F32(bytemuck::pod_collect_to_vec(&bytes)),
        schema::I8 => Values::I8(bytemuck::pod_collect_to_vec(&bytes)),
        schema::I32 => Values::I32(bytemuck::pod_collect_to_vec(&bytes)),
        other => bail!("its tensor {name} has type number {other}. {OTHER_MODELS}"),
    };
    let mut quantization = None;
    if let Some(fields) = found.table(tensor::QUANTIZATION)? {
        let (scales, zeros) = (fields.list::<f32>(quantization::SCALES)?, fields.list::<i64>(quantization::ZEROS)?);
        let zero = i8::try_from(zeros.first().copied().unwrap_or(0)).context(DAMAGED)?;
        let is_plain =
            zeros.iter().all(|&other| other == i64::from(zero)) && fields.number(quantization::AXIS, 0)? == 0;
        ensure!(is_plain, "its tensor {name} is quantised in an unusual way. {OTHER_MODELS}");
        quantization = (!scales.is_empty()).then_some(Quantization { scales, zero });
    }
    ensure!(found.field(tensor::SPARSITY)?.is_none(), "its tensor {name} is sparse. {OTHER_MODELS}");
    Ok(Tensor { name, shape: found.sizes(tensor::SHAPE)?, values, quantization })
}

fn read_operator(found: Table, codes: &[Table]) -> Result<Operator> {
    let (code, options) = (item(codes, found.number(operator::CODE, 0)?)?, found.table(operator::OPTIONS)?);
    let number = code.number(code::BUILTIN, 0)?.max(code.number(code::SMALL, 0i8)?.into());
    let other = || format!("it has an operator (number {number}) that our exports do not. {OTHER_MODELS}");
    let byte = |slot| options.map_or(Ok(0), |options| options.number(slot, 0u8));
    let switch = |slot| byte(slot).and_then(|byte| (byte <= 1).then_some(byte == 1).with_context(other));
    let square = |slots: [u16; 2]| {
        let [across, down] = slots.map(|slot| options.map_or(Ok(1), |options| options.number(slot, 1u32)));
        Some(across?)
            .filter(|&across| down.is_ok_and(|down| down == across))
            .map(|side| side as usize)
            .with_context(other)
    };
    let stride = || square([window::STRIDE_ACROSS, window::STRIDE_DOWN]);
    let kind = match number {
        schema::CONV_2D if square([conv::DILATION_ACROSS, conv::DILATION_DOWN])? == 1 => {
            Kind::Conv { stride: stride()?, same: !switch(window::IS_VALID)?, relu: switch(conv::ACTIVATION)? }
        }
        schema::MAX_POOL_2D if byte(pool::ACTIVATION)? == 0 => Kind::MaxPool {
            size: square([pool::WIDTH, pool::HEIGHT])?,
            stride: stride()?,
            same: !switch(window::IS_VALID)?,
        },
        schema::ADD => Kind::Add { relu: switch(plain::ACTIVATION)? },
        schema::FULLY_CONNECTED if byte(plain::ACTIVATION)? == 0 => Kind::Dense,
        schema::PAD => Kind::Pad,
        schema::MEAN => Kind::Mean,
        schema::REDUCE_MAX => Kind::Max,
        schema::QUANTIZE => Kind::Quantize,
        schema::DEQUANTIZE => Kind::Dequantize,
        _ => bail!(other()),
    };
    let [output] = found.sizes(operator::OUTPUTS)?[..] else { bail!(other()) };
    Ok(Operator { kind, inputs: found.sizes(operator::INPUTS)?, output })
}

impl Graph {
    /// Whether its parts fit together is left to [`super::Interpreter::new`].
    pub fn read(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.get(4..8) == Some(schema::IDENTIFIER.as_bytes()), DAMAGED);
        let file = &File { bytes, allowance: Cell::new(2 * bytes.len()) };
        let root = Table { file, at: file.follow(0)? };
        let (main, codes, buffers) =
            (item(&root.tables(model::SUBGRAPHS)?, 0)?, root.tables(model::CODES)?, root.tables(model::BUFFERS)?);
        let (&[input], &[output]) = (&main.sizes(subgraph::INPUTS)?[..], &main.sizes(subgraph::OUTPUTS)?[..]) else {
            bail!("it must have one input and one output. {OTHER_MODELS}");
        };
        let mut config = None;
        for entry in root.tables(model::METADATA)? {
            if entry.text(metadata::NAME)? == schema::CONFIG {
                config = Some(item(&buffers, entry.number(metadata::BUFFER, 0)?)?.text(buffer::DATA)?);
            }
        }
        let operators = main.tables(subgraph::OPERATORS)?.into_iter().map(|found| read_operator(found, &codes));
        let tensors = main.tables(subgraph::TENSORS)?.into_iter().map(|found| read_tensor(found, &buffers));
        Ok(Self {
            operators: operators.collect::<Result<_>>()?,
            tensors: tensors.collect::<Result<_>>()?,
            input,
            output,
            config,
        })
    }
}

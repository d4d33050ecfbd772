//! Operators that make constants, or that the graph has only for constants.

use dawnwatch_formats::onnx::element;

use super::arithmetic::broadcast_together;
use super::call::{Call, as_extents, axis_among};
use super::importer::{Content, Value};
use super::movement::{broadcast_offsets, indexed_rows};
use super::{Result, unsupported};
use crate::graph::len_of;

/// A larger `Constant` is treated as a weight.
const MOST_KNOWN: usize = 1 << 16;

pub fn constant(call: &mut Call) -> Result<Value> {
    let attribute = call.source.attributes.first().ok_or_else(|| unsupported("it has no value"))?;
    let (floats, integers) = (&attribute.floats, &attribute.integers);
    match (&*attribute.name, &attribute.tensor) {
        ("value", Some(tensor)) => call.stored(tensor, MOST_KNOWN),
        ("value_float", _) => Ok(Value::scalar(attribute.float.unwrap_or(0.0))),
        ("value_int", _) => call.known(Vec::new(), false, || vec![attribute.integer.unwrap_or(0) as f64]),
        ("value_floats", _) => {
            call.known(vec![floats.len()], true, || floats.iter().map(|&float| float.into()).collect())
        }
        ("value_ints", _) => {
            call.known(vec![integers.len()], false, || integers.iter().map(|&int| int as f64).collect())
        }
        (name, _) => Err(unsupported(format!("its value is a `{name}`"))),
    }
}

pub fn constant_of_shape(call: &mut Call) -> Result<Value> {
    let shape = as_extents(&call.required_integers("shape", 0)?)?;
    let value = match call.attribute("value").and_then(|attribute| attribute.tensor.as_ref()) {
        Some(tensor) => call.stored(tensor, 1)?,
        None => Value::scalar(0.0),
    };
    require!(value.count() == 1, "its value is not one number");
    call.broadcast(&value.reshaped(Vec::new()), &shape)
}

pub fn shape(call: &mut Call) -> Result<Value> {
    let shape = call.input(0)?.shape;
    let rank = shape.len() as i64;
    let place = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let part = shape.get(place(call.int("start", 0))..place(call.int("end", rank))).unwrap_or_default();
    call.known(vec![part.len()], false, || part.iter().map(|&extent| extent as f64).collect())
}

pub fn size(call: &mut Call) -> Result<Value> {
    let count = call.input(0)?.count();
    call.known(Vec::new(), false, || vec![count as f64])
}

pub fn range(call: &mut Call) -> Result<Value> {
    let is_float = call.input(0)?.is_float();
    let start = f64::from(call.number("start", 0, 0.0)?);
    let limit = f64::from(call.number("limit", 1, 0.0)?);
    let step = f64::from(call.number("delta", 2, 1.0)?);
    let count = ((limit - start) / step).ceil() as usize;
    call.known(vec![count], is_float, || (0..count).map(|index| start + index as f64 * step).collect())
}

pub fn cast(call: &mut Call) -> Result<Value> {
    let to = call.int("to", 0) as i32;
    converted(call, to)
}

pub fn cast_like(call: &mut Call) -> Result<Value> {
    let to = if call.input(1)?.is_float() { element::F32 } else { element::I64 };
    converted(call, to)
}

/// Floats of any width are computed as f32.
fn converted(call: &mut Call, to: i32) -> Result<Value> {
    let input = call.input(0)?;
    let Content::Known { numbers, .. } = &input.content else {
        require!(element::is_float(to), "it makes whole numbers of a computed tensor");
        return Ok(input);
    };
    require!(element::is_float(to) || matches!(to, element::I64 | element::I32 | element::BOOL), "its type is rare");
    let convert = |&number: &f64| if to == element::BOOL { f64::from(number != 0.0) } else { number };
    call.known(input.shape.clone(), element::is_float(to), || numbers.iter().map(convert).collect())
}

pub fn each(call: &mut Call, function: fn(f64) -> f64) -> Result<Value> {
    let input = call.input(0)?;
    let numbers = call.numbers(&input)?;
    call.known(input.shape.clone(), input.is_float(), || numbers.iter().copied().map(function).collect())
}

/// `function` of the first two inputs, value by value.
fn pairs(call: &mut Call, is_float: bool, function: impl Fn(f64, f64) -> f64) -> Result<Value> {
    let operands = [call.input(0)?, call.input(1)?];
    combine_known(call, [&operands[0], &operands[1]], is_float, function)
}

pub fn combine_known(
    call: &mut Call,
    operands: [&Value; 2],
    is_float: bool,
    function: impl Fn(f64, f64) -> f64,
) -> Result<Value> {
    let shape = broadcast_together(&operands[0].shape, &operands[1].shape)?;
    let left = call.numbers(operands[0])?;
    let right = call.numbers(operands[1])?;
    let offsets = |side: usize| broadcast_offsets(&operands[side].shape, &shape);
    call.known(shape.clone(), is_float, || {
        offsets(0).zip(offsets(1)).map(|(at, other)| function(left[at], right[other])).collect()
    })
}

pub fn compare(call: &mut Call, holds: fn(f64, f64) -> bool) -> Result<Value> {
    pairs(call, false, |left, right| f64::from(holds(left, right)))
}

pub fn remainder(call: &mut Call) -> Result<Value> {
    let is_float = call.input(0)?.is_float();
    if call.flag("fmod") {
        pairs(call, is_float, |left, right| left % right)
    } else {
        pairs(call, is_float, |left, right| left - right * (left / right).floor())
    }
}

/// Exporters use it to multiply the extents of a shape.
pub fn product(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    require!(input.rank() == 1, "its input is not a list");
    let numbers = call.numbers(&input)?;
    let shape = if call.int("keepdims", 1) == 0 { Vec::new() } else { vec![1] };
    call.known(shape, input.is_float(), || vec![numbers.iter().product()])
}

pub fn running_sum(call: &mut Call) -> Result<Value> {
    require!(!call.flag("exclusive") && !call.flag("reverse"), "it is exclusive or reversed");
    let input = call.input(0)?;
    let axis = axis_among(call.number("axis", 1, 0.0)? as i64, input.rank())?;
    let inner = len_of(&input.shape[axis + 1..]);
    let mut sums = call.numbers(&input)?.to_vec();
    for index in 0..sums.len() {
        if !(index / inner).is_multiple_of(input.shape[axis]) {
            sums[index] += sums[index - inner];
        }
    }
    call.known(input.shape.clone(), input.is_float(), || sums)
}

/// `ScatterND`, with which exporters fill in masks.
pub fn scatter(call: &mut Call) -> Result<Value> {
    require!(call.text("reduction", "none") == "none", "it has a reduction");
    let [target, indices, updates] = [call.input(0)?, call.input(1)?, call.input(2)?];
    let (axes, rows) = indexed_rows(call, &target, &indices)?;
    let width = len_of(&target.shape[axes..]);
    require!(width > 0 && rows.len() * width == updates.count(), "its updates do not fit");
    let mut numbers = call.numbers(&target)?.to_vec();
    for (row, update) in rows.into_iter().zip(call.numbers(&updates)?.chunks(width)) {
        numbers[row * width..][..width].copy_from_slice(update);
    }
    call.known(target.shape.clone(), target.is_float(), || numbers)
}

/// The condition depends on shapes alone, so only one branch is imported.
pub fn branch(call: &mut Call) -> Result<Vec<Value>> {
    let name = if call.number("condition", 0, 0.0)? == 0.0 { "else_branch" } else { "then_branch" };
    let graph = call.attribute(name).and_then(|attribute| attribute.graph.as_ref());
    let graph = graph.ok_or_else(|| unsupported("a branch is missing"))?;
    call.run(graph)?;
    graph.outputs.iter().map(|output| call.named(&output.name)).collect()
}

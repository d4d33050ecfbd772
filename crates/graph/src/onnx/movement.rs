//! Operators that only move values. Each works on known numbers and on the graph's tensors alike.

use super::arithmetic::{broadcast_together, with_rank};
use super::call::{Call, as_extents, axis_among};
use super::importer::{Importer, Value, check_shape};
use super::{Result, unsupported};
use crate::graph::{Op, Shape, len_of, with_extent};
use crate::view::{View, permuted};

/// Where each value of a tensor of shape `to` is in one that broadcasts to it.
pub fn broadcast_offsets(from: &[usize], to: &[usize]) -> impl Iterator<Item = usize> + use<> {
    View::broadcast(&with_rank(from, to.len()), to).offsets().take(len_of(to))
}

impl Importer<'_> {
    /// `order` has each axis once.
    pub fn transposed(&mut self, input: &Value, order: &[usize]) -> Result<Value> {
        self.view(input, permuted(&input.shape, order), || View::transposition(&input.shape, order))
    }

    pub fn broadcast(&mut self, input: &Value, shape: &[usize]) -> Result<Value> {
        require!(
            broadcast_together(&input.shape, shape)? == shape,
            "{:?} does not broadcast to {shape:?}",
            input.shape
        );
        self.view(input, shape.to_vec(), || View::broadcast(&with_rank(&input.shape, shape.len()), shape))
    }

    /// The places are inside the axis.
    fn sliced(&mut self, input: &Value, axis: usize, first: usize, count: usize, stride: isize) -> Result<Value> {
        self.view(input, with_extent(&input.shape, axis, count), || {
            View::slice(&input.shape, axis, first, count, stride)
        })
    }

    /// The indices are inside the axis.
    pub fn gathered(&mut self, input: &Value, axis: usize, indices: Vec<usize>) -> Result<Value> {
        let shape = with_extent(&input.shape, axis, indices.len());
        if indices.windows(2).all(|pair| pair[1] == pair[0] + 1) || len_of(&shape) == 0 {
            return self.sliced(input, axis, indices.first().copied().unwrap_or(0), indices.len(), 1);
        }
        let Some(numbers) = input.numbers() else {
            return self.add(Op::Gather { shape: input.shape.clone(), axis, indices: indices.into() }, &[input], shape);
        };
        let inner = len_of(&shape[axis + 1..]);
        let matrices = numbers.chunks(input.shape[axis] * inner);
        let rows = matrices.flat_map(|matrix| indices.iter().flat_map(move |index| &matrix[index * inner..][..inner]));
        self.known(shape, input.is_float(), || rows.copied().collect())
    }

    fn concatenated(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let shape = with_extent(&parts[0].shape, axis, parts.iter().filter_map(|part| part.shape.get(axis)).sum());
        let fits = |part: &Value| part.rank() == shape.len() && with_extent(&part.shape, axis, shape[axis]) == shape;
        require!(parts.iter().all(fits), "its inputs' shapes differ");
        let filled: Vec<&Value> = parts.iter().filter(|part| part.count() > 0).collect();
        let Some(numbers) = filled.iter().map(|part| part.numbers()).collect::<Option<Vec<_>>>() else {
            let shapes = filled.iter().map(|part| part.shape.clone()).collect();
            return self.add(Op::Concat { shapes, axis }, &filled, shape);
        };
        let rows = if filled.is_empty() { 0 } else { len_of(&shape[..axis]) };
        let pieces = (0..rows).flat_map(|row| {
            numbers.iter().flat_map(move |part| &part[row * (part.len() / rows)..][..part.len() / rows])
        });
        self.known(shape, parts[0].is_float(), || pieces.copied().collect())
    }
}

pub fn reshape(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let wanted = call.required_integers("shape", 1)?;
    let keeps_zero = call.flag("allowzero");
    let mut shape = Vec::new();
    for (axis, &extent) in wanted.iter().enumerate() {
        shape.push(match extent {
            -1 => 1,
            0 if !keeps_zero => {
                *input.shape.get(axis).ok_or_else(|| unsupported("it copies an axis that is not there"))?
            }
            _ => as_extents(&[extent])?[0],
        });
    }
    if let Some(batch) = call.ignored_batch.filter(|_| !call.is_constant(&input)) {
        // Anywhere but first, the batch could hide in another extent, and one image would be cut up wrongly.
        let is_only_first = !shape.iter().skip(1).any(|&extent| extent == batch) || !wanted.contains(&-1);
        let has_batch_first = match wanted.first() {
            Some(-1 | 1) => len_of(&shape) == input.count(),
            Some(0) => true,
            _ => shape.first() == Some(&batch),
        };
        require!(input.shape.first() == Some(&1) && has_batch_first && is_only_first, "it needs the whole batch");
        shape[0] = 1;
    }
    if let Some(free) = wanted.iter().position(|&extent| extent == -1) {
        shape[free] = input.count() / len_of(&shape).max(1);
    }
    require!(len_of(&shape) == input.count(), "{:?} cannot have the shape {wanted:?}", input.shape);
    Ok(input.reshaped(shape))
}

pub fn flatten(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let axis = if call.int("axis", 1) == input.rank() as i64 { input.rank() } else { call.axis(1, input.rank())? };
    Ok(input.reshaped(vec![len_of(&input.shape[..axis]), len_of(&input.shape[axis..])]))
}

/// For each of `rank` axes, whether it is among these.
pub fn marked(axes: &[i64], rank: usize) -> Result<Vec<bool>> {
    let mut is_marked = vec![false; rank];
    for &axis in axes {
        is_marked[axis_among(axis, rank)?] = true;
    }
    Ok(is_marked)
}

pub fn squeeze(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let is_dropped = match call.integers("axes", 1)? {
        Some(axes) => marked(&axes, input.rank())?,
        None => input.shape.iter().map(|&extent| extent == 1).collect(),
    };
    let axes = || input.shape.iter().copied().zip(&is_dropped);
    require!(axes().all(|(extent, &is_dropped)| extent == 1 || !is_dropped), "an axis is longer than 1");
    Ok(input.reshaped(axes().filter(|(_, is_dropped)| !**is_dropped).map(|(extent, _)| extent).collect()))
}

pub fn unsqueeze(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let axes = call.required_integers("axes", 1)?;
    let mut old = input.shape.iter().copied();
    let is_new = marked(&axes, input.rank() + axes.len())?;
    let shape: Option<Shape> = is_new.into_iter().map(|is_new| if is_new { Some(1) } else { old.next() }).collect();
    Ok(input.reshaped(shape.ok_or_else(|| unsupported("an axis is named twice"))?))
}

pub fn transpose(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let order = call.ints("perm").unwrap_or_else(|| (0..input.rank() as i64).rev().collect());
    let has_each_axis = order.len() == input.rank() && !marked(&order, input.rank())?.contains(&false);
    require!(has_each_axis, "it does not name each axis once");
    call.transposed(&input, &as_extents(&order)?)
}

pub fn slice(call: &mut Call) -> Result<Value> {
    let mut value = call.input(0)?;
    let starts = call.required_integers("starts", 1)?;
    let ends = call.required_integers("ends", 2)?;
    let axes = call.integers("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.integers("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let are_alike = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3] && starts.len() <= value.rank();
    require!(are_alike && !steps.contains(&0), "its operands do not fit together");
    for (index, &step) in steps.iter().enumerate() {
        let axis = axis_among(axes[index], value.rank())?;
        let extent = value.shape[axis] as i64;
        let place = |bound: i64, lowest: i64| {
            let highest = if step > 0 { extent } else { extent - 1 };
            (if bound < 0 { bound + extent } else { bound }).max(lowest).min(highest)
        };
        let first = place(starts[index], 0);
        let distance = (place(ends[index], if step > 0 { 0 } else { -1 }) - first) * step.signum();
        let count = (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        value = call.sliced(&value, axis, first.max(0) as usize, count, step as isize)?;
    }
    Ok(value)
}

pub fn split(call: &mut Call) -> Result<Vec<Value>> {
    let input = call.input(0)?;
    let axis = call.axis(0, input.rank())?;
    let extent = input.shape[axis];
    let count = call.source.outputs.len().max(1);
    let even = extent.div_ceil(count);
    let sizes = match call.integers("split", 1)? {
        Some(sizes) => as_extents(&sizes)?,
        None => (0..count).map(|part| extent.saturating_sub(part * even).min(even)).collect(),
    };
    let total = sizes.iter().fold(0, |total, &size| size.saturating_add(total));
    require!(sizes.len() == count && total == extent, "its parts do not add up");
    let mut parts = Vec::new();
    let mut first = 0;
    for size in sizes {
        parts.push(call.sliced(&input, axis, first, size, 1)?);
        first += size;
    }
    Ok(parts)
}

pub fn expand(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let shape = broadcast_together(&input.shape, &as_extents(&call.required_integers("shape", 1)?)?)?;
    call.broadcast(&input, &shape)
}

pub fn tile(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let repeats = as_extents(&call.required_integers("repeats", 1)?)?;
    require!(repeats.len() == input.rank(), "it needs one count for each axis");
    let axes = || repeats.iter().zip(&input.shape);
    let from: Shape = axes().flat_map(|(_, &extent)| [1, extent]).collect();
    let to: Shape = axes().flat_map(|(&repeats, &extent)| [repeats, extent]).collect();
    call.view(&input, to.chunks(2).map(len_of).collect(), || View::broadcast(&from, &to))
}

pub fn concat(call: &mut Call) -> Result<Value> {
    let parts = call.all_inputs()?;
    let axis = call.axis(0, parts[0].rank())?;
    call.concatenated(&parts, axis)
}

pub fn gather(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let axis = call.axis(0, input.rank())?;
    let shape = [&input.shape[..axis], &call.input(1)?.shape, &input.shape[axis + 1..]].concat();
    let indices = call.required_integers("indices", 1)?;
    let indices = indices.into_iter().map(|index| axis_among(index, input.shape[axis])).collect::<Result<_>>()?;
    Ok(call.gathered(&input, axis, indices)?.reshaped(shape))
}

/// Reads indices whose last axis has a place on each of `tensor`'s first axes. Returns the number of those axes, and
/// each index as a row of the tensor with them flattened.
pub fn indexed_rows(call: &mut Call, tensor: &Value, indices: &Value) -> Result<(usize, Vec<usize>)> {
    let axes = indices.shape.last().copied().filter(|axes| (1..=tensor.rank()).contains(axes));
    let axes = axes.ok_or_else(|| unsupported("its indices do not fit"))?;
    let mut rows = Vec::new();
    for index in call.numbers(indices)?.chunks(axes) {
        let mut row = 0;
        for (&place, &extent) in index.iter().zip(&tensor.shape) {
            row = row * extent + axis_among(place as i64, extent)?;
        }
        rows.push(row);
    }
    Ok((axes, rows))
}

/// `GatherND`, which is how PyTorch's newer exporter indexes with a tensor.
pub fn gather_rows(call: &mut Call) -> Result<Value> {
    require!(!call.flag("batch_dims"), "it has batch axes");
    let [input, indices] = [call.input(0)?, call.input(1)?];
    let (axes, rows) = indexed_rows(call, &input, &indices)?;
    let (outer, inner) = input.shape.split_at(axes);
    let matrix = input.reshaped([&[len_of(outer)], inner].concat());
    Ok(call.gathered(&matrix, 0, rows)?.reshaped([&indices.shape[..indices.rank() - 1], inner].concat()))
}

/// `Where`, on known numbers. It gathers from both alternatives, laid end to end.
pub fn choose(call: &mut Call) -> Result<Value> {
    let [condition, yes, no] = [call.input(0)?, call.input(1)?, call.input(2)?];
    let shape = broadcast_together(&broadcast_together(&condition.shape, &yes.shape)?, &no.shape)?;
    let truths = call.numbers(&condition)?;
    call.reserve(&shape)?;
    let offsets = |value: &Value| broadcast_offsets(&value.shape, &shape);
    let choose = |((truth, first), second): ((usize, usize), usize)| {
        if truths[truth] != 0.0 { first } else { yes.count() + second }
    };
    let indices = offsets(&condition).zip(offsets(&yes)).zip(offsets(&no)).map(choose).collect();
    let both = call.concatenated(&[&yes, &no].map(|value| value.reshaped(vec![value.count()])), 0)?;
    Ok(call.gathered(&both, 0, indices)?.reshaped(shape))
}

pub fn pad(call: &mut Call) -> Result<Value> {
    let mut value = call.input(0)?;
    let pads = call.required_integers("pads", 1)?;
    let axes = call.integers("axes", 3)?.unwrap_or_else(|| (0..value.rank() as i64).collect());
    require!(pads.len() == 2 * axes.len() && axes.len() <= value.rank(), "it needs two amounts for each axis");
    let mode = call.text("mode", "constant");
    let mut amounts = vec![(0, 0); value.rank()];
    for (index, &axis) in axes.iter().enumerate() {
        let axis = axis_among(axis, value.rank())?;
        let sides = [pads[index], pads[index + axes.len()]];
        check_shape(&[sides[0].unsigned_abs().max(sides[1].unsigned_abs()) as usize])?;
        // A negative amount crops.
        let [cut_before, cut_after] = sides.map(|amount| (-amount).max(0) as usize);
        require!(cut_before + cut_after < value.shape[axis], "it leaves nothing of its input");
        value = call.sliced(&value, axis, cut_before, value.shape[axis] - cut_before - cut_after, 1)?;
        let [before, after] = sides.map(|amount| amount.max(0));
        if mode == "constant" {
            amounts[axis] = (before as usize, after as usize);
        } else {
            value = continued(call, &value, axis, [before, after], mode)?;
        }
    }
    if amounts.iter().all(|&amount| amount == (0, 0)) {
        return Ok(value);
    }
    let op = Op::Pad { shape: value.shape.clone(), amounts, value: call.number("value", 2, 0.0)? };
    let shape = op.output_shape().expect("a padding has axes");
    call.add(op, &[&value], shape)
}

/// Pads one axis with the tensor's own values.
fn continued(call: &mut Call, input: &Value, axis: usize, [before, after]: [i64; 2], mode: &str) -> Result<Value> {
    let extent = input.shape[axis] as i64;
    let last = extent - 1;
    let source: fn(i64, i64) -> i64 = match mode {
        "edge" => |place, last| place.clamp(0, last),
        "wrap" => |place, last| place.rem_euclid(last + 1),
        "reflect" => |place, last| last - (place.rem_euclid((2 * last).max(1)) - last).abs(),
        _ => return Err(unsupported(format!("its mode is `{mode}`"))),
    };
    call.reserve(&[(before + extent + after) as usize])?;
    call.gathered(input, axis, (-before..extent + after).map(|place| source(place, last) as usize).collect())
}

//! Operators that work value by value, and reductions.

use dawnwatch_kernels::inference::{Arithmetic, Function, Reduction, map};

use super::Result;
use super::call::Call;
use super::constants::combine_known;
use super::importer::{Content, Importer, Value};
use super::movement::marked;
use crate::graph::{Op, Shape};

/// With leading axes of extent 1.
pub fn with_rank(shape: &[usize], rank: usize) -> Shape {
    [&vec![1; rank - shape.len()], shape].concat()
}

pub fn broadcast_together(left: &[usize], right: &[usize]) -> Result<Shape> {
    let rank = left.len().max(right.len());
    let mut shape = with_rank(left, rank);
    for (extent, other) in shape.iter_mut().zip(with_rank(right, rank)) {
        require!(*extent == other || *extent == 1 || other == 1, "{left:?} and {right:?} do not broadcast");
        if *extent == 1 {
            *extent = other;
        }
    }
    Ok(shape)
}

impl Importer<'_> {
    pub fn map(&mut self, function: Function, input: &Value) -> Result<Value> {
        let Some(numbers) = input.numbers() else { return self.add(Op::Map(function), &[input], input.shape.clone()) };
        self.known(input.shape.clone(), input.is_float(), || {
            let floats: Vec<f32> = numbers.iter().map(|&number| number as f32).collect();
            map(function, &floats).iter().map(|&float| float.into()).collect()
        })
    }

    /// The reduced axes stay, with an extent of 1.
    pub fn reduced(&mut self, reduction: Reduction, input: &Value, is_reduced: Vec<bool>) -> Result<Value> {
        let op = Op::Reduce { reduction, shape: input.shape.clone(), is_reduced };
        let shape = op.output_shape().expect("a reduction has axes");
        self.add(op, &[input], shape)
    }
}

impl Call<'_, '_> {
    pub fn combine(&mut self, arithmetic: Arithmetic, left: &Value, right: &Value) -> Result<Value> {
        if left.numbers().is_some() && right.numbers().is_some() {
            return combine_known(self, [left, right], left.is_float(), |left, right| match arithmetic {
                Arithmetic::Add => left + right,
                Arithmetic::Subtract => left - right,
                Arithmetic::Multiply => left * right,
                Arithmetic::Divide => left / right,
                Arithmetic::Max => left.max(right),
                Arithmetic::Min => left.min(right),
                Arithmetic::Greater => f64::from(left > right),
                Arithmetic::Mask if left == 0.0 => 0.0,
                Arithmetic::Mask => right,
            });
        }
        let shape = broadcast_together(&left.shape, &right.shape)?;
        let shapes = [left, right].map(|operand| with_rank(&operand.shape, shape.len()));
        self.add(Op::Combine { arithmetic, shapes }, &[left, right], shape)
    }

    /// Adds nothing for a factor of 1.
    pub fn scaled(&mut self, input: &Value, factor: f32) -> Result<Value> {
        if factor == 1.0 {
            Ok(input.clone())
        } else {
            self.combine(Arithmetic::Multiply, input, &Value::scalar(factor))
        }
    }
}

pub fn combine_all(call: &mut Call, arithmetic: Arithmetic) -> Result<Value> {
    let operands = call.all_inputs()?;
    operands[1..].iter().try_fold(operands[0].clone(), |total, operand| call.combine(arithmetic, &total, operand))
}

/// Whether the input `greater` is greater than the other one. A computed truth is a float, 1 or 0.
pub fn compare(call: &mut Call, greater: usize) -> Result<Value> {
    let [left, right] = [call.input(greater)?, call.input(1 - greater)?];
    call.combine(Arithmetic::Greater, &left, &right)
}

/// The same with "or equal".
pub fn compare_or_equal(call: &mut Call, greater: usize) -> Result<Value> {
    let truth = compare(call, 1 - greater)?;
    call.combine(Arithmetic::Subtract, &Value::scalar(1.0), &truth)
}

pub fn not(call: &mut Call) -> Result<Value> {
    let truth = call.input(0)?;
    call.combine(Arithmetic::Subtract, &Value::scalar(1.0), &truth)
}

/// `Where`, on computed tensors. Products would not do, since what is not chosen may be infinite.
pub fn choose(call: &mut Call) -> Result<Value> {
    let [yes, no] = [call.input(1)?, call.input(2)?];
    let opposite = not(call)?;
    // Unlike the input, this is in floats even if it is known.
    let condition = call.combine(Arithmetic::Subtract, &Value::scalar(1.0), &opposite)?;
    let chosen = call.combine(Arithmetic::Mask, &condition, &yes)?;
    let others = call.combine(Arithmetic::Mask, &opposite, &no)?;
    call.combine(Arithmetic::Add, &chosen, &others)
}

pub fn negate(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    call.scaled(&input, -1.0)
}

pub fn power(call: &mut Call) -> Result<Value> {
    let [base, exponent] = [call.input(0)?, call.input(1)?];
    if let Content::Known { is_float, .. } = base.content {
        return combine_known(call, [&base, &exponent], is_float, f64::powf);
    }
    let function = Function::Power(call.number("exponent", 1, 1.0)?);
    Ok(call.map(function, &base)?.reshaped(broadcast_together(&base.shape, &exponent.shape)?))
}

pub fn clip(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let low = call.number("min", 1, f32::NEG_INFINITY)?;
    let high = call.number("max", 2, f32::INFINITY)?;
    call.map(Function::Clamp { low, high }, &input)
}

pub fn parametric_relu(call: &mut Call) -> Result<Value> {
    let [input, slope] = [call.input(0)?, call.input(1)?];
    let positive = call.map(Function::Relu, &input)?;
    let negative = call.map(Function::Clamp { low: f32::NEG_INFINITY, high: 0.0 }, &input)?;
    let negative = call.combine(Arithmetic::Multiply, &negative, &slope)?;
    call.combine(Arithmetic::Add, &positive, &negative)
}

pub fn mish(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let softened = call.map(Function::Softplus, &input)?;
    let gate = call.map(Function::Tanh, &softened)?;
    call.combine(Arithmetic::Multiply, &input, &gate)
}

pub fn reduce(call: &mut Call, reduction: Reduction) -> Result<Value> {
    let input = call.input(0)?;
    reduce_named_axes(call, reduction, &input)
}

fn reduce_named_axes(call: &mut Call, reduction: Reduction, input: &Value) -> Result<Value> {
    let is_reduced = match call.integers("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => marked(&axes, input.rank())?,
        None => vec![!call.flag("noop_with_empty_axes"); input.rank()],
    };
    let kept = (0..input.rank()).filter(|&axis| !is_reduced[axis]).map(|axis| input.shape[axis]).collect();
    let reduced = call.reduced(reduction, input, is_reduced)?;
    Ok(if call.int("keepdims", 1) == 0 { reduced.reshaped(kept) } else { reduced })
}

pub fn euclidean_norm(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let squares = call.map(Function::Power(2.0), &input)?;
    let sum = reduce_named_axes(call, Reduction::Sum, &squares)?;
    call.map(Function::Power(0.5), &sum)
}

/// Over all axes after the batch and the channels.
pub fn reduce_image(call: &mut Call, reduction: Reduction) -> Result<Value> {
    let input = call.input(0)?;
    call.reduced(reduction, &input, (0..input.rank()).map(|axis| axis >= 2).collect())
}

//! The operations that work value by value, and reductions.

use burn::tensor::{Tensor, activation};
use dawnwatch_graph::{Arithmetic, Function, Reduction, Shape};

use super::movement::{Rows, around};

pub fn apply(function: Function, x: Rows) -> Rows {
    match function {
        Function::Identity => x,
        Function::Relu => activation::relu(x),
        Function::Clamp { low, high } => x.clamp_min(low.max(f32::MIN)).clamp_max(high.min(f32::MAX)),
        Function::LeakyRelu { slope } => activation::leaky_relu(x, slope.into()),
        Function::Swish { slope } => x.clone() * activation::sigmoid(x * slope),
        Function::HardSwish => x.clone() * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        Function::HardSigmoid { slope, offset } => (x * slope + offset).clamp(0.0, 1.0),
        Function::Gelu => activation::gelu(x),
        Function::TanhGelu => {
            let factor = (x.clone() * x.clone() * 0.044_715 + 1.0) * (2.0 * 0.797_884_6);
            x.clone() * activation::sigmoid(x * factor)
        }
        Function::Sigmoid => activation::sigmoid(x),
        Function::Tanh => x.tanh(),
        Function::Erf => x.erf(),
        Function::Exp => x.exp(),
        Function::Log => x.log(),
        Function::Softplus => activation::relu(x.clone()) + x.abs().neg().exp().log1p(),
        Function::Abs => x.abs(),
        Function::Power(0.5) => x.sqrt(),
        Function::Power(exponent) => x.powf_scalar(exponent),
        Function::Quantize { scale, low, high } => (x / scale).clamp(low, high).round() * scale,
    }
}

pub fn combine(arithmetic: Arithmetic, operands: [Rows; 2], shapes: &[Shape; 2]) -> Rows {
    let [left, right] = operands;
    let left = broadcast(left, &shapes[0], &shapes[1]);
    let right = broadcast(right, &shapes[1], &shapes[0]);
    // A constant has one item.
    let extents = [left.dims()[0].max(right.dims()[0]), left.dims()[1]];
    let (left, right) = (left.expand(extents), right.expand(extents));
    match arithmetic {
        Arithmetic::Add => left + right,
        Arithmetic::Subtract => left - right,
        Arithmetic::Multiply => left * right,
        Arithmetic::Divide => left / right,
        Arithmetic::Max => left.max_pair(right),
        Arithmetic::Min => left.min_pair(right),
        Arithmetic::Greater => left.greater(right).float(),
        Arithmetic::Mask => right.mask_fill(left.equal_elem(0.0), 0.0),
    }
}

/// Repeats the values along each axis on which `other` is longer.
fn broadcast(mut values: Rows, shape: &[usize], other: &[usize]) -> Rows {
    let [items, _] = values.dims();
    for axis in (0..shape.len()).filter(|&axis| other[axis] > shape[axis]) {
        let single = around(values, shape, axis);
        let [outer, _, inner] = single.dims();
        values = single.expand([outer, other[axis], inner]).flatten(1, 2);
    }
    values.reshape([items as i64, -1])
}

pub fn reduce(reduction: Reduction, mut values: Rows, shape: &[usize], is_reduced: &[bool]) -> Rows {
    for axis in (0..shape.len()).filter(|&axis| is_reduced[axis]) {
        let along: Tensor<3> = around(values, shape, axis);
        let reduced = match reduction {
            Reduction::Sum => along.sum_dim(1),
            Reduction::Mean => along.mean_dim(1),
            Reduction::Max => along.max_dim(1),
        };
        values = reduced.flatten(1, 2);
    }
    values
}

//! Matrix products, normalisations and softmax.

use dawnwatch_kernels::inference::{Arithmetic, Convolution, Function, ProductShape, Reduction};

use super::Result;
use super::arithmetic::{broadcast_together, with_rank};
use super::call::Call;
use super::importer::Value;
use crate::graph::{Op, len_of};
use crate::view::inverse;

impl Call<'_, '_> {
    pub fn filled(&mut self, value: f32, len: usize) -> Result<Value> {
        self.broadcast(&Value::scalar(value), &[len])
    }

    /// As NumPy's `matmul`.
    fn product(&mut self, left: &Value, right: &Value) -> Result<Value> {
        require!(
            left.rank() > 0 && right.rank() > 0 && left.count() > 0 && right.count() > 0,
            "an operand is no matrix"
        );
        // A vector is a row on the left, and a column on the right.
        let left_shape = with_rank(&left.shape, left.rank().max(2));
        let right_shape = if right.rank() == 1 { vec![right.shape[0], 1] } else { right.shape.clone() };
        let (left_batch, &[rows, depth]) = left_shape.split_last_chunk().expect("it has two axes");
        let (right_batch, &[right_depth, columns]) = right_shape.split_last_chunk().expect("it has two axes");
        require!(depth == right_depth, "{:?} and {:?} cannot be multiplied", left.shape, right.shape);
        let batch = broadcast_together(left_batch, right_batch)?;
        let mut shape = batch.clone();
        shape.extend((left.rank() > 1).then_some(rows));
        shape.extend((right.rank() > 1).then_some(columns));
        if len_of(right_batch) == 1 && self.is_constant(right) {
            let conv = Convolution::linear(left.count() / depth, depth, columns);
            let bias = self.filled(0.0, columns)?;
            return self.add(Op::layer(conv), &[left, right, &bias], shape);
        }
        let left = self.broadcast(&left.reshaped(left_shape), &[&batch[..], &[rows, depth]].concat())?;
        let right = self.broadcast(&right.reshaped(right_shape), &[&batch[..], &[depth, columns]].concat())?;
        self.add(Op::MatMul(ProductShape { rows, depth, columns }), &[&left, &right], shape)
    }

    /// Over the axes from `axis` on, with no scale or bias.
    fn normalized(&mut self, input: &Value, axis: usize) -> Result<Value> {
        let width = len_of(&input.shape[axis..]);
        let [scale, bias] = [self.filled(1.0, width)?, self.filled(0.0, width)?];
        let epsilon = self.float("epsilon", 1e-5);
        self.add(Op::LayerNorm { epsilon }, &[input, &scale, &bias], input.shape.clone())
    }

    /// An input with one value for each channel of `image`, shaped to broadcast over it.
    fn for_each_channel(&mut self, index: usize, image: &Value) -> Result<Value> {
        let input = self.input(index)?;
        require!(image.rank() >= 2 && input.count() == image.shape[1], "it needs one value for each channel");
        Ok(input.reshaped([&[input.count()], &vec![1; image.rank() - 2][..]].concat()))
    }

    fn scaled_and_shifted(&mut self, input: &Value, scale: &Value, shift: &Value) -> Result<Value> {
        let scaled = self.combine(Arithmetic::Multiply, input, scale)?;
        self.combine(Arithmetic::Add, &scaled, shift)
    }
}

pub fn mat_mul(call: &mut Call) -> Result<Value> {
    let [left, right] = [call.input(0)?, call.input(1)?];
    call.product(&left, &right)
}

pub fn gemm(call: &mut Call) -> Result<Value> {
    let mut operand = |index: usize, flag: &str| {
        let matrix = call.input(index)?;
        require!(matrix.rank() == 2, "an operand is no matrix");
        if call.flag(flag) { call.transposed(&matrix, &[1, 0]) } else { Ok(matrix) }
    };
    let [left, right] = [operand(0, "transA")?, operand(1, "transB")?];
    let product = call.product(&left, &right)?;
    let product = call.scaled(&product, call.float("alpha", 1.0))?;
    let Some(bias) = call.optional_input(2)? else { return Ok(product) };
    let bias = call.scaled(&bias, call.float("beta", 1.0))?;
    call.combine(Arithmetic::Add, &product, &bias)
}

pub fn batch_norm(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let gamma = call.for_each_channel(1, &input)?;
    let beta = call.for_each_channel(2, &input)?;
    if call.flag("training_mode") {
        // Weight standardisation is written in this way.
        require!(input.shape[0] == 1 && call.is_constant(&input), "it was exported in training mode");
        let normalized = call.normalized(&input, 2)?;
        return call.scaled_and_shifted(&normalized, &gamma, &beta);
    }
    let mean = call.for_each_channel(3, &input)?;
    let variance = call.for_each_channel(4, &input)?;
    let variance = call.combine(Arithmetic::Add, &variance, &Value::scalar(call.float("epsilon", 1e-5)))?;
    let deviation = call.map(Function::Power(0.5), &variance)?;
    let scale = call.combine(Arithmetic::Divide, &gamma, &deviation)?;
    let scaled_mean = call.combine(Arithmetic::Multiply, &mean, &scale)?;
    let shift = call.combine(Arithmetic::Subtract, &beta, &scaled_mean)?;
    call.scaled_and_shifted(&input, &scale, &shift)
}

pub fn instance_norm(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let [scale, bias] = [call.for_each_channel(1, &input)?, call.for_each_channel(2, &input)?];
    let normalized = call.normalized(&input, 2)?;
    call.scaled_and_shifted(&normalized, &scale, &bias)
}

pub fn layer_norm(call: &mut Call) -> Result<Value> {
    let [input, scale] = [call.input(0)?, call.input(1)?];
    let bias = call.optional_input(2)?.unwrap_or(Value::scalar(0.0));
    let normalized = call.normalized(&input, call.axis(-1, input.rank())?)?;
    call.scaled_and_shifted(&normalized, &scale, &bias)
}

/// For each axis, whether a softmax is over it. Before operator set 13, it is over all from its axis on.
fn softmax_axes(call: &Call, rank: usize) -> Result<Vec<bool>> {
    let is_old = call.operator_set < 13;
    let first = call.axis(if is_old { 1 } else { -1 }, rank)?;
    Ok((0..rank).map(|axis| axis == first || (is_old && axis > first)).collect())
}

pub fn softmax(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let is_over = softmax_axes(call, input.rank())?;
    let mut order: Vec<usize> = (0..input.rank()).collect();
    order.sort_by_key(|&axis| is_over[axis]);
    let width = order.iter().filter(|&&axis| is_over[axis]).map(|&axis| input.shape[axis]).product();
    let rows = call.transposed(&input, &order)?;
    let shares = call.add(Op::Softmax { width }, &[&rows], rows.shape.clone())?;
    call.transposed(&shares, &inverse(&order))
}

pub fn log_softmax(call: &mut Call) -> Result<Value> {
    let input = call.input(0)?;
    let is_over = softmax_axes(call, input.rank())?;
    let largest = call.reduced(Reduction::Max, &input, is_over.clone())?;
    let lowered = call.combine(Arithmetic::Subtract, &input, &largest)?;
    let powers = call.map(Function::Exp, &lowered)?;
    let sum = call.reduced(Reduction::Sum, &powers, is_over)?;
    let logarithm = call.map(Function::Log, &sum)?;
    call.combine(Arithmetic::Subtract, &lowered, &logarithm)
}

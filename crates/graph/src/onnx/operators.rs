//! The operators that the graph has, by their names.

use dawnwatch_formats::onnx::is_standard;
use dawnwatch_kernels::inference::{Arithmetic, Function, Pooling, Reduction};

use super::call::Call;
use super::importer::Value;
use super::{Result, arithmetic, constants, layers, movement, resize, unsupported, windows};

/// The node's outputs. Optional ones that inference has no use for are left out.
pub fn import(call: &mut Call) -> Result<Vec<Value>> {
    require!(is_standard(&call.source.domain), "it is from `{}`", call.source.domain);
    let output = match &*call.source.operator {
        "If" => return constants::branch(call),
        "Split" => return movement::split(call),
        "Identity" | "Dropout" => call.input(0),
        "Constant" => constants::constant(call),
        "ConstantOfShape" => constants::constant_of_shape(call),
        "Shape" => constants::shape(call),
        "Size" => constants::size(call),
        "Range" => constants::range(call),
        "Cast" => constants::cast(call),
        "CastLike" => constants::cast_like(call),
        "Floor" => constants::each(call, f64::floor),
        "Ceil" => constants::each(call, f64::ceil),
        "Sin" => constants::each(call, f64::sin),
        "Cos" => constants::each(call, f64::cos),
        "Mod" => constants::remainder(call),
        "Equal" => constants::compare(call, |left, right| left == right),
        "And" => constants::compare(call, |left, right| left != 0.0 && right != 0.0),
        "Or" => constants::compare(call, |left, right| left != 0.0 || right != 0.0),
        "ReduceProd" => constants::product(call),
        "ScatterND" => constants::scatter(call),
        "CumSum" => constants::running_sum(call),

        "Reshape" => movement::reshape(call),
        "Flatten" => movement::flatten(call),
        "Squeeze" => movement::squeeze(call),
        "Unsqueeze" => movement::unsqueeze(call),
        "Transpose" => movement::transpose(call),
        "Slice" => movement::slice(call),
        "Expand" => movement::expand(call),
        "Tile" => movement::tile(call),
        "Concat" => movement::concat(call),
        "Gather" => movement::gather(call),
        "Where" if call.all_inputs()?.iter().all(|input| input.numbers().is_some()) => movement::choose(call),
        "GatherND" => movement::gather_rows(call),
        "Pad" => movement::pad(call),
        "Resize" => resize::resize(call),

        "Add" | "Sum" => arithmetic::combine_all(call, Arithmetic::Add),
        "Sub" => arithmetic::combine_all(call, Arithmetic::Subtract),
        "Mul" => arithmetic::combine_all(call, Arithmetic::Multiply),
        "Div" => arithmetic::combine_all(call, Arithmetic::Divide),
        "Max" => arithmetic::combine_all(call, Arithmetic::Max),
        "Min" => arithmetic::combine_all(call, Arithmetic::Min),
        "Greater" => arithmetic::compare(call, 0),
        "Less" => arithmetic::compare(call, 1),
        "GreaterOrEqual" => arithmetic::compare_or_equal(call, 0),
        "LessOrEqual" => arithmetic::compare_or_equal(call, 1),
        "Not" => arithmetic::not(call),
        "Where" => arithmetic::choose(call),
        "Neg" => arithmetic::negate(call),
        "Pow" => arithmetic::power(call),
        "Clip" => arithmetic::clip(call),
        "PRelu" => arithmetic::parametric_relu(call),
        "Mish" => arithmetic::mish(call),
        "ReduceSum" => arithmetic::reduce(call, Reduction::Sum),
        "ReduceMean" => arithmetic::reduce(call, Reduction::Mean),
        "ReduceMax" => arithmetic::reduce(call, Reduction::Max),
        "ReduceL2" => arithmetic::euclidean_norm(call),
        "GlobalAveragePool" => arithmetic::reduce_image(call, Reduction::Mean),
        "GlobalMaxPool" => arithmetic::reduce_image(call, Reduction::Max),

        "MatMul" => layers::mat_mul(call),
        "Gemm" => layers::gemm(call),
        "BatchNormalization" => layers::batch_norm(call),
        "InstanceNormalization" => layers::instance_norm(call),
        "LayerNormalization" => layers::layer_norm(call),
        "Softmax" => layers::softmax(call),
        "LogSoftmax" => layers::log_softmax(call),
        "Conv" => windows::conv(call),
        "MaxPool" => windows::pool(call, Pooling::Max),
        "AveragePool" => windows::pool(call, Pooling::Sum),

        _ => {
            let function = function(call).ok_or_else(|| unsupported("it is not supported"))?;
            let input = call.input(0)?;
            call.map(function, &input)
        }
    };
    Ok(vec![output?])
}

fn function(call: &Call) -> Option<Function> {
    Some(match &*call.source.operator {
        "Relu" => Function::Relu,
        "LeakyRelu" => Function::LeakyRelu { slope: call.float("alpha", 0.01) },
        "Swish" => Function::Swish { slope: call.float("alpha", 1.0) },
        "HardSwish" => Function::HardSwish,
        "HardSigmoid" => Function::HardSigmoid { slope: call.float("alpha", 0.2), offset: call.float("beta", 0.5) },
        "Gelu" if call.text("approximate", "none") == "tanh" => Function::TanhGelu,
        "Gelu" => Function::Gelu,
        "Sigmoid" => Function::Sigmoid,
        "Tanh" => Function::Tanh,
        "Erf" => Function::Erf,
        "Exp" => Function::Exp,
        "Log" => Function::Log,
        "Softplus" => Function::Softplus,
        "Abs" => Function::Abs,
        "Sqrt" => Function::Power(0.5),
        "Reciprocal" => Function::Power(-1.0),
        _ => return None,
    })
}

//! Checking each operator's operands, and preparing it for the CPU kernels.

use dawnwatch_formats::tflite::{Graph, Operator, OperatorKind, Tensor, TensorId, Values};

use crate::compute::ops::FrozenUnit;
use crate::compute::{Compute, ConvShape, GlobalPool, UnitShape, Window};
use crate::config::Kernels;
use crate::model::{Padding, WindowSpec};

/// The number of images that convolutions are prepared for.
const BATCH: usize = 8;
const MAX_WINDOW: usize = 15;

/// `[images, height, width, channels]`.
pub type Dims = [usize; 4];

pub enum Operation {
    /// A dense layer is a convolution over one pixel.
    Convolution(Box<FrozenUnit>),
    MaxPool(Window),
    Add {
        relu: bool,
    },
    Pad {
        top: usize,
        left: usize,
    },
    GlobalPool(GlobalPool),
    /// Quantising and dequantising, since every tensor is held as floats.
    Copy,
}

/// An operator that is ready to run.
pub struct Node {
    pub operation: Operation,
    /// The activations that it reads. Its constants are in the operation.
    pub inputs: Vec<TensorId>,
    pub output: TensorId,
    /// Of the first input, for one image.
    pub input_dims: Dims,
    pub output_dims: Dims,
}

/// A vector counts as a map of one pixel.
pub fn dims_of(tensor: &Tensor) -> Option<Dims> {
    match tensor.shape[..] {
        [images, height, width, channels] => Some([images, height, width, channels]),
        [images, channels] => Some([images, 1, 1, channels]),
        _ => None,
    }
}

impl Node {
    /// `None` if the operands do not fit. `computed` has the dimensions of each tensor that earlier nodes give.
    pub fn plan(graph: &Graph, operator: &Operator, computed: &[Option<Dims>]) -> Option<Self> {
        let Operator { kind, ref inputs, output } = *operator;
        let operands: Vec<&Tensor> = inputs.iter().map(|&id| graph.tensors.get(id)).collect::<Option<_>>()?;
        let input_dims = computed[*inputs.first()?]?;
        let [_, height, width, channels] = input_dims;
        let (operation, output_dims) = match (kind, &operands[1..]) {
            (OperatorKind::Conv { stride, same, relu }, &[weights, bias]) => {
                Convolution { weights, bias, stride, padding: padding(same), relu }.plan(input_dims)?
            }
            (OperatorKind::Dense, &[weights, bias]) if height * width == 1 && dims_of(weights)?[3] == channels => {
                Convolution { weights, bias, stride: 1, padding: NO_PADDING, relu: false }.plan(input_dims)?
            }
            (OperatorKind::MaxPool { size, stride, same }, []) => {
                let window = checked_window(WindowSpec { size, stride, padding: padding(same) }, input_dims)?;
                let [height, width] = window.output([height, width]);
                (Operation::MaxPool(window), [1, height, width, channels])
            }
            (OperatorKind::Add { relu }, [_]) if computed[inputs[1]] == Some(input_dims) => {
                (Operation::Add { relu }, input_dims)
            }
            (OperatorKind::Pad, [amounts]) => plan_pad(amounts, input_dims)?,
            (OperatorKind::Mean, [axes]) if are_height_and_width(axes) => {
                (Operation::GlobalPool(GlobalPool::Average), [1, 1, 1, channels])
            }
            (OperatorKind::Max, [axes]) if are_height_and_width(axes) => {
                (Operation::GlobalPool(GlobalPool::Max), [1, 1, 1, channels])
            }
            (OperatorKind::Quantize | OperatorKind::Dequantize, []) => (Operation::Copy, input_dims),
            _ => return None,
        };
        let declared = graph.tensors.get(output)?;
        if dims_of(declared) != Some(output_dims) || declared.is_constant() || computed[output].is_some() {
            return None;
        }
        let activations = if matches!(operation, Operation::Add { .. }) { 2 } else { 1 };
        Some(Self { operation, inputs: inputs[..activations].to_vec(), output, input_dims, output_dims })
    }
}

const NO_PADDING: Padding = Padding::Explicit([(0, 0); 2]);

fn padding(same: bool) -> Padding {
    if same { Padding::Same } else { NO_PADDING }
}

fn are_height_and_width(axes: &Tensor) -> bool {
    axes.values == Values::I32(vec![1, 2])
}

fn checked_window(sliding: WindowSpec, input: Dims) -> Option<Window> {
    let [_, height, width, _] = input;
    let allowed = 1..=MAX_WINDOW;
    let is_in_range = allowed.contains(&sliding.size) && allowed.contains(&sliding.stride);
    let fits_input = matches!(sliding.padding, Padding::Same) || sliding.size <= height.min(width);
    (is_in_range && fits_input).then(|| sliding.over(input))
}

/// Only the height and the width may be padded.
fn plan_pad(amounts: &Tensor, input: Dims) -> Option<(Operation, Dims)> {
    let Values::I32(amounts) = &amounts.values else { return None };
    let amounts: Vec<usize> = amounts.iter().map(|&pixels| pixels.try_into().ok()).collect::<Option<_>>()?;
    let [0, 0, top, bottom, left, right, 0, 0] = amounts[..] else { return None };
    let [_, height, width, channels] = input;
    Some((Operation::Pad { top, left }, [1, height + top + bottom, width + left + right, channels]))
}

struct Convolution<'a> {
    weights: &'a Tensor,
    bias: &'a Tensor,
    stride: usize,
    padding: Padding,
    relu: bool,
}

impl Convolution<'_> {
    /// The operation, and its output's dimensions.
    fn plan(self, input: Dims) -> Option<(Operation, Dims)> {
        let [_, height, width, inputs] = input;
        let [outputs, size, kernel_width, inputs_per_group] = dims_of(self.weights)?;
        let weights = self.weights.dequantized()?;
        let bias = self.bias.dequantized()?;
        let groups = inputs / inputs_per_group;
        let has_whole_groups = groups * inputs_per_group == inputs && outputs.is_multiple_of(groups);
        if !has_whole_groups || kernel_width != size || bias.len() != outputs {
            return None;
        }
        let window = checked_window(WindowSpec { size, stride: self.stride, padding: self.padding }, input)?;
        let conv = ConvShape { batch: BATCH, height, width, inputs, outputs, groups, window };
        // TFLite has the outputs as the first axis, and the kernels want them as the last.
        let per_output = weights.len() / outputs;
        let kernel = (0..weights.len()).map(|at| weights[at % outputs * per_output + at / outputs]).collect();
        let shape = UnitShape { conv, epsilon: 0.0, relu: self.relu, pool: None };
        let unit = FrozenUnit::new(&Compute::cpu(Kernels::Tuned), kernel, bias, shape);
        Some((Operation::Convolution(Box::new(unit)), ConvShape { batch: 1, ..conv }.output_dims()))
    }
}

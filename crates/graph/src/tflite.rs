//! Our TFLite exports as a graph. Quantised tensors are computed in floats and then rounded to the nearest value that
//! int8 can hold, which gives the results of integer arithmetic except for rare ties.

use std::sync::Arc;

use dawnwatch_formats::FormatError;
use dawnwatch_formats::tflite::{self, Operator, OperatorKind, Quantization, Tensor, TensorId, Values, unsupported};
use dawnwatch_kernels::inference::{Arithmetic, Convolution, Function, Pooling, Reduction, Sliding};

use crate::graph::{Graph, Id, Op, len_of};
use crate::plan::Weights;
use crate::view::View;

/// The limit on the floats in all the activations of one image.
const MAX_ACTIVATIONS: usize = 1 << 30;
const MAX_WINDOW: usize = 15;

/// `[height, width, channels]`.
type Image = [usize; 3];

pub struct Imported {
    pub graph: Graph,
    pub weights: Weights,
    /// The height and width of an input image.
    pub size: [usize; 2],
    /// For each of the file's tensors, the node that computes it, unless it is a constant.
    pub nodes: Vec<Option<Id>>,
}

/// A vector counts as a map of one pixel.
fn image_of(tensor: &Tensor) -> Option<Image> {
    match tensor.shape[..] {
        [1, height, width, channels] => Some([height, width, channels]),
        [1, channels] => Some([1, 1, channels]),
        _ => None,
    }
}

pub fn import(source: &tflite::Graph) -> Result<Imported, FormatError> {
    let mut activations = source.tensors.iter().filter(|tensor| !tensor.is_constant());
    let floats = activations.try_fold(0usize, |total, tensor| total.checked_add(tensor.element_count()?));
    if floats.is_none_or(|floats| floats > MAX_ACTIVATIONS) {
        return Err(FormatError::damaged("its tensors are empty, or over the limit of 4 GiB an image"));
    }
    let input = source.tensors.get(source.input).filter(|input| !input.is_constant());
    let size @ [height, width] = match input.and_then(image_of) {
        Some([height, width, 3]) => [height, width],
        _ => return Err(unsupported("its input must be one RGB image, channels last")),
    };
    let graph = Graph::new(height * width * 3);
    let mut imported = Imported { graph, weights: Vec::new(), size, nodes: vec![None; source.tensors.len()] };
    imported.set_node(source, source.input, Graph::INPUT);
    for (index, operator) in source.operators.iter().enumerate() {
        let kind = operator.kind;
        let misfit = || unsupported(format!("its operator {index} ({kind:?}) has operands that our exports do not"));
        imported.add(source, operator).ok_or_else(misfit)?;
    }
    match imported.activation(source, source.output) {
        Some((output, [1, 1, _])) => imported.graph.output = output,
        _ => return Err(unsupported("its output must be logits")),
    }
    Ok(imported)
}

impl Imported {
    /// A tensor that an earlier operator has computed.
    fn activation(&self, source: &tflite::Graph, tensor: TensorId) -> Option<(Id, Image)> {
        Some(((*self.nodes.get(tensor)?)?, image_of(&source.tensors[tensor])?))
    }

    fn set_node(&mut self, source: &tflite::Graph, tensor: TensorId, mut node: Id) {
        if let Tensor { values: Values::I8(_), quantization: Some(Quantization { scales, zero_point }), .. } =
            &source.tensors[tensor]
        {
            let [low, high] = [i8::MIN, i8::MAX].map(|end| f32::from(end) - f32::from(*zero_point));
            node = self.graph.add(Op::Map(Function::Quantize { scale: scales[0], low, high }), &[node]);
        }
        self.nodes[tensor] = Some(node);
    }

    /// `None` if the operands do not fit.
    fn add(&mut self, source: &tflite::Graph, operator: &Operator) -> Option<()> {
        let Operator { kind, ref inputs, output } = *operator;
        let operands: Vec<&Tensor> = inputs.iter().map(|&id| source.tensors.get(id)).collect::<Option<_>>()?;
        let (input, image @ [height, width, channels]) = self.activation(source, *inputs.first()?)?;
        let (mut node, output_image) = match (kind, &operands[1..]) {
            (OperatorKind::Conv { stride, same, .. }, &[weights, bias]) => {
                self.convolve(input, image, [weights, bias], stride, same)?
            }
            (OperatorKind::Dense, &[weights, bias])
                if height * width == 1 && weights.shape.last() == Some(&channels) =>
            {
                self.convolve(input, image, [weights, bias], 1, false)?
            }
            (OperatorKind::MaxPool { size, stride, same }, []) => {
                let window = window(size, stride, same, image)?;
                let [height, width] = window.output([height, width]);
                (self.graph.add(Op::Pool { pooling: Pooling::Max, image, window }, &[input]), [height, width, channels])
            }
            (OperatorKind::Add { .. }, [_]) => {
                let (other, _) = self.activation(source, inputs[1]).filter(|(_, other)| *other == image)?;
                let op = Op::Combine { arithmetic: Arithmetic::Add, shapes: [image.to_vec(), image.to_vec()] };
                (self.graph.add(op, &[input, other]), image)
            }
            (OperatorKind::Gelu, []) => (self.graph.add(Op::Map(Function::Gelu), &[input]), image),
            (OperatorKind::Pad, [Tensor { values: Values::I32(amounts), .. }]) => {
                let amounts: Vec<usize> =
                    amounts.iter().map(|&pixels| pixels.try_into().ok()).collect::<Option<_>>()?;
                let [0, 0, top, bottom, left, right, 0, 0] = amounts[..] else { return None };
                let op =
                    Op::Pad { shape: image.to_vec(), amounts: vec![(top, bottom), (left, right), (0, 0)], value: 0.0 };
                (self.graph.add(op, &[input]), [height + top + bottom, width + left + right, channels])
            }
            (OperatorKind::Mean | OperatorKind::Max, [axes]) if axes.values == Values::I32(vec![1, 2]) => {
                let reduction = if kind == OperatorKind::Max { Reduction::Max } else { Reduction::Mean };
                let op = Op::Reduce { reduction, shape: image.to_vec(), is_reduced: vec![true, true, false] };
                (self.graph.add(op, &[input]), [1, 1, channels])
            }
            // Every tensor is held as floats.
            (OperatorKind::Quantize | OperatorKind::Dequantize, []) => (input, image),
            _ => return None,
        };
        if matches!(kind, OperatorKind::Conv { relu: true, .. } | OperatorKind::Add { relu: true }) {
            node = self.graph.add(Op::Map(Function::Relu), &[node]);
        }
        let declared = source.tensors.get(output)?;
        let fits = image_of(declared) == Some(output_image) && !declared.is_constant() && self.nodes[output].is_none();
        fits.then(|| self.set_node(source, output, node))
    }

    /// A dense layer is a convolution over one pixel.
    fn convolve(
        &mut self,
        input: Id,
        image: Image,
        [kernel, bias]: [&Tensor; 2],
        stride: usize,
        same: bool,
    ) -> Option<(Id, Image)> {
        let [height, width, inputs] = image;
        let (outputs, size, group_inputs) = match kernel.shape[..] {
            [outputs, height, width, inputs] if height == width => (outputs, height, inputs),
            [outputs, inputs] => (outputs, 1, inputs),
            _ => return None,
        };
        let [kernel, bias] = [self.weight(kernel)?, self.weight(bias)?];
        let groups = inputs / group_inputs;
        if groups * group_inputs != inputs || !outputs.is_multiple_of(groups) || self.graph[bias].len != outputs {
            return None;
        }
        let conv = Convolution {
            pixels: [height, width],
            inputs,
            outputs,
            groups,
            window: window(size, stride, same, image)?,
        };
        // TFLite has the outputs as the first axis, and the graph has them as the last.
        let kernel = self.graph.view(kernel, View::transposition(&[outputs, conv.depth()], &[1, 0]));
        let node = self.graph.add(Op::layer(conv), &[input, kernel, bias]);
        let [height, width] = conv.output_pixels();
        Some((node, [height, width, outputs]))
    }

    fn weight(&mut self, tensor: &Tensor) -> Option<Id> {
        self.weights.push(Arc::new(tensor.dequantized()?));
        Some(self.graph.add(Op::Weight { index: self.weights.len() - 1, len: len_of(&tensor.shape) }, &[]))
    }
}

fn window(size: usize, stride: usize, same: bool, [height, width, _]: Image) -> Option<Sliding> {
    let allowed = 1..=MAX_WINDOW;
    if !allowed.contains(&size) || !allowed.contains(&stride) {
        return None;
    }
    let window = Sliding { size: [size; 2], stride: [stride; 2], ..Sliding::POINT };
    let window = if same { window.padded_to_cover([height, width]) } else { window };
    window.checked_output([height, width]).map(|_| window)
}

//! Running a graph on the CPU kernels. Quantised tensors are computed in floats and then rounded to the
//! nearest value that int8 can hold, which gives the results of integer arithmetic except for rare ties.

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_formats::tflite::{Graph, Quantization, Tensor, TensorId, Values, unsupported};

use super::plan::{Node, Operation, dims_of};
use crate::compute::{Compute, ops, read_back};
use crate::config::Kernels;

/// The limit on the floats in all the activations of one image.
const MAX_ACTIVATIONS: usize = 1 << 30;

pub struct Interpreter {
    nodes: Vec<Node>,
    /// For each tensor, its quantisation if it is in int8.
    quantizations: Vec<Option<Quantization>>,
    /// For each tensor, the last node that reads it.
    last_reader: Vec<usize>,
    input: TensorId,
    output: TensorId,
    size: usize,
    classes: usize,
}

impl Interpreter {
    pub fn new(graph: Graph) -> Result<Self> {
        ensure!(
            activation_count(&graph).is_some_and(|floats| floats <= MAX_ACTIVATIONS),
            "its tensors are empty, or over the limit of 4 GiB an image"
        );
        let size = match graph.tensors.get(graph.input).and_then(dims_of) {
            Some([1, height, width, 3]) if height == width => height,
            _ => bail!(unsupported("its input must be one square RGB image, channels last")),
        };
        let mut computed = vec![None; graph.tensors.len()];
        computed[graph.input] = Some([1, size, size, 3]);
        let mut last_reader = vec![0; graph.tensors.len()];
        let mut nodes = Vec::new();
        for (index, operator) in graph.operators.iter().enumerate() {
            let node = Node::plan(&graph, operator, &computed).with_context(|| {
                let kind = operator.kind;
                unsupported(format!("its operator {index} ({kind:?}) has operands that our exports do not"))
            })?;
            computed[node.output] = Some(node.output_dims);
            for &input in &node.inputs {
                last_reader[input] = index;
            }
            nodes.push(node);
        }
        let Some(&Some([1, 1, 1, classes])) = computed.get(graph.output) else {
            bail!(unsupported("its output must be logits"))
        };
        // The caller reads it, after every node.
        last_reader[graph.output] = usize::MAX;
        let quantizations = graph.tensors.into_iter().map(int8_quantization).collect();
        Ok(Self { nodes, quantizations, last_reader, input: graph.input, output: graph.output, size, classes })
    }

    /// The side of an input image, in pixels.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn classes(&self) -> usize {
        self.classes
    }

    /// The logits of one or more images. `observe` is called with each activation.
    pub fn run(&self, mut pixels: Vec<f32>, observe: &mut dyn FnMut(TensorId, &[f32])) -> Result<Vec<f32>> {
        let images = pixels.len() / (3 * self.size * self.size);
        let mut activations = vec![Vec::new(); self.quantizations.len()];
        self.round_if_quantized(self.input, &mut pixels);
        observe(self.input, &pixels);
        activations[self.input] = pixels;
        for (index, node) in self.nodes.iter().enumerate() {
            let mut output = run_node(node, &activations, images)?;
            self.round_if_quantized(node.output, &mut output);
            observe(node.output, &output);
            activations[node.output] = output;
            for &input in &node.inputs {
                if self.last_reader[input] == index {
                    activations[input] = Vec::new();
                }
            }
        }
        Ok(activations.swap_remove(self.output))
    }

    fn round_if_quantized(&self, tensor: TensorId, values: &mut [f32]) {
        let Some(Quantization { scales, zero_point }) = &self.quantizations[tensor] else { return };
        let scale = scales[0];
        let lowest = f32::from(i8::MIN) - f32::from(*zero_point);
        let highest = f32::from(i8::MAX) - f32::from(*zero_point);
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for value in values.iter_mut() {
                    *value = (*value / scale).round_ties_even().clamp(lowest, highest) * scale;
                }
            },
        );
    }
}

/// `None` if an activation is empty, or the count overflows.
fn activation_count(graph: &Graph) -> Option<usize> {
    let mut activations = graph.tensors.iter().filter(|tensor| !tensor.is_constant());
    activations.try_fold(0usize, |total, tensor| total.checked_add(tensor.element_count()?))
}

fn int8_quantization(tensor: Tensor) -> Option<Quantization> {
    match tensor.values {
        Values::I8(_) => tensor.quantization,
        Values::F32(_) | Values::I32(_) => None,
    }
}

fn run_node(node: &Node, activations: &[Vec<f32>], images: usize) -> Result<Vec<f32>> {
    let [_, height, width, channels] = node.input_dims;
    let input = &activations[node.inputs[0]];
    let input_tensor = || Compute::cpu(Kernels::Tuned).tensor(input.clone(), [images, height, width, channels]);
    match node.operation {
        Operation::Convolution(ref unit) => read_back(unit.apply(input_tensor(), None)),
        Operation::MaxPool(window) => read_back(ops::max_pool(input_tensor(), window)),
        Operation::GlobalPool(summary) => read_back(ops::global_pool(Kernels::Tuned, input_tensor(), summary)),
        Operation::Add { relu } => {
            let sums = input.iter().zip(&activations[node.inputs[1]]).map(|(a, b)| a + b);
            Ok(sums.map(|sum| if relu && sum < 0.0 { 0.0 } else { sum }).collect())
        }
        Operation::Pad { top, left } => {
            let [_, padded_height, padded_width, _] = node.output_dims;
            let mut padded = vec![0.0; images * padded_height * padded_width * channels];
            for (index, row) in input.chunks(width * channels).enumerate() {
                let image = index / height;
                let padded_row = image * padded_height + top + index % height;
                let start = (padded_row * padded_width + left) * channels;
                padded[start..][..row.len()].copy_from_slice(row);
            }
            Ok(padded)
        }
        Operation::Copy => Ok(input.clone()),
    }
}

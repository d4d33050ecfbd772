//! One operation on our kernels.

use std::borrow::Cow;
use std::ops::Deref;

use dawnwatch_kernels::inference::{self as kernels, Layer, Operands, PackedLayer, Reduction, Rounded};
use dawnwatch_kernels::{Buffer, Precision};

use crate::graph::{Graph, Node, Op, len_of};

pub(crate) enum Tensor<'a> {
    Given(Cow<'a, [f32]>),
    Computed(Buffer),
}

impl Deref for Tensor<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Given(values) => values,
            Self::Computed(values) => values,
        }
    }
}

/// The inputs that [`pack`] takes in, and that [`compute`] then does not read.
pub(crate) fn packed_inputs(op: &Op) -> std::ops::Range<usize> {
    match op {
        Op::Layer { .. } => 1..3,
        Op::ExpandedDepthwise(_) => 1..5,
        _ => 0..0,
    }
}

/// What a node usually runs on.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub items: usize,
    /// The images in one item. If there are several, any two of a linear layer's rows may be of different ones.
    pub item_images: usize,
}

/// A node's layers, from the values of its inputs.
pub(crate) fn pack(node: &Node, inputs: &[&[f32]], batch: Batch, precision: Precision) -> Vec<PackedLayer> {
    let pack_layer = |layer: Layer, weights: usize| {
        let images = batch.items * node.len / layer.conv.output_len();
        PackedLayer::new(layer, inputs[weights], inputs[weights + 1], images, precision)
    };
    match node.op {
        Op::Layer { layer, .. } if batch.item_images > 1 && layer.conv.is_linear() => {
            vec![PackedLayer::row_by_row(layer, inputs[1], inputs[2], precision)]
        }
        Op::Layer { layer, .. } => vec![pack_layer(layer, 1)],
        Op::ExpandedDepthwise([first, second]) => {
            vec![PackedLayer::row_by_row(first, inputs[1], inputs[2], precision), pack_layer(second, 3)]
        }
        _ => Vec::new(),
    }
}

/// A constant input has one item's values, and any other has those of all the `items`.
pub(crate) fn compute(
    graph: &Graph,
    node: &Node,
    inputs: &[&[f32]],
    layers: &[PackedLayer],
    items: usize,
    precision: Precision,
    rounded: Rounded,
) -> Buffer {
    let items_of = |index: usize| if graph[node.inputs[index]].is_constant { 1 } else { items };
    let for_each_item = |index: usize| match items / items_of(index) {
        1 => Tensor::Given(inputs[index].into()),
        copies => Tensor::Computed(kernels::concatenate(&vec![inputs[index]; copies], 1)),
    };
    match &node.op {
        Op::Input { .. } | Op::Weight { .. } | Op::Literal(_) => unreachable!("these are given, and not computed"),
        Op::View(view) => kernels::walk(inputs[0], graph[node.inputs[0]].len, view.start(), view.steps()),
        Op::Gather { shape, axis, indices } => {
            kernels::gather(inputs[0], shape[*axis], len_of(&shape[axis + 1..]), indices)
        }
        Op::Concat { shapes, axis } => {
            let parts: Vec<Tensor> = (0..inputs.len()).map(for_each_item).collect();
            kernels::concatenate(
                &parts.iter().map(Tensor::deref).collect::<Vec<_>>(),
                items * len_of(&shapes[0][..*axis]),
            )
        }
        Op::Pad { shape, amounts, value } => kernels::pad(inputs[0], shape, amounts, *value),
        Op::Map(function) => kernels::map(*function, inputs[0]),
        Op::Combine { arithmetic, shapes } => {
            let [left, right] = [0, 1].map(|side| [&[items_of(side)], &shapes[side][..]].concat());
            kernels::combine(*arithmetic, [inputs[0], inputs[1]], [&left, &right])
        }
        Op::Reduce { reduction, shape, is_reduced } => reduce(*reduction, inputs[0], shape, is_reduced),
        Op::Pool { pooling, image, window } => kernels::pool(*pooling, inputs[0], *image, window),
        Op::Layer { has_gate, has_residual, .. } => {
            let gate = has_gate.then(|| for_each_item(3));
            let residual = has_residual.then(|| for_each_item(inputs.len() - 1));
            let operands = Operands { input: &for_each_item(0), gate: gate.as_deref(), residual: residual.as_deref() };
            layers[0].run_rounded(operands, rounded)
        }
        Op::ExpandedDepthwise(_) => layers[0].run_with_depthwise(&layers[1], inputs[0]),
        Op::MatMul(shape) => kernels::multiply_matrices(*shape, &for_each_item(0), &for_each_item(1)),
        Op::Softmax { width } => kernels::softmax(inputs[0], *width),
        Op::LayerNorm { epsilon } => kernels::layer_norm(inputs[0], inputs[1], inputs[2], *epsilon),
        Op::Attention(shape) => {
            let operands = [0, 1, 2].map(for_each_item);
            kernels::attention(*shape, operands.each_ref().map(Tensor::deref), inputs.get(3).copied(), precision)
        }
    }
}

/// One run of neighbouring axes at a time, from the innermost outwards.
fn reduce(reduction: Reduction, input: &[f32], shape: &[usize], is_reduced: &[bool]) -> Buffer {
    let axes: Vec<(&usize, &bool)> = shape.iter().zip(is_reduced).filter(|(extent, _)| **extent > 1).collect();
    let mut result: Option<Buffer> = None;
    let mut inner = 1;
    for run in axes.chunk_by(|outer, inner| outer.1 == inner.1).rev() {
        let extent: usize = run.iter().map(|(extent, _)| **extent).product();
        if *run[0].1 {
            result = Some(kernels::reduce(reduction, result.as_deref().unwrap_or(input), extent, inner));
        } else {
            inner *= extent;
        }
    }
    result.unwrap_or_else(|| Buffer::copy_of(input))
}

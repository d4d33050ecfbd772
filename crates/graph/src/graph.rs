//! The graph: a list of operations, each of which reads only earlier ones.

use std::sync::Arc;

use dawnwatch_kernels::inference::{
    Arithmetic, AttentionShape, Convolution, Function, Layer, Pooling, ProductShape, Reduction, Sliding,
};

use crate::view::View;

/// A node's place in its graph. It also names the node's result.
pub type Id = usize;
pub type Shape = Vec<usize>;

/// Where an operation describes less than its input has, the input holds several such parts in a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The pixels, as `[height, width, 3]`.
    Input {
        len: usize,
    },
    /// One of a checkpoint's tensors, by its place in the list of weights.
    Weight {
        index: usize,
        len: usize,
    },
    Literal(Arc<[f32]>),
    View(View),
    Gather {
        shape: Shape,
        axis: usize,
        indices: Arc<[usize]>,
    },
    Concat {
        shapes: Vec<Shape>,
        axis: usize,
    },
    /// The amounts are before and after, for each axis.
    Pad {
        shape: Shape,
        amounts: Vec<(usize, usize)>,
        value: f32,
    },
    Map(Function),
    /// The shapes have the same number of axes, and those of extent 1 repeat.
    Combine {
        arithmetic: Arithmetic,
        shapes: [Shape; 2],
    },
    Reduce {
        reduction: Reduction,
        shape: Shape,
        is_reduced: Vec<bool>,
    },
    /// `image` is `[height, width, channels]`.
    Pool {
        pooling: Pooling,
        image: [usize; 3],
        window: Sliding,
    },
    /// A convolution or a linear layer. It reads its input, constant weights and a constant bias, and then the gate and
    /// the residual if it has them.
    Layer {
        layer: Layer,
        has_gate: bool,
        has_residual: bool,
    },
    /// A linear layer and then a depthwise one. It reads its input, and the weights and the bias of each.
    ExpandedDepthwise([Layer; 2]),
    MatMul(ProductShape),
    Softmax {
        width: usize,
    },
    /// It reads its input, a constant scale and a constant bias. Rows are as long as those.
    LayerNorm {
        epsilon: f32,
    },
    /// It reads the queries, the keys and the values, and then perhaps a constant bias as `[heads, keys, queries]`.
    Attention(AttentionShape),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Id>,
    /// The floats in its result, for one item.
    pub len: usize,
    /// Whether it depends on weights and literals alone, so that it is computed once for each checkpoint.
    pub is_constant: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    pub output: Id,
}

/// A count that overflows is `usize::MAX`, which is over every limit.
pub(crate) fn len_of(shape: &[usize]) -> usize {
    shape.iter().fold(1, |len, &extent| len.saturating_mul(extent))
}

pub(crate) fn with_extent(shape: &[usize], axis: usize, extent: usize) -> Shape {
    let mut shape = shape.to_vec();
    shape[axis] = extent;
    shape
}

pub(crate) fn broadcast_shape([left, right]: &[Shape; 2]) -> Shape {
    left.iter().zip(right).map(|(&left, &right)| left.max(right)).collect()
}

impl Op {
    pub fn layer(conv: Convolution) -> Self {
        Self::Layer { layer: Layer { conv, function: Function::Identity }, has_gate: false, has_residual: false }
    }

    /// The result's shape, for the operations that have axes of their own.
    pub fn output_shape(&self) -> Option<Shape> {
        Some(match self {
            Self::Gather { shape, axis, indices } => with_extent(shape, *axis, indices.len()),
            Self::Concat { shapes, axis } => {
                with_extent(&shapes[0], *axis, shapes.iter().map(|shape| shape[*axis]).sum())
            }
            Self::Pad { shape, amounts, .. } => {
                shape.iter().zip(amounts).map(|(extent, (before, after))| before + extent + after).collect()
            }
            Self::Combine { shapes, .. } => broadcast_shape(shapes),
            Self::Reduce { shape, is_reduced, .. } => {
                shape.iter().zip(is_reduced).map(|(&extent, &is_reduced)| if is_reduced { 1 } else { extent }).collect()
            }
            _ => return None,
        })
    }

    /// The shape of each input, for the same operations.
    pub fn input_shapes(&self) -> &[Shape] {
        match self {
            Self::Gather { shape, .. } | Self::Pad { shape, .. } | Self::Reduce { shape, .. } => {
                std::slice::from_ref(shape)
            }
            Self::Concat { shapes, .. } => shapes,
            Self::Combine { shapes, .. } => shapes,
            _ => &[],
        }
    }

    /// `None` unless inputs of these lengths suit it.
    fn output_len(&self, inputs: &[usize]) -> Option<usize> {
        let parts = |len: usize, part: &[usize]| len.is_multiple_of(len_of(part)).then(|| len / len_of(part));
        let fits = |layer: &Layer, weights, bias| {
            weights == len_of(&[layer.conv.depth(), layer.conv.outputs]) && bias == layer.conv.outputs
        };
        match (self, inputs) {
            (Self::Input { len } | Self::Weight { len, .. }, []) => Some(*len),
            (Self::Literal(values), []) => Some(values.len()),
            (Self::View(view), &[len]) => (view.extent().end <= len).then(|| view.count()),
            (Self::Map(_), &[len]) => Some(len),
            (Self::Softmax { width }, &[len]) => parts(len, &[*width]).map(|_| len),
            (Self::LayerNorm { .. }, &[len, scale, bias]) if scale == bias => parts(len, &[scale]).map(|_| len),
            (Self::Pool { image: image @ [height, width, channels], window, .. }, &[len]) => {
                let [height, width] = window.checked_output([*height, *width])?;
                Some(len_of(&[parts(len, image)?, height, width, *channels]))
            }
            (Self::Layer { layer, has_gate, has_residual }, &[len, weights, bias, ref extras @ ..]) => {
                let images = parts(len, &[layer.conv.input_len()])?;
                let output = images.saturating_mul(layer.conv.output_len());
                let expected = [has_gate.then_some(images * layer.conv.inputs), has_residual.then_some(output)];
                (fits(layer, weights, bias) && expected.iter().flatten().eq(extras)).then_some(output)
            }
            (Self::ExpandedDepthwise([first, second]), &[len, first_weights, first_bias, weights, bias]) => {
                let rows = parts(len, &[first.conv.inputs])?;
                let output = parts(rows, &second.conv.pixels)?.saturating_mul(second.conv.output_len());
                (fits(first, first_weights, first_bias) && fits(second, weights, bias)).then_some(output)
            }
            (&Self::MatMul(ProductShape { rows, depth, columns }), &[left, right]) => {
                let count = parts(left, &[rows, depth])?;
                (right == len_of(&[count, depth, columns])).then(|| len_of(&[count, rows, columns]))
            }
            (Self::Attention(shape), &[queries, keys, values, ref bias @ ..]) => {
                let ProductShape { rows, columns, .. } = shape.scores;
                let heads = len_of(&[shape.sets([queries, keys, values])?, shape.heads]);
                let has_right_bias = bias.is_empty() || bias == [len_of(&[heads, rows, columns])];
                has_right_bias.then(|| len_of(&[heads, rows, shape.value_width]))
            }
            _ => {
                let has_these_lens = self.input_shapes().iter().map(|shape| len_of(shape)).eq(inputs.iter().copied());
                self.output_shape().filter(|_| has_these_lens).map(|shape| len_of(&shape))
            }
        }
    }
}

impl Graph {
    pub const INPUT: Id = 0;

    /// A graph whose output is its input, of `len` floats.
    pub fn new(len: usize) -> Self {
        let input = Node { op: Op::Input { len }, inputs: Vec::new(), len, is_constant: false };
        Self { nodes: vec![input], output: Self::INPUT }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Panics unless the inputs suit the operation. Importers check what files say before they call this.
    pub fn add(&mut self, op: Op, inputs: &[Id]) -> Id {
        let lens: Vec<usize> = inputs.iter().map(|&input| self[input].len).collect();
        let len = op.output_len(&lens).filter(|&len| len > 0);
        let len = len.unwrap_or_else(|| panic!("inputs of {lens:?} floats do not suit {op:?}"));
        let is_constant = inputs.iter().all(|&input| self[input].is_constant);
        self.nodes.push(Node { op, inputs: inputs.to_vec(), len, is_constant });
        self.nodes.len() - 1
    }

    /// Adds nothing if the view is all of its input.
    pub fn view(&mut self, input: Id, view: View) -> Id {
        if view == View::range(0..self[input].len) { input } else { self.add(Op::View(view), &[input]) }
    }

    /// `len` copies of a number.
    pub fn filled(&mut self, value: f32, len: usize) -> Id {
        let literal = self.add(Op::Literal([value].into()), &[]);
        self.view(literal, View::broadcast(&[1], &[len]))
    }

    /// Each row of the first input with all of the second.
    pub fn combine_rows(&mut self, arithmetic: Arithmetic, rows: Id, row: Id) -> Id {
        let width = self[row].len;
        self.add(
            Op::Combine { arithmetic, shapes: [vec![self[rows].len / width, width], vec![1, width]] },
            &[rows, row],
        )
    }

    /// Puts the last layer's input after the output, and returns its length. `None` if there is no such layer.
    pub fn append_features(&mut self) -> Option<usize> {
        let varying_input = |&id: &Id| self[id].inputs.iter().copied().find(|&input| !self[input].is_constant);
        let mut way_back = std::iter::successors(Some(self.output), varying_input);
        let features = self[way_back.find(|&id| matches!(self[id].op, Op::Layer { .. }))?].inputs[0];
        let shapes = vec![vec![self[self.output].len], vec![self[features].len]];
        self.output = self.add(Op::Concat { shapes, axis: 0 }, &[self.output, features]);
        Some(self[features].len)
    }

    /// The value of a literal that is one number.
    pub(crate) fn scalar(&self, id: Id) -> Option<f32> {
        match &self[id].op {
            Op::Literal(values) if values.len() == 1 => Some(values[0]),
            _ => None,
        }
    }

    /// How often each node is read. Being the output counts once.
    pub(crate) fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.nodes.len()];
        uses[self.output] = 1;
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if uses[id] > 0 {
                for &input in &node.inputs {
                    uses[input] += 1;
                }
            }
        }
        uses
    }
}

impl std::ops::Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id]
    }
}

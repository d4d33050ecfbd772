//! Recognises layer norm from its pieces: `(x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon)`.

use dawnwatch_kernels::inference::{Arithmetic, Function, Reduction};

use super::rewrite::{orders, rewrite};
use crate::graph::{Graph, Id, Node, Op, broadcast_shape};
use crate::view::View;

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, |new, node| {
        let (input, width, epsilon) = recognise(&new.graph, node)?;
        let scale = new.graph.filled(1.0, width);
        let bias = new.graph.filled(0.0, width);
        Some(new.graph.add(Op::LayerNorm { epsilon }, &[input, scale, bias]))
    })
}

/// The input, the length of its rows, and epsilon.
fn recognise(graph: &Graph, node: &Node) -> Option<(Id, usize, f32)> {
    let (centred, spread, width) = with_each_row(graph, node, Arithmetic::Divide)
        .and_then(|(centred, root, width)| Some((centred, base(graph, root, 0.5)?, width)))
        .or_else(|| {
            let (centred, factor, width) = with_each_row(graph, node, Arithmetic::Multiply)?;
            let root = base(graph, factor, -1.0);
            Some((centred, base(graph, factor, -0.5).or_else(|| base(graph, root?, 0.5))?, width))
        })?;
    let input = uncentred(graph, centred, width)?;
    let sum = &graph[spread];
    let (variance, epsilon) = orders(sum, Arithmetic::Add)
        .iter()
        .find_map(|&[main, other]| Some((sum.inputs[main], graph.scalar(sum.inputs[other])?)))?;
    let squares = averaged(graph, variance, width)?;
    let squared = match graph[squares].inputs[..] {
        [left, right] if left == right && graph[left].len == node.len && is(&graph[squares], Arithmetic::Multiply) => {
            left
        }
        _ => base(graph, squares, 2.0)?,
    };
    (uncentred(graph, squared, width)? == input).then_some((input, width, epsilon))
}

fn is(node: &Node, arithmetic: Arithmetic) -> bool {
    !orders(node, arithmetic).is_empty()
}

/// A matrix, the one number for each of its rows that it is combined with, and the length of the rows.
fn with_each_row(graph: &Graph, node: &Node, arithmetic: Arithmetic) -> Option<(Id, Id, usize)> {
    let Op::Combine { shapes, .. } = &node.op else { return None };
    orders(node, arithmetic).iter().find_map(|&[main, other]| {
        let [matrix, column] = [node.inputs[main], node.inputs[other]];
        let rows = graph[column].len;
        let width = node.len / rows;
        let repeats_along_rows =
            View::broadcast(&shapes[other], &broadcast_shape(shapes)) == View::broadcast(&[rows, 1], &[rows, width]);
        (graph[matrix].len == node.len && repeats_along_rows).then_some((matrix, column, width))
    })
}

fn base(graph: &Graph, id: Id, exponent: f32) -> Option<Id> {
    (graph[id].op == Op::Map(Function::Power(exponent))).then(|| graph[id].inputs[0])
}

/// The matrix whose rows a node averages.
fn averaged(graph: &Graph, id: Id, width: usize) -> Option<Id> {
    let node = &graph[id];
    let Op::Reduce { reduction: Reduction::Mean, shape, .. } = &node.op else { return None };
    let along_rows = View::broadcast(&[node.len, 1], &[node.len, width]);
    (View::broadcast(&node.op.output_shape()?, shape) == along_rows).then_some(node.inputs[0])
}

/// The matrix from whose rows a node subtracts their means.
fn uncentred(graph: &Graph, id: Id, width: usize) -> Option<Id> {
    let (input, mean, found_width) = with_each_row(graph, &graph[id], Arithmetic::Subtract)?;
    (found_width == width && averaged(graph, mean, width)? == input).then_some(input)
}

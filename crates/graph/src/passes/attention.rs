//! Recognises attention: a product, perhaps scaled and with constant biases, then a softmax and another product.

use dawnwatch_kernels::inference::{Arithmetic, AttentionShape};

use super::rewrite::{Rewriter, orders, rewrite};
use crate::graph::{Graph, Id, Node, Op, broadcast_shape};
use crate::view::View;

/// Scalings and biases between the first product and the softmax.
const MAX_TERMS: usize = 4;

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, recognise)
}

fn recognise(new: &mut Rewriter, node: &Node) -> Option<Id> {
    let Op::MatMul(second) = node.op else { return None };
    let softmax = new.sole(node.inputs[0]).filter(|softmax| softmax.op == Op::Softmax { width: second.depth })?;
    let mut scores = softmax.inputs[0];
    let mut biases = Vec::new();
    while let Some((input, bias, view)) = without_bias(new, scores).filter(|_| biases.len() < MAX_TERMS) {
        biases.push((bias, view));
        scores = input;
    }
    let (scores, scale) = without_scale(new, scores);
    let product = new.sole(scores)?;
    let Op::MatMul(first) = product.op else { return None };
    let (queries, query_scale) = without_scale(new, product.inputs[0]);
    let (keys, key_scale) = without_scale(new, product.inputs[1]);
    let scale = scale * query_scale * key_scale;
    if [first.rows, first.columns] != [second.rows, second.depth] || !scale.is_normal() || scale < 0.0 {
        return None;
    }
    let mut inputs = vec![queries, transposed(&mut new.graph, keys, first.depth, first.columns), node.inputs[1]];
    let mut total = None;
    for (bias, view) in biases {
        let bias = new.graph.view(bias, view);
        total = Some(total.map_or(bias, |earlier| new.graph.combine_rows(Arithmetic::Add, earlier, bias)));
    }
    inputs.extend(total.map(|bias| transposed(&mut new.graph, bias, first.rows, first.columns)));
    Some(new.graph.add(Op::Attention(AttentionShape::dense(first, second.columns, scale)), &inputs))
}

/// Each of its matrices.
fn transposed(graph: &mut Graph, id: Id, rows: usize, columns: usize) -> Id {
    graph.view(id, View::transposition(&[graph[id].len / (rows * columns), rows, columns], &[0, 2, 1]))
}

/// What a constant is added to, the constant, and the view that makes it as large.
fn without_bias(new: &Rewriter, id: Id) -> Option<(Id, Id, View)> {
    let node = new.sole(id)?;
    let Op::Combine { shapes, .. } = &node.op else { return None };
    orders(&node, Arithmetic::Add).iter().find_map(|&[main, other]| {
        let [input, bias] = [node.inputs[main], node.inputs[other]];
        let fits = new.graph[bias].is_constant && new.graph[input].len == node.len;
        fits.then(|| (input, bias, View::broadcast(&shapes[other], &broadcast_shape(shapes))))
    })
}

/// What is multiplied by a number, and the number. That is 1 for any other node.
fn without_scale(new: &Rewriter, mut id: Id) -> (Id, f32) {
    let mut scale = 1.0;
    for _ in 0..MAX_TERMS {
        let Some(node) = new.sole(id) else { break };
        let with_number =
            |&[main, other]: &[usize; 2]| Some((node.inputs[main], new.graph.scalar(node.inputs[other])?));
        let product = orders(&node, Arithmetic::Multiply).iter().find_map(with_number);
        let quotient = orders(&node, Arithmetic::Divide).iter().find_map(with_number);
        let Some((input, factor)) = product.or(quotient.map(|(input, divisor)| (input, 1.0 / divisor))) else { break };
        id = input;
        scale *= factor;
    }
    (id, scale)
}

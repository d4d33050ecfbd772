//! Folds a constant factor or term for each channel into the layer or the layer norm before it.
//! That covers batch norm, a linear layer's bias, and layer scale.

use dawnwatch_kernels::inference::Arithmetic;

use super::rewrite::{Rewriter, orders, rewrite};
use crate::graph::{Graph, Id, Node, Op, broadcast_shape, len_of};
use crate::view::View;

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, |new, node| {
        let Op::Combine { arithmetic, .. } = node.op else { return None };
        if !matches!(arithmetic, Arithmetic::Add | Arithmetic::Subtract | Arithmetic::Multiply | Arithmetic::Divide) {
            return None;
        }
        orders(node, arithmetic).iter().find_map(|&sides| fold(new, node, arithmetic, sides))
    })
}

fn fold(new: &mut Rewriter, node: &Node, arithmetic: Arithmetic, [main, other]: [usize; 2]) -> Option<Id> {
    let Op::Combine { shapes, .. } = &node.op else { return None };
    let constant = node.inputs[other];
    let producer = new.sole(node.inputs[main]).filter(|producer| producer.len == node.len)?;
    let has_weights_and_bias =
        matches!(producer.op, Op::LayerNorm { .. }) || new.plain_layer(node.inputs[main]).is_some();
    if !has_weights_and_bias || !new.graph[constant].is_constant {
        return None;
    }
    let [input, mut weights, bias] = producer.inputs[..] else { return None };
    let view = for_each_channel(&shapes[other], &broadcast_shape(shapes), new.graph[bias].len)?;
    let constant = new.graph.view(constant, view);
    if matches!(arithmetic, Arithmetic::Multiply | Arithmetic::Divide) {
        weights = new.graph.combine_rows(arithmetic, weights, constant);
    }
    let bias = new.graph.combine_rows(arithmetic, bias, constant);
    Some(new.graph.add(producer.op, &[input, weights, bias]))
}

/// The view that gives a constant's value for each channel, if it is the same at every pixel.
fn for_each_channel(constant: &[usize], whole: &[usize], channels: usize) -> Option<View> {
    if len_of(constant) == 1 {
        return Some(View::broadcast(&[1], &[channels]));
    }
    let first = (0..whole.len()).find(|&axis| len_of(&whole[axis..]) == channels)?;
    (len_of(&constant[..first]) == 1).then(|| View::broadcast(&constant[first..], &whole[first..]))
}

//! Moves a residual and an activation into the layer before them, which applies them while its sums are at hand.

use dawnwatch_kernels::inference::{Arithmetic, Function, Layer};

use super::rewrite::{Rewriter, orders, rewrite};
use crate::graph::{Graph, Id, Node, Op};

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, |new, node| fuse_function(new, node).or_else(|| fuse_residual(new, node)))
}

fn fuse_function(new: &mut Rewriter, node: &Node) -> Option<Id> {
    let Op::Map(function) = node.op else { return None };
    let producer = new.sole(node.inputs[0])?;
    let Op::Layer { layer: Layer { conv, function: Function::Identity }, has_gate, has_residual } = producer.op else {
        return None;
    };
    Some(new.graph.add(Op::Layer { layer: Layer { conv, function }, has_gate, has_residual }, &producer.inputs))
}

fn fuse_residual(new: &mut Rewriter, node: &Node) -> Option<Id> {
    if node.inputs.iter().any(|&input| new.graph[input].len != node.len) {
        return None;
    }
    let with_layer = |&[main, other]: &[usize; 2]| Some((new.plain_layer(node.inputs[main])?, node.inputs[other]));
    let ((layer, mut inputs), residual) = orders(node, Arithmetic::Add).iter().find_map(with_layer)?;
    inputs.push(residual);
    Some(new.graph.add(Op::Layer { layer, has_gate: false, has_residual: true }, &inputs))
}

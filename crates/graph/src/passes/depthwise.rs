//! Joins a linear layer to the depthwise convolution after it, so that the large tensor between them stays in cache.

use super::rewrite::rewrite;
use crate::graph::{Graph, Op};

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, |new, node| {
        let Op::Layer { layer: second, has_gate: false, has_residual: false } = node.op else { return None };
        let producer = new.sole(node.inputs[0])?;
        let Op::Layer { layer: first, has_gate: false, has_residual: false } = producer.op else { return None };
        let fits = first.conv.is_linear() && second.conv.is_depthwise() && first.conv.outputs == second.conv.inputs;
        let inputs = [&producer.inputs[..], &node.inputs[1..]].concat();
        fits.then(|| new.graph.add(Op::ExpandedDepthwise([first, second]), &inputs))
    })
}

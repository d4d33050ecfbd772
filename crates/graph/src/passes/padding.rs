//! Folds a border of zeros into the convolution after it, as Keras's and TensorFlow's networks need.

use super::rewrite::rewrite;
use crate::graph::{Graph, Op};

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, |new, node| {
        let Op::Layer { mut layer, has_gate: false, has_residual } = node.op else { return None };
        let pad = &new.graph[node.inputs[0]];
        let Op::Pad { amounts, value: 0.0, .. } = &pad.op else { return None };
        let conv = &mut layer.conv;
        let [ref outer @ .., vertical, horizontal, (0, 0)] = amounts[..] else { return None };
        let is_its_image = pad.op.output_shape()?.ends_with(&[conv.pixels[0], conv.pixels[1], conv.inputs]);
        if !is_its_image || outer.iter().any(|&amount| amount != (0, 0)) {
            return None;
        }
        for (axis, (before, after)) in [vertical, horizontal].into_iter().enumerate() {
            conv.pixels[axis] -= before + after;
            conv.window.padding[axis].0 += before;
            conv.window.padding[axis].1 += after;
        }
        let inputs = [&pad.inputs[..], &node.inputs[1..]].concat();
        Some(new.graph.add(Op::Layer { layer, has_gate: false, has_residual }, &inputs))
    })
}

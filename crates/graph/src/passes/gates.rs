//! Recognises the end of squeeze-and-excitation: a factor for each channel, which the next layer can apply as it reads.

use dawnwatch_kernels::inference::Arithmetic;

use super::rewrite::{orders, rewrite};
use crate::graph::{Graph, Op, broadcast_shape, len_of};
use crate::view::View;

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, |new, node| {
        let Op::Layer { layer, has_gate: false, has_residual } = node.op else { return None };
        let product = new.sole(node.inputs[0])?;
        let Op::Combine { shapes, .. } = &product.op else { return None };
        let conv = &layer.conv;
        let images = product.len / conv.input_len();
        let over_pixels = View::broadcast(&[images, 1, conv.inputs], &[images, len_of(&conv.pixels), conv.inputs]);
        let &[main, other] = orders(&product, Arithmetic::Multiply).iter().find(|&&[main, other]| {
            len_of(&shapes[main]) == product.len
                && View::broadcast(&shapes[other], &broadcast_shape(shapes)) == over_pixels
        })?;
        let mut inputs = node.inputs.clone();
        inputs[0] = product.inputs[main];
        inputs.insert(3, product.inputs[other]);
        Some(new.graph.add(Op::Layer { layer, has_gate: true, has_residual }, &inputs))
    })
}

//! Leaves out rows that nothing reads. A transformer's head takes one token, so most of its last block is not needed.

use std::ops::Range;

use dawnwatch_kernels::inference::{Convolution, Layer};

use crate::graph::{Graph, Id, Node, Op};
use crate::view::View;

/// An operation that makes each row of its result from the same row of its first inputs.
struct RowWise {
    inputs: usize,
    input_width: usize,
    output_width: usize,
}

impl RowWise {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let (inputs, input_width, output_width) = match &node.op {
            Op::Map(_) => (1, 1, 1),
            Op::Combine { shapes, .. } if shapes[0] == shapes[1] => (2, 1, 1),
            Op::LayerNorm { .. } => (1, graph[node.inputs[1]].len, graph[node.inputs[1]].len),
            Op::Layer { layer, has_gate: false, has_residual: false } if layer.conv.is_linear() => {
                (1, layer.conv.inputs, layer.conv.outputs)
            }
            _ => return None,
        };
        Some(Self { inputs, input_width, output_width })
    }

    fn input_range(&self, output: &Range<usize>) -> Range<usize> {
        output.start / self.output_width * self.input_width..output.end / self.output_width * self.input_width
    }
}

pub fn run(old: &Graph) -> Graph {
    let parts = needed_parts(old);
    let mut new = Graph::new(old[Graph::INPUT].len);
    let mut new_ids = vec![Graph::INPUT; parts.len()];
    for (id, node) in old.nodes().iter().enumerate().skip(1) {
        let Some(part) = &parts[id] else { continue };
        let mut inputs: Vec<Id> = node.inputs.iter().map(|&input| new_ids[input]).collect();
        let skipped = |index: usize| parts[node.inputs[index]].as_ref().map_or(0, |part| part.start);
        let mut op = node.op.clone();
        if let Op::View(view) = &op {
            new_ids[id] = new.view(inputs[0], view.without_first(skipped(0)));
            continue;
        }
        if let Some(rows) = RowWise::of(old, node).filter(|_| part.len() < node.len) {
            for (index, input) in inputs.iter_mut().enumerate().take(rows.inputs) {
                *input = new.view(*input, View::range(rows.input_range(part)).without_first(skipped(index)));
            }
            match &mut op {
                Op::Combine { shapes, .. } => *shapes = [vec![part.len()], vec![part.len()]],
                Op::Layer { layer: Layer { conv, .. }, .. } => {
                    *conv = Convolution::linear(part.len() / conv.outputs, conv.inputs, conv.outputs);
                }
                _ => {}
            }
        }
        new_ids[id] = new.add(op, &inputs);
    }
    new.output = new_ids[old.output];
    new
}

/// The part of each node's result that will be computed. `None` where nothing reads it.
fn needed_parts(graph: &Graph) -> Vec<Option<Range<usize>>> {
    let mut parts = vec![None; graph.nodes().len()];
    parts[graph.output] = Some(0..graph[graph.output].len);
    for (id, node) in graph.nodes().iter().enumerate().rev() {
        let Some(read) = parts[id].clone() else { continue };
        let row_wise = RowWise::of(graph, node);
        let width = row_wise.as_ref().map_or(node.len, |rows| rows.output_width);
        let part = read.start / width * width..read.end.next_multiple_of(width);
        for (index, &input) in node.inputs.iter().enumerate() {
            let needed = match (&node.op, &row_wise) {
                (Op::View(view), _) => view.extent(),
                (_, Some(rows)) if index < rows.inputs => rows.input_range(&part),
                _ => 0..graph[input].len,
            };
            let earlier = parts[input].clone().unwrap_or(needed.clone());
            parts[input] = Some(earlier.start.min(needed.start)..earlier.end.max(needed.end));
        }
        parts[id] = Some(part);
    }
    parts
}

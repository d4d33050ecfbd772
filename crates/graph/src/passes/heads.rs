//! Lets attention read its heads side by side, as a linear layer gives them, and write them so for the next.

use dawnwatch_kernels::inference::{AttentionShape, HeadPlace};

use super::rewrite::{Rewriter, rewrite};
use crate::graph::{Graph, Id, Node, Op};
use crate::view::View;

pub fn run(graph: &Graph) -> Graph {
    rewrite(graph, absorb_views)
}

fn absorb_views(new: &mut Rewriter, node: &Node) -> Option<Id> {
    let Op::View(after) = &node.op else { return None };
    let Node { op: Op::Attention(shape), mut inputs, len, .. } = new.sole(node.inputs[0])? else { return None };
    let [queries, keys, values] = [0, 1, 2].map(|at| source_of(&new.graph, inputs[at], shape.sizes()[at]));
    let sources = [queries?, keys?, values?];
    let (rows, width, heads) = (shape.scores.rows, shape.value_width, sources[0].heads);
    if shape.heads != 1 || sources.iter().any(|source| source.heads != heads) {
        return None;
    }
    let head_by_head = View::transposition(&[len / (rows * heads * width), rows, heads, width], &[0, 2, 1, 3]);
    let after = head_by_head.then(after)?;
    inputs[..3].copy_from_slice(&sources.map(|source| source.id));
    let shape = AttentionShape { heads, places: sources.map(|source| source.place), ..shape };
    let attention = new.graph.add(Op::Attention(shape), &inputs);
    Some(new.graph.view(attention, after))
}

#[derive(Clone, Copy)]
struct Source {
    id: Id,
    heads: usize,
    place: HeadPlace,
}

/// What an operand is a view of, if that only takes heads of `[rows, width]` out of longer rows.
fn source_of(graph: &Graph, operand: Id, [rows, width]: [usize; 2]) -> Option<Source> {
    let Node { op: Op::View(view), inputs, len, .. } = &graph[operand] else { return None };
    let [.., of_heads, of_rows, _] = view.steps() else { return None };
    let (id, heads, first, row_len) = (inputs[0], of_heads.count, view.start(), usize::try_from(of_rows.stride).ok()?);
    let sets = len / (heads * rows * width);
    if first + heads * width > row_len || graph[id].len != sets * rows * row_len {
        return None;
    }
    let columns = View::slice(&[sets * rows, row_len], 1, first, heads * width, 1);
    let expected = columns.then(&View::transposition(&[sets, rows, heads, width], &[0, 2, 1, 3]))?;
    (*view == expected).then_some(Source { id, heads, place: HeadPlace { first, row_len } })
}

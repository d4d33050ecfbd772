//! What the passes share: copying a graph node by node, and replacing those that match.

use std::collections::HashMap;

use dawnwatch_kernels::inference::{Arithmetic, Function, Layer};

use crate::graph::{Graph, Id, Node, Op};

/// The new graph so far.
pub struct Rewriter {
    pub graph: Graph,
    /// How often the old graph read what each new node stands for.
    uses: HashMap<Id, usize>,
}

/// `replace` is given each node that is in use, with its inputs already in the new graph. It may add nodes and
/// return the one that takes its place. Nodes that are then unused are dropped by the next pass, or by the plan.
pub fn rewrite(old: &Graph, mut replace: impl FnMut(&mut Rewriter, &Node) -> Option<Id>) -> Graph {
    let old_uses = old.uses();
    let uses = HashMap::from([(Graph::INPUT, old_uses[Graph::INPUT])]);
    let mut new = Rewriter { graph: Graph::new(old[Graph::INPUT].len), uses };
    let mut new_ids = vec![Graph::INPUT; old_uses.len()];
    for (id, node) in old.nodes().iter().enumerate().skip(1).filter(|(id, _)| old_uses[*id] > 0) {
        let node = Node { inputs: node.inputs.iter().map(|&input| new_ids[input]).collect(), ..node.clone() };
        let replacement = if node.is_constant { None } else { replace(&mut new, &node) };
        new_ids[id] = replacement.unwrap_or_else(|| new.graph.add(node.op, &node.inputs));
        assert_eq!(new.graph[new_ids[id]].len, node.len, "a pass changed a node's length");
        *new.uses.entry(new_ids[id]).or_default() += old_uses[id];
    }
    new.graph.output = new_ids[old.output];
    new.graph
}

impl Rewriter {
    /// A node that only one other reads, and that may therefore be merged into it.
    pub fn sole(&self, id: Id) -> Option<Node> {
        let node = &self.graph[id];
        (self.uses.get(&id) == Some(&1) && !node.is_constant).then(|| node.clone())
    }

    /// Such a node, if it is a layer that does nothing after its bias. Also returns its inputs.
    pub fn plain_layer(&self, id: Id) -> Option<(Layer, Vec<Id>)> {
        let Node { op, inputs, .. } = self.sole(id)?;
        let Op::Layer { layer, has_gate: false, has_residual: false } = op else { return None };
        (layer.function == Function::Identity).then_some((layer, inputs))
    }
}

/// The sides of a node's two inputs: as they are, and exchanged if the arithmetic allows that.
/// There are none if the node is anything but `wanted`.
pub fn orders(node: &Node, wanted: Arithmetic) -> &'static [[usize; 2]] {
    match node.op {
        Op::Combine { arithmetic, .. } if arithmetic != wanted => &[],
        Op::Combine { arithmetic: Arithmetic::Add | Arithmetic::Multiply, .. } => &[[0, 1], [1, 0]],
        Op::Combine { .. } => &[[0, 1]],
        _ => &[],
    }
}

//! Chooses layouts, by putting every transposition and slice off for as long as it can be.
//!
//! An operation that works in any order of axes is done in the order in which its input already lies. So the
//! transpositions between two channels-last convolutions meet, and cancel.

use std::collections::HashMap;

use crate::graph::{Graph, Id, Node, Op, Shape};
use crate::view::{View, inverse, permuted};

/// A result that has not been made yet: a view of a node of the new graph.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Deferred {
    source: Id,
    view: View,
}

struct Builder {
    graph: Graph,
    made: HashMap<Deferred, Id>,
}

pub fn run(old: &Graph) -> Graph {
    let mut new = Builder { graph: Graph::new(old[Graph::INPUT].len), made: HashMap::new() };
    let uses = old.uses();
    let mut results = vec![new.whole(Graph::INPUT); uses.len()];
    for (id, node) in old.nodes().iter().enumerate().skip(1).filter(|(id, _)| uses[*id] > 0) {
        let inputs: Vec<Deferred> = node.inputs.iter().map(|&input| results[input].clone()).collect();
        results[id] = new.add(node, &inputs);
    }
    new.graph.output = new.make(&results[old.output]);
    new.graph
}

impl Builder {
    fn whole(&self, source: Id) -> Deferred {
        Deferred { source, view: View::range(0..self.graph[source].len) }
    }

    fn make(&mut self, deferred: &Deferred) -> Id {
        *self.made.entry(deferred.clone()).or_insert_with(|| self.graph.view(deferred.source, deferred.view.clone()))
    }

    fn viewed(&mut self, input: &Deferred, view: View) -> Deferred {
        match input.view.then(&view) {
            Some(view) => Deferred { source: input.source, view },
            None => Deferred { source: self.make(input), view },
        }
    }

    fn add(&mut self, node: &Node, inputs: &[Deferred]) -> Deferred {
        if let Op::View(view) = &node.op {
            return self.viewed(&inputs[0], view.clone());
        }
        if let Op::Map(_) = node.op {
            let (stored, back) = inputs[0].view.in_storage_order();
            let input = self.make(&Deferred { source: inputs[0].source, view: stored });
            return Deferred { source: self.graph.add(node.op.clone(), &[input]), view: back };
        }
        if let Some(output_shape) = node.op.output_shape() {
            return self.add_in_storage_order(node, inputs, &output_shape);
        }
        let inputs: Vec<Id> = inputs.iter().map(|input| self.make(input)).collect();
        let id = self.graph.add(node.op.clone(), &inputs);
        self.whole(id)
    }

    fn add_in_storage_order(&mut self, node: &Node, inputs: &[Deferred], output_shape: &[usize]) -> Deferred {
        let shapes = node.op.input_shapes();
        // The largest activation decides. Among equals it is the latest, which is likely to be a layer's output.
        let weight = |&index: &usize| {
            let Deferred { source, view } = &inputs[index];
            (!self.graph[*source].is_constant, view.count(), *source)
        };
        let leader = (0..inputs.len()).max_by_key(weight).expect("the operation has an input");
        let order = inputs[leader].view.storage_order(&shapes[leader]);
        let mut ordered = Vec::new();
        for (input, shape) in inputs.iter().zip(shapes) {
            let input = self.viewed(input, View::transposition(shape, &order));
            ordered.push(self.make(&input));
        }
        let source = self.graph.add(with_axes_in(&node.op, &order), &ordered);
        Deferred { source, view: View::transposition(&permuted(output_shape, &order), &inverse(&order)) }
    }
}

fn with_axes_in(op: &Op, order: &[usize]) -> Op {
    let reorder = |shape: &Shape| permuted(shape, order);
    let place = |axis: &usize| inverse(order)[*axis];
    match op {
        Op::Gather { shape, axis, indices } => {
            Op::Gather { shape: reorder(shape), axis: place(axis), indices: indices.clone() }
        }
        Op::Concat { shapes, axis } => Op::Concat { shapes: shapes.iter().map(reorder).collect(), axis: place(axis) },
        Op::Pad { shape, amounts, value } => {
            Op::Pad { shape: reorder(shape), amounts: permuted(amounts, order), value: *value }
        }
        Op::Combine { arithmetic, shapes } => {
            Op::Combine { arithmetic: *arithmetic, shapes: shapes.each_ref().map(reorder) }
        }
        Op::Reduce { reduction, shape, is_reduced } => {
            Op::Reduce { reduction: *reduction, shape: reorder(shape), is_reduced: permuted(is_reduced, order) }
        }
        other => unreachable!("{other:?} has no axes"),
    }
}

//! The places at which a pass can stop, so that a network with the same first layers can go on from there.

use std::collections::BTreeSet;

use crate::graph::{Graph, Id, Op};
use crate::plan::{Plan, is_of_a_head, work};

/// The multiplications that take as long as one float takes to come from a disk.
const WORK_OF_A_KEPT_FLOAT: f64 = 150.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    /// How many come before it.
    pub steps: usize,
    /// What is kept for each item.
    pub floats: usize,
    /// The share of a pass that starting here saves, less what reading costs.
    pub saving: f64,
    /// The results that later steps read.
    pub(crate) live: Vec<Id>,
}

impl Plan {
    /// The cut that saves most, if only so many `steps` are known to stay as they are.
    pub fn best_cut(&self, steps: usize) -> Option<Cut> {
        self.cuts().take(steps).max_by(|a, b| a.saving.total_cmp(&b.saving))
    }

    /// Where the maps have become the vector that the head is given.
    pub fn cut_before_head(&self) -> Option<Cut> {
        let (graph, steps) = (self.graph(), self.steps());
        let is_of_the_body = |id: Id| match &graph[id].op {
            Op::Layer { layer, .. } => !is_of_a_head(layer.conv, graph[id].len / layer.conv.outputs),
            op => matches!(op, Op::ExpandedDepthwise(_) | Op::Attention(_) | Op::MatMul(_)),
        };
        let body = steps.iter().rposition(|step| is_of_the_body(step.node))?;
        let head =
            steps[body + 1..].iter().map(|step| &graph[step.node]).find(|it| matches!(it.op, Op::Layer { .. }))?;
        self.cuts().skip(body).find(|cut| cut.floats <= graph[head.inputs[0]].len)
    }

    /// The one after each step.
    pub(crate) fn cuts(&self) -> impl Iterator<Item = Cut> {
        let (graph, steps) = (self.graph(), self.steps());
        let whole: f64 = steps.iter().map(|step| work(graph, &graph[step.node]) as f64).sum();
        let (mut live, mut done) = (BTreeSet::from([Graph::INPUT]), 0.0);
        steps.iter().enumerate().map(move |(number, step)| {
            live.insert(step.node);
            live.retain(|id| !step.last_reads.contains(id));
            done += work(graph, &graph[step.node]) as f64;
            let floats: usize = live.iter().map(|&id| graph[id].len).sum();
            let saving = (done - floats as f64 * WORK_OF_A_KEPT_FLOAT) / whole;
            Cut { steps: number + 1, floats, saving, live: live.iter().copied().collect() }
        })
    }
}

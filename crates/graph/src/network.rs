//! A plan with one checkpoint's weights, on our kernels.

use std::collections::BTreeMap;
use std::sync::Arc;

use dawnwatch_kernels::inference::{PackedLayer, concatenate};
use dawnwatch_kernels::{Buffer, Precision};

use crate::compute::{Batch, Tensor, compute, pack, packed_inputs};
use crate::graph::{Graph, Id};
use crate::plan::{Plan, Stage, Weights};

/// The results that are still to be read.
type Live<'a> = BTreeMap<Id, Tensor<'a>>;

pub struct Network {
    plan: Arc<Plan>,
    /// For each step of the plan.
    bound: Vec<BoundStep>,
}

struct BoundStep {
    layers: Vec<PackedLayer>,
    /// For each input. It is empty unless it is a constant that the layers have not taken in.
    constants: Vec<Vec<f32>>,
}

impl Network {
    pub fn new(plan: Arc<Plan>, weights: Weights, precision: Precision) -> Self {
        let bound = plan.bind(weights, |number, inputs| {
            let node = &plan.graph()[plan.steps()[number].node];
            let items = plan.stages.iter().find(|stage| stage.steps.contains(&number)).map_or(1, |stage| stage.items);
            let kept = |(index, values): (usize, &&[f32])| {
                if packed_inputs(&node.op).contains(&index) { Vec::new() } else { values.to_vec() }
            };
            let constants = inputs.iter().enumerate().map(kept).collect();
            BoundStep {
                layers: pack(node, inputs, Batch { items, item_images: plan.item_images }, precision),
                constants,
            }
        });
        Self { plan, bound }
    }

    /// The outputs of one or more items. Panics unless `input` is whole items.
    pub fn run(&self, input: &[f32]) -> Vec<f32> {
        self.run_observed(input, &mut |_, _| {})
    }

    /// Also shows `observe` each node's result, for some of the items at a time.
    pub fn run_observed(&self, input: &[f32], observe: &mut dyn FnMut(Id, &[f32])) -> Vec<f32> {
        let graph = self.plan.graph();
        assert!(
            !input.is_empty() && input.len().is_multiple_of(graph[Graph::INPUT].len),
            "the input is not whole items"
        );
        observe(Graph::INPUT, input);
        self.run_stages(&self.plan.stages, input, observe)[&graph.output].to_vec()
    }

    /// Runs the last of `stages` on all the items, after the earlier ones have taken them in smaller groups.
    fn run_stages<'a>(&self, stages: &[Stage], input: &'a [f32], observe: &mut dyn FnMut(Id, &[f32])) -> Live<'a> {
        let Some((stage, earlier)) = stages.split_last() else {
            return Live::from([(Graph::INPUT, Tensor::Given(input.into()))]);
        };
        let graph = self.plan.graph();
        let item_len = graph[Graph::INPUT].len;
        let items = input.len() / item_len;
        let mut groups = Vec::new();
        for group in input.chunks(earlier.last().map_or(items, |previous| previous.items) * item_len) {
            groups.push(self.run_stages(earlier, group, observe));
        }
        let mut live = joined(groups);
        for number in stage.steps.clone() {
            let step = &self.plan.steps()[number];
            let result = self.run_step(number, &live, items);
            observe(step.node, &result);
            live.insert(step.node, Tensor::Computed(result));
            for id in &step.last_reads {
                live.remove(id);
            }
        }
        live
    }

    fn run_step(&self, number: usize, live: &Live, items: usize) -> Buffer {
        let graph = self.plan.graph();
        let node = &graph[self.plan.steps()[number].node];
        let BoundStep { layers, constants } = &self.bound[number];
        let inputs = node.inputs.iter().zip(constants);
        let inputs: Vec<&[f32]> =
            inputs.map(|(id, constant)| live.get(id).map_or(&constant[..], |values| values)).collect();
        compute(graph, node, &inputs, layers, items)
    }
}

/// The results of several groups of items, as those of one.
fn joined(mut groups: Vec<Live>) -> Live {
    if groups.len() == 1 {
        return groups.swap_remove(0);
    }
    let join = |id: &Id| {
        let parts: Vec<&[f32]> = groups.iter().map(|group| &group[id][..]).collect();
        (*id, Tensor::Computed(concatenate(&parts, 1)))
    };
    groups[0].keys().map(join).collect()
}

//! A plan with one checkpoint's weights, on our kernels.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use dawnwatch_kernels::inference::{PackedLayer, Rounded, concatenate};
use dawnwatch_kernels::{Buffer, Precision};
use xxhash_rust::xxh3::Xxh3;

use crate::compute::{Batch, Tensor, compute, pack, packed_inputs};
use crate::cuts::Cut;
use crate::graph::{Graph, Id, Op};
use crate::plan::{Plan, Stage, Weights};

/// The results that are still to be read.
type Live<'a> = BTreeMap<Id, Tensor<'a>>;

pub struct Network {
    plan: Arc<Plan>,
    /// For each step of the plan.
    bound: Vec<BoundStep>,
    precision: Precision,
}

struct BoundStep {
    layers: Vec<PackedLayer>,
    /// For each input. It is empty unless it is a constant that the layers have not taken in.
    constants: Vec<Vec<f32>>,
    /// Of its precision and all its constants.
    digest: u128,
}

/// Some of a plan's steps, and what the first of them start from.
struct Part<'a> {
    steps: Range<usize>,
    /// Each holds all the items.
    given: Vec<(Id, &'a [f32])>,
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
            let mut hash = Xxh3::with_seed(precision as u64);
            inputs.iter().for_each(|values| hash.update(bytemuck::cast_slice(values)));
            BoundStep {
                digest: hash.digest128(),
                layers: pack(node, inputs, Batch { items, item_images: plan.item_images }, precision),
                constants,
            }
        });
        Self { plan, bound, precision }
    }

    /// The outputs of one or more items. Panics unless `input` is whole items.
    pub fn run(&self, input: &[f32]) -> Vec<f32> {
        self.run_observed(input, &mut |_, _| {})
    }

    /// Also shows `observe` each node's result, for some of the items at a time. In bf16 it leaves out some.
    pub fn run_observed(&self, input: &[f32], observe: &mut dyn FnMut(Id, &[f32])) -> Vec<f32> {
        let items = self.items_in(input);
        observe(Graph::INPUT, input);
        let all = Part { steps: 0..self.bound.len(), given: vec![(Graph::INPUT, input)] };
        self.run_stages(&self.plan.stages, &all, 0..items, observe)[&self.plan.graph().output].to_vec()
    }

    /// One for each step. Networks of one plan compute alike for as long as these are equal.
    pub fn digests(&self) -> Vec<u128> {
        self.bound.iter().map(|step| step.digest).collect()
    }

    /// What [`Self::run_from`] needs. Together they give just what [`Self::run`] does.
    pub fn run_to(&self, cut: &Cut, input: &[f32]) -> Vec<f32> {
        let first = Part { steps: 0..cut.steps, given: vec![(Graph::INPUT, input)] };
        let live = self.run_stages(&self.plan.stages, &first, 0..self.items_in(input), &mut |_, _| {});
        cut.live.iter().map(|id| &live[id][..]).collect::<Vec<_>>().concat()
    }

    pub fn run_from(&self, cut: &Cut, mut kept: &[f32]) -> Vec<f32> {
        let (graph, items) = (self.plan.graph(), kept.len() / cut.floats);
        let given = cut.live.iter().filter_map(|&id| Some((id, kept.split_off(..items * graph[id].len)?))).collect();
        let rest = Part { steps: cut.steps..self.bound.len(), given };
        let passed = self.plan.stages.partition_point(|stage| stage.steps.end <= cut.steps);
        self.run_stages(&self.plan.stages[passed..], &rest, 0..items, &mut |_, _| {})[&graph.output].to_vec()
    }

    fn items_in(&self, input: &[f32]) -> usize {
        let len = self.plan.graph()[Graph::INPUT].len;
        assert!(!input.is_empty() && input.len().is_multiple_of(len), "the input is not whole items");
        input.len() / len
    }

    /// Runs the last of `stages` on all the items, after the earlier ones have taken them in smaller groups.
    fn run_stages<'a>(
        &self,
        stages: &[Stage],
        part: &Part<'a>,
        items: Range<usize>,
        observe: &mut dyn FnMut(Id, &[f32]),
    ) -> Live<'a> {
        let Some((stage, earlier)) = stages.split_last() else {
            let of_these = |&(id, all): &(Id, &'a [f32])| {
                let len = self.plan.graph()[id].len;
                (id, Tensor::Given(all[items.start * len..items.end * len].into()))
            };
            return part.given.iter().map(of_these).collect();
        };
        let group = earlier.last().map_or(items.len(), |previous| previous.items);
        let groups = items.clone().step_by(group).map(|first| first..items.end.min(first + group));
        let mut live = joined(groups.map(|group| self.run_stages(earlier, part, group, observe)).collect());
        let (steps, mut rounded) =
            (stage.steps.start.max(part.steps.start)..stage.steps.end.min(part.steps.end), Rounded::default());
        for number in steps.clone() {
            let step = &self.plan.steps()[number];
            rounded =
                Rounded { input: rounded.output, output: number + 1 < steps.end && self.hands_over_rounded(number) };
            let result = self.run_step(number, &live, items.len(), rounded);
            if !rounded.output {
                observe(step.node, &result);
            }
            live.insert(step.node, Tensor::Computed(result));
            for id in &step.last_reads {
                live.remove(id);
            }
        }
        live
    }

    /// Whether only the next step reads this one's result, and would round it to bf16 anyway.
    fn hands_over_rounded(&self, number: usize) -> bool {
        let [step, next] = [number, number + 1].map(|number| &self.plan.steps()[number]);
        let [writer, reader] = [step, next].map(|step| &self.plan.graph()[step.node]);
        matches!(writer.op, Op::Layer { has_gate: false, has_residual: false, .. })
            && matches!(reader.op, Op::Layer { has_gate: false, .. })
            && reader.inputs.iter().rposition(|&input| input == step.node) == Some(0)
            && next.last_reads.contains(&step.node)
            && self.bound[number].layers[0].can_round().output
            && self.bound[number + 1].layers[0].can_round().input
    }

    fn run_step(&self, number: usize, live: &Live, items: usize, rounded: Rounded) -> Buffer {
        let graph = self.plan.graph();
        let node = &graph[self.plan.steps()[number].node];
        let BoundStep { layers, constants, .. } = &self.bound[number];
        let inputs = node.inputs.iter().zip(constants);
        let inputs: Vec<&[f32]> =
            inputs.map(|(id, constant)| live.get(id).map_or(&constant[..], |values| values)).collect();
        compute(graph, node, &inputs, layers, items, self.precision, rounded)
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

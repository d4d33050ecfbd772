//! The inference graph on Burn: what GPUs run, and what our kernels are tested against.
//!
//! Every tensor is `[items, values]` in f32, and a constant has one item. Only products are computed in `--dtype`.

mod functions;
mod layers;
mod movement;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use burn::tensor::{Int, Tensor, TensorData};
use dawnwatch_core::panics::catch_with_message;
use dawnwatch_graph::{Graph, Id, Node, Op, Plan, Weights};
use dawnwatch_models::device::LoadedNetwork;

use super::device::Compute;
use super::failure::{device_failure, read_back};
use movement::Rows;

pub struct BurnNetwork {
    plan: Arc<Plan>,
    compute: Compute,
    /// For each step of the plan.
    bound: Vec<BoundStep>,
}

struct BoundStep {
    /// For each input.
    constants: Vec<Option<Rows>>,
    /// What [`movement::indices`] gives.
    indices: Option<Tensor<1, Int>>,
}

impl LoadedNetwork for BurnNetwork {
    fn run(&self, input: Vec<f32>) -> Result<Vec<f32>> {
        let outcome = catch_with_message(|| self.run_steps(input));
        let outcome = outcome.unwrap_or_else(|panic| Err(device_failure(&panic).into()));
        // A smaller batch may follow.
        outcome.inspect_err(|_| self.compute.release_memory())
    }
}

impl BurnNetwork {
    pub fn new(plan: Arc<Plan>, weights: Weights, compute: &Compute) -> Self {
        let on_host = plan.bind(weights, |_, inputs| inputs.iter().map(|values| values.to_vec()).collect::<Vec<_>>());
        let constant = |values: Vec<f32>| (!values.is_empty()).then(|| compute.flat(values).unsqueeze());
        let index_tensor = |indices: Vec<i32>| {
            let len = indices.len();
            Tensor::from_data(TensorData::new(indices, [len]), &compute.device)
        };
        let mut bound = Vec::new();
        for (step, inputs) in plan.steps().iter().zip(on_host) {
            let indices = movement::indices(&plan.graph()[step.node].op).map(index_tensor);
            bound.push(BoundStep { constants: inputs.into_iter().map(constant).collect(), indices });
        }
        Self { plan, compute: compute.clone(), bound }
    }

    fn run_steps(&self, input: Vec<f32>) -> Result<Vec<f32>> {
        let graph = self.plan.graph();
        let item_len = graph[Graph::INPUT].len;
        let items = input.len() / item_len;
        let mut live = BTreeMap::from([(Graph::INPUT, self.compute.upload(input, [items, item_len]))]);
        for (step, bound) in self.plan.steps().iter().zip(&self.bound) {
            let node = &graph[step.node];
            let input = |(id, constant): (&Id, &Option<Rows>)| constant.as_ref().unwrap_or_else(|| &live[id]).clone();
            let inputs = node.inputs.iter().zip(&bound.constants).map(input).collect();
            // First, so that Burn may compute in the memory of an input.
            for id in &step.last_reads {
                live.remove(id);
            }
            live.insert(step.node, self.compute(node, inputs, bound.indices.clone(), items).reshape([items, node.len]));
        }
        read_back(live[&graph.output].clone())
    }

    /// The result may have any two extents.
    fn compute(&self, node: &Node, mut inputs: Vec<Rows>, indices: Option<Tensor<1, Int>>, items: usize) -> Rows {
        let for_each_item = |rows: Rows| {
            let [_, len] = rows.dims();
            rows.expand([items, len])
        };
        let mut next = || inputs.remove(0);
        let compute = &self.compute;
        match &node.op {
            Op::Input { .. } | Op::Weight { .. } | Op::Literal(_) => unreachable!("these are given, and not computed"),
            Op::View(view) => movement::view(next(), view, indices),
            Op::Gather { shape, axis, .. } => {
                movement::around(next(), shape, *axis).select(1, indices.expect("a gather has indices")).flatten(1, 2)
            }
            Op::Concat { shapes, axis } => {
                let parts = shapes.iter().map(|shape| movement::around(for_each_item(next()), shape, *axis));
                Tensor::cat(parts.collect(), 1).flatten(1, 2)
            }
            Op::Pad { shape, amounts, value } => movement::pad(next(), shape, amounts, *value),
            Op::Map(function) => functions::apply(*function, next()),
            Op::Combine { arithmetic, shapes } => functions::combine(*arithmetic, [next(), next()], shapes),
            Op::Reduce { reduction, shape, is_reduced } => functions::reduce(*reduction, next(), shape, is_reduced),
            Op::Pool { pooling, image, window } => layers::pool(*pooling, next(), *image, window),
            Op::Layer { layer, has_gate, has_residual } => {
                let mut input = for_each_item(next());
                let parameters = [next(), next()];
                if *has_gate {
                    input = layers::gated(input, for_each_item(next()), &layer.conv);
                }
                layers::layer(compute, layer, input, parameters, has_residual.then(|| for_each_item(next())))
            }
            Op::ExpandedDepthwise([first, second]) => {
                let expanded = layers::layer(compute, first, next(), [next(), next()], None);
                layers::layer(compute, second, expanded, [next(), next()], None)
            }
            Op::MatMul(shape) => layers::multiply(compute, for_each_item(next()), for_each_item(next()), *shape),
            Op::Softmax { width } => layers::softmax(next(), *width),
            Op::LayerNorm { epsilon } => layers::layer_norm(next(), next(), next(), *epsilon),
            Op::Attention(shape) => {
                let operands = [next(), next(), next()].map(for_each_item);
                layers::attention(compute, shape, operands, inputs.pop())
            }
        }
    }
}

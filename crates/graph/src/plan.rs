//! What is decided about a graph before any weights are seen: the order of work, and when each result can go.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use dawnwatch_kernels::Precision;
use dawnwatch_kernels::inference::{Convolution, Rounded};
use rayon::prelude::*;

use crate::compute::{Batch, Tensor, compute, pack};
use crate::graph::{Graph, Id, Node, Op, len_of};

/// Rows that make it worth reading a layer's weights.
const ENOUGH_ROWS: usize = 384;
/// What the classifier asks for, and any other layer on a few vectors. More would leave the workers uneven shares.
const ITEMS_FOR_A_HEAD: usize = 8;
const ROWS_OF_A_HEAD: usize = 4;
/// Floats that one item may keep at once, and that the constants of one step may have: 8 GiB.
const MAX_FLOATS: usize = 1 << 31;
/// Multiplications for one item. A ViT-g needs a fiftieth of this.
const MAX_WORK: usize = 1 << 44;
/// Floats of dropped weights.
const WORTH_RELEASING: usize = 1 << 19;
/// What any node counts as, in floats, so that very many small ones are over a limit too.
const NODE_COST: usize = 256;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TooLarge(pub String);

/// One of a checkpoint's tensors, which need not be converted until it is packed.
pub trait Weight: Send + Sync {
    fn values(&self) -> Cow<'_, [f32]>;
}

impl Weight for Vec<f32> {
    fn values(&self) -> Cow<'_, [f32]> {
        self.into()
    }
}

/// In the order of [`Op::Weight`]'s indices.
pub type Weights = Vec<Arc<dyn Weight>>;

/// A node that depends on the pixels.
pub struct Step {
    pub node: Id,
    /// The results that no later step reads.
    pub last_reads: Vec<Id>,
    /// The constant nodes that its inputs are computed from, in order.
    constants: Vec<Id>,
}

/// Steps that take the same number of items at a time.
pub(crate) struct Stage {
    pub steps: Range<usize>,
    pub items: usize,
}

pub struct Plan {
    graph: Graph,
    steps: Vec<Step>,
    pub(crate) stages: Vec<Stage>,
    items_that_fit: usize,
    pub(crate) item_images: usize,
}

impl Plan {
    /// Plans the graph as it is, so run [`crate::passes::optimize`] first. Its output must depend on its input.
    pub fn new(graph: Graph, most_items: usize) -> Result<Self, TooLarge> {
        assert!(!graph[graph.output].is_constant, "the output does not depend on the input");
        let steps = schedule(&graph)?;
        let items_that_fit = MAX_FLOATS / check_size(&graph, &steps)?;
        let stages = stages(&graph, &steps, most_items.min(items_that_fit).max(1));
        Ok(Self { graph, steps, stages, items_that_fit, item_images: 1 })
    }

    /// For a graph with a fixed batch, whose one item is several images.
    pub fn with_item_images(self, item_images: usize) -> Self {
        Self { item_images, ..self }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// How many items may be in work at once, in all threads together, within the limit on activations.
    pub fn items_that_fit(&self) -> usize {
        self.items_that_fit
    }

    /// How many items our kernels are best given at once.
    pub fn best_items(&self) -> usize {
        self.stages.last().map_or(1, |stage| stage.items)
    }

    /// Calls `prepare` with each step's number and the values of its inputs, which are empty unless they are
    /// constant. The steps are taken in parallel, and a weight is dropped once the last that needs it is done.
    pub fn bind<T: Send>(&self, weights: Weights, prepare: impl Fn(usize, &[&[f32]]) -> T + Sync) -> Vec<T> {
        let weights_of = |step: &Step| -> BTreeMap<Id, Arc<dyn Weight>> {
            let weight = |&id: &Id| match self.graph[id].op {
                Op::Weight { index, .. } => Some((id, weights[index].clone())),
                _ => None,
            };
            step.constants.iter().filter_map(weight).collect()
        };
        let shares: Vec<_> = self.steps.iter().map(weights_of).collect();
        drop(weights);
        let bind_step = |(number, (step, weights)): (usize, (&Step, BTreeMap<Id, _>))| {
            let prepared = {
                let constants = self.constants(step, &weights);
                let value = |input| constants.get(input).map_or(&[][..], |values: &Tensor| values);
                prepare(number, &self.graph[step.node].inputs.iter().map(value).collect::<Vec<_>>())
            };
            let floats: usize = weights.keys().map(|&id| self.graph[id].len).sum();
            drop(weights);
            // Or the allocator would keep all the weights' memory, while the packed ones take as much again.
            if floats >= WORTH_RELEASING {
                dawnwatch_kernels::release_freed();
            }
            prepared
        };
        // One step to a task, since their sizes differ by thousands of times.
        let steps = self.steps.par_iter().zip(shares).enumerate().with_max_len(1);
        steps.map(|step| dawnwatch_kernels::on_this_thread(|| bind_step(step))).collect()
    }

    fn constants<'a>(&'a self, step: &Step, weights: &'a BTreeMap<Id, Arc<dyn Weight>>) -> BTreeMap<Id, Tensor<'a>> {
        let mut values = BTreeMap::<Id, Tensor>::new();
        for &id in &step.constants {
            let node = &self.graph[id];
            let value = match &node.op {
                Op::Weight { .. } => Tensor::Given(weights[&id].values()),
                Op::Literal(literal) => Tensor::Given(literal[..].into()),
                _ => {
                    let inputs: Vec<&[f32]> = node.inputs.iter().map(|input| &values[input][..]).collect();
                    let layers = pack(node, &inputs, Batch { items: 1, item_images: 1 }, Precision::F32);
                    Tensor::Computed(compute(
                        &self.graph,
                        node,
                        &inputs,
                        &layers,
                        1,
                        Precision::F32,
                        Rounded::default(),
                    ))
                }
            };
            assert_eq!(value.len(), node.len, "a weight has the wrong length");
            values.insert(id, value);
        }
        values
    }
}

fn schedule(graph: &Graph) -> Result<Vec<Step>, TooLarge> {
    let mut unread = graph.uses();
    let mut steps = Vec::new();
    let mut constant_floats = 0usize;
    for (id, node) in graph.nodes().iter().enumerate().skip(1) {
        if node.is_constant || unread[id] == 0 {
            continue;
        }
        let mut last_reads = Vec::new();
        for &input in node.inputs.iter().filter(|&&input| !graph[input].is_constant) {
            unread[input] -= 1;
            if unread[input] == 0 {
                last_reads.push(input);
            }
        }
        let constants = constants_of(graph, node);
        let floats = constants.iter().fold(0, |sum, &id| graph[id].len.max(NODE_COST).saturating_add(sum));
        constant_floats = constant_floats.saturating_add(floats);
        // A weight is counted again at each stage of its preparation.
        if floats > MAX_FLOATS || constant_floats > 4 * MAX_FLOATS {
            return Err(TooLarge("its constants are over the limit of 8 GiB".into()));
        }
        steps.push(Step { node: id, last_reads, constants });
    }
    Ok(steps)
}

fn constants_of(graph: &Graph, node: &Node) -> Vec<Id> {
    let mut found = BTreeSet::new();
    let mut pending: Vec<Id> = node.inputs.iter().copied().filter(|&input| graph[input].is_constant).collect();
    while let Some(id) = pending.pop() {
        if found.insert(id) {
            pending.extend(&graph[id].inputs);
        }
    }
    found.into_iter().collect()
}

/// Returns the most floats that one item keeps at once.
fn check_size(graph: &Graph, steps: &[Step]) -> Result<usize, TooLarge> {
    let mut live = graph[Graph::INPUT].len;
    let mut most_live = live;
    let mut total_work = 0usize;
    for step in steps {
        live = live.saturating_add(graph[step.node].len);
        for &id in step.constants.iter().chain([&step.node]) {
            total_work = total_work.saturating_add(work(graph, &graph[id]));
            most_live = most_live.max(live.saturating_add(working_len(&graph[id])));
        }
        live = live.saturating_sub(step.last_reads.iter().map(|&id| graph[id].len).sum());
    }
    if most_live > MAX_FLOATS {
        return Err(TooLarge("its activations are over the limit of 8 GiB an image".into()));
    }
    if total_work > MAX_WORK {
        return Err(TooLarge(format!("it is over the limit of {MAX_WORK:.1e} multiplications an image")));
    }
    Ok(most_live)
}

/// At least the floats that a window needs besides its input and its output.
fn working_len(node: &Node) -> usize {
    let conv = match node.op {
        Op::Layer { layer, .. } | Op::ExpandedDepthwise([_, layer]) => layer.conv,
        Op::Pool { image: [height, width, channels], window, .. } => {
            Convolution { pixels: [height, width], inputs: channels, outputs: channels, groups: 1, window }
        }
        _ => return 0,
    };
    conv.working_len(node.len / conv.output_len())
}

/// About how many multiplications or additions a node needs.
pub(crate) fn work(graph: &Graph, node: &Node) -> usize {
    let read = node.inputs.first().map_or(0, |&input| graph[input].len);
    let for_each_output = match &node.op {
        Op::Layer { layer, .. } => layer.conv.depth(),
        Op::ExpandedDepthwise([first, second]) => first.conv.depth().saturating_add(second.conv.depth()),
        Op::Pool { window, .. } => len_of(&window.size),
        Op::MatMul(shape) => shape.depth,
        Op::Attention(shape) => shape.scores.columns.saturating_mul(1 + shape.scores.depth.div_ceil(shape.value_width)),
        _ => 1,
    };
    node.len.saturating_mul(for_each_output).saturating_add(read)
}

pub(crate) fn is_of_a_head(conv: Convolution, rows: usize) -> bool {
    conv.pixels[1] == 1 && rows <= ROWS_OF_A_HEAD
}

/// Few items go through the large maps at a time, which then stay in cache. More are gathered for the small maps.
fn stages(graph: &Graph, steps: &[Step], most_items: usize) -> Vec<Stage> {
    let mut wanted = Vec::new();
    for step in steps {
        let node = &graph[step.node];
        let previous = wanted.last().copied().unwrap_or(1);
        let (conv, rows) = match &node.op {
            Op::Layer { layer, .. } => (layer.conv, node.len / layer.conv.outputs),
            Op::ExpandedDepthwise([first, _]) => (first.conv, graph[node.inputs[0]].len / first.conv.inputs),
            _ => {
                wanted.push(previous);
                continue;
            }
        };
        wanted.push(if is_of_a_head(conv, rows) {
            previous.max(ITEMS_FOR_A_HEAD)
        } else {
            ENOUGH_ROWS.div_ceil(rows).next_power_of_two()
        });
    }
    // From the end, since the groups may only grow.
    let mut stages = Vec::<Stage>::new();
    for (number, wanted) in wanted.into_iter().enumerate().rev() {
        let items = wanted.min(most_items);
        match stages.last_mut() {
            Some(later) if later.items <= items => later.steps.start = number,
            _ => stages.push(Stage { steps: number..number + 1, items }),
        }
    }
    stages.reverse();
    stages
}

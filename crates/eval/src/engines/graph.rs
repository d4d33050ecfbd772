//! An inference graph as a classifier, on our kernels or on another backend.

use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::FloatType;
use dawnwatch_graph::{Graph, Network, Plan, Precision, Weights, passes};
use dawnwatch_models::device::{Device, LoadedNetwork, precision};

use super::batch_limit::{BatchLimit, Item};
use super::frozen::{Beginning, Beginnings, FrozenLayers};
use super::gpu_check::GpuCheck;
use crate::classifier::{Batching, Classifier, ComputedBy};
use crate::kept::Kept;

/// With Adam's two moments and an average, a checkpoint has each weight so often.
const COPIES_IN_A_CHECKPOINT: usize = 4;

/// A graph as it was imported, and its plan.
type Planned = (Graph, Arc<Plan>);

/// Only for planners that have the same largest batch.
pub type Plans = Kept<Planned>;

/// Makes the classifiers of one run. A checkpoint whose graph is that of the one before only has its weights packed.
pub struct Planner {
    pub device: Device,
    pub largest_batch: usize,
    /// Whether its classifiers also give their last layer's input.
    pub keeps_features: bool,
    batch_limit: BatchLimit,
    /// For the last plan. Another has other kernels.
    gpu_check: GpuCheck,
    plans: Plans,
    last: Option<Arc<Planned>>,
    /// Only in a run.
    frozen: Option<FrozenLayers>,
    /// Why the last network could not be a graph.
    last_cause: Option<String>,
}

impl Planner {
    pub fn new(device: &Device, largest_batch: usize) -> Self {
        Self {
            device: device.clone(),
            largest_batch,
            keeps_features: false,
            batch_limit: BatchLimit::default(),
            gpu_check: GpuCheck::default(),
            plans: Plans::default(),
            last: None,
            frozen: None,
            last_cause: None,
        }
    }

    pub fn sharing(self, plans: &Plans, beginnings: &Beginnings) -> Self {
        Self { plans: plans.clone(), frozen: Some(FrozenLayers::new(beginnings)), ..self }
    }

    /// Has what is kept on disk make way for more checkpoints with these tensors.
    pub fn leave_room(&self, tensors: &[&[f32]]) {
        if let Some(shelves) = self.frozen.as_ref().and_then(|frozen| frozen.shared.shelves.as_ref()) {
            let bytes: usize = tensors.iter().copied().map(size_of_val).sum();
            shelves.leave_room((COPIES_IN_A_CHECKPOINT * bytes) as u64);
        }
    }

    /// `item_images` is the number of images that the graph takes at once.
    pub fn classifier(&mut self, mut graph: Graph, weights: Weights, item_images: usize) -> Result<GraphClassifier> {
        let most_items = (self.largest_batch / item_images).max(1);
        let classes = graph[graph.output].len / item_images;
        let features =
            (self.keeps_features && item_images == 1).then(|| graph.append_features()).flatten().unwrap_or(0);
        let item = Item { images: item_images, floats: graph[Graph::INPUT].len };
        let planned = match self.plans.find(|(known, _)| *known == graph) {
            Some(planned) => planned,
            None => {
                let plan = Plan::new(passes::optimize(&graph), most_items)?.with_item_images(item_images);
                log::debug!("planned the network in {} steps", plan.steps().len());
                self.plans.add((graph, Arc::new(plan)))
            }
        };
        let plan = planned.1.clone();
        if self.last.replace(planned).is_none_or(|last| !Arc::ptr_eq(&last.1, &plan)) {
            self.gpu_check = GpuCheck::default();
        }
        let Device { dtype, has_tf32, .. } = self.device;
        let is_unchecked = !self.device.is_cpu() && !self.gpu_check.has_passed();
        let unchecked = is_unchecked.then(|| (self.gpu_check.clone(), plan.clone(), weights.clone()));
        let (executor, items, workers) = match &self.device.backend {
            None => {
                let items = plan.best_items();
                // Each core takes a few images through the whole network, which keeps them in its cache.
                let workers = rayon::current_num_threads().min(plan.items_that_fit() / items);
                let network = Network::new(plan.clone(), weights, precision(dtype));
                let beginning = self.frozen.as_mut().and_then(|frozen| frozen.beginning_of(&plan, &network));
                (Executor::Kernels(network, beginning), items, workers)
            }
            // One batch is prepared while the other is computed.
            Some(backend) => {
                let items = most_items.min(plan.items_that_fit());
                (Executor::Backend(backend.load(plan, weights, dtype), self.batch_limit.clone()), items, 2)
            }
        };
        dawnwatch_kernels::release_freed();
        let batching = Batching { images: items * item_images, workers };
        let engine = if self.device.backend.is_some() { "burn" } else { "kernels" };
        Ok(GraphClassifier {
            executor,
            computed_by: ComputedBy { engine, dtype, has_tf32 },
            classes,
            features,
            item,
            batching,
            unchecked,
        })
    }

    /// Says once, and not for each checkpoint, that another engine takes the network.
    pub fn log_fallback(&mut self, cause: &str) {
        if self.last_cause.as_deref() == Some(cause) {
            return;
        }
        self.last_cause = Some(cause.to_owned());
        let is_plain = self.device.is_cpu() && self.device.dtype == FloatType::Fp32;
        let unused = if is_plain { "" } else { ", on the CPU and in fp32" };
        log::warn!("the slower engine rten will score this network{unused}, because of {cause}");
    }
}

enum Executor {
    Kernels(Network, Option<Arc<Beginning>>),
    Backend(Box<dyn LoadedNetwork>, BatchLimit),
}

pub struct GraphClassifier {
    executor: Executor,
    computed_by: ComputedBy,
    classes: usize,
    /// How many follow each image's logits.
    features: usize,
    item: Item,
    batching: Batching,
    /// What the CPU needs to check a GPU that has not been checked yet.
    unchecked: Option<(GpuCheck, Arc<Plan>, Weights)>,
}

impl Classifier for GraphClassifier {
    fn computed_by(&self) -> ComputedBy {
        self.computed_by
    }

    fn classes(&self) -> usize {
        self.classes
    }

    fn batching(&self) -> Batching {
        self.batching
    }

    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>> {
        if self.features == 0 {
            return self.outputs(pixels, dims[0]);
        }
        self.logits_and_features(pixels, dims).map(|[logits, _]| logits)
    }

    fn logits_and_features(&self, pixels: Vec<f32>, [images, ..]: [usize; 4]) -> Result<[Vec<f32>; 2]> {
        let outputs = self.outputs(pixels, images)?;
        let rows = outputs.chunks(self.classes + self.features);
        let features = if self.features == 0 { 0 } else { self.classes };
        let parts = [0..self.classes, features..self.classes + self.features];
        Ok(parts.map(|part| rows.clone().flat_map(|row| &row[part.clone()]).copied().collect()))
    }
}

impl GraphClassifier {
    fn outputs(&self, mut pixels: Vec<f32>, images: usize) -> Result<Vec<f32>> {
        pixels.resize(pixels.len().next_multiple_of(self.item.floats), 0.0);
        let mut logits = match &self.executor {
            Executor::Kernels(network, None) => network.run(&pixels),
            Executor::Kernels(network, Some(beginning)) => beginning.run(network, &pixels),
            Executor::Backend(network, limit) => limit.run(&pixels, self.item, |part| network.run(part.to_vec()))?,
        };
        if let Some((gpu, plan, weights)) = &self.unchecked {
            gpu.check(&pixels, &logits, self.computed_by, || {
                let network = Network::new(plan.clone(), weights.clone(), Precision::F32);
                Ok(pixels.chunks(plan.best_items() * self.item.floats).flat_map(|part| network.run(part)).collect())
            })?;
        }
        logits.truncate(images * (self.classes + self.features));
        Ok(logits)
    }
}

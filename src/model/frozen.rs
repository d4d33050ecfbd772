//! A network made ready for scoring: batch norm folded into the weights, and the weights packed.

use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::architecture::Architecture;
use super::network::Classifier;
use super::weights::{Folded, Weights};
use crate::compute::Compute;
use crate::compute::ops::{self, FrozenUnit, Layers};
use crate::config::Kernels;

/// Output pixels that make it worth reading a convolution's weights.
const ENOUGH_PIXELS: usize = 384;

/// Blocks that take the same number of images at a time.
struct Stage {
    blocks: Range<usize>,
    images: usize,
}

/// The CPU kernels take few images through the large maps, which then stay in cache, and gather
/// more for the small ones.
fn plan_stages(architecture: &Architecture, kernels: Kernels, size: usize, largest_batch: usize) -> Vec<Stage> {
    let shapes = architecture.shapes(1, size);
    let mut stages = Vec::<Stage>::new();
    for (index, block) in architecture.blocks.iter().enumerate() {
        let image_pixels = shapes[block.last_unit()].conv.output_pixels();
        let enough = ENOUGH_PIXELS.div_ceil(image_pixels).next_power_of_two();
        let images = if kernels == Kernels::Tuned { enough.min(largest_batch) } else { largest_batch };
        match stages.last_mut() {
            Some(last) if last.images >= images => last.blocks.end += 1,
            _ => stages.push(Stage { blocks: index..index + 1, images }),
        }
    }
    stages
}

pub struct FrozenNetwork {
    architecture: Architecture,
    stages: Vec<Stage>,
    units: Vec<FrozenUnit>,
    classifier: Classifier,
    compute: Compute,
}

impl FrozenNetwork {
    /// For images of exactly `size`.
    pub fn new(weights: Weights, compute: &Compute, largest_batch: usize, size: usize) -> Self {
        let Folded { architecture, units, classifier: [weights, bias] } = weights.folded();
        let classifier = Classifier { weights: compute.flat(weights), bias: compute.flat(bias) };
        let stages = plan_stages(&architecture, compute.kernels, size, largest_batch);
        let mut shapes = architecture.shapes(1, size);
        for stage in &stages {
            // Later stages overwrite their own units.
            let first_unit = architecture.blocks[stage.blocks.start].main.start;
            for shape in &mut shapes[first_unit..] {
                shape.conv.batch = stage.images;
            }
        }
        let units = (units.into_par_iter().zip(shapes))
            .map(|([kernel, bias], shape)| FrozenUnit::new(compute, kernel, bias, shape))
            .collect();
        compute.release_copies();
        Self { architecture, stages, units, classifier, compute: compute.clone() }
    }

    /// How many images to give [`Self::logits`] at once.
    pub fn best_batch(&self) -> usize {
        self.stages.last().map_or(1, |stage| stage.images)
    }

    pub fn logits(&self, images: Tensor<4>) -> Tensor<2> {
        let features = self.run(&self.stages, self.compute.narrowed(images));
        self.classifier.logits(ops::global_pool(self.compute.kernels, features, self.architecture.summary))
    }

    /// Runs the last of `stages` on all the images, after the earlier ones have taken them in smaller groups.
    fn run(&self, stages: &[Stage], images: Tensor<4>) -> Tensor<4> {
        let Some((stage, earlier)) = stages.split_last() else { return images };
        let mut value = match earlier.last() {
            Some(previous) if previous.images < images.dims()[0] => {
                let groups = images.split(previous.images, 0);
                Tensor::cat(groups.into_iter().map(|group| self.run(earlier, group)).collect(), 0)
            }
            _ => self.run(earlier, images),
        };
        for block in &self.architecture.blocks[stage.blocks.clone()] {
            value = block.run(&mut FrozenLayers(&self.units), value);
        }
        value
    }
}

struct FrozenLayers<'a>(&'a [FrozenUnit]);

impl Layers for FrozenLayers<'_> {
    type Value = Tensor<4>;

    fn unit(&mut self, index: usize, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        self.0[index].apply(input, residual)
    }
}

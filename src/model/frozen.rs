//! A network made ready for scoring: batch norm folded into the weights, and the weights packed.

use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::architecture::{Architecture, Block};
use super::network::classify;
use super::weights::{Folded, Weights};
use crate::compute::ops::{self, FrozenUnit, Layers};
use crate::compute::{Compute, ConvShape, UnitShape};
use crate::config::Kernels;

/// Output pixels that repay reading a convolution's weights.
const ENOUGH_PIXELS: usize = 384;

/// Blocks that take the same number of images at a time.
struct Stage {
    blocks: Range<usize>,
    images: usize,
}

/// The CPU kernels take few images through the large maps, which then stay in cache, and gather
/// more for the small ones.
fn stages(architecture: &Architecture, kernels: Kernels, size: usize, largest_batch: usize) -> Vec<Stage> {
    let (shapes, mut stages) = (architecture.shapes(1, size), Vec::<Stage>::new());
    for (index, block) in architecture.blocks.iter().enumerate() {
        let enough = ENOUGH_PIXELS.div_ceil(shapes[block.main.end - 1].conv.output_pixels()).next_power_of_two();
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
    classifier: [Tensor<1>; 2],
    compute: Compute,
}

impl FrozenNetwork {
    /// For images of exactly `size`.
    pub fn new(weights: Weights, compute: &Compute, largest_batch: usize, size: usize) -> Self {
        let Folded { architecture, units, classifier } = weights.folded();
        let (classifier, stages) = (
            classifier.map(|values| compute.flat(values)),
            stages(&architecture, compute.kernels, size, largest_batch),
        );
        let first_unit = |stage: &Stage| architecture.blocks[stage.blocks.start].main.start;
        let units = (units.into_par_iter().zip(architecture.shapes(1, size)).enumerate())
            .map(|(index, ([kernel, bias], shape))| {
                let batch = stages[stages.partition_point(|stage| first_unit(stage) <= index) - 1].images;
                FrozenUnit::new(compute, kernel, bias, UnitShape { conv: ConvShape { batch, ..shape.conv }, ..shape })
            })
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
        classify(ops::summarise(self.compute.kernels, features, self.architecture.summary), self.classifier.clone())
    }

    fn run(&self, stages: &[Stage], images: Tensor<4>) -> Tensor<4> {
        let Some((stage, earlier)) = stages.split_last() else { return images };
        let input = match earlier.last().filter(|before| before.images < images.dims()[0]) {
            Some(before) => {
                Tensor::cat(images.split(before.images, 0).into_iter().map(|part| self.run(earlier, part)).collect(), 0)
            }
            None => self.run(earlier, images),
        };
        self.architecture.blocks[stage.blocks.clone()]
            .iter()
            .fold(input, |value, block: &Block| block.run(&mut &*self, value))
    }
}

impl Layers for &FrozenNetwork {
    type Value = Tensor<4>;

    fn unit(&mut self, index: usize, input: Tensor<4>, residual: Option<Tensor<4>>) -> Tensor<4> {
        self.units[index].apply(input, residual)
    }
}

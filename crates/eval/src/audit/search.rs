//! Each validation image's nearest training images, by the colours alone and by those with the network's features.
//!
//! Only the validation images are kept. The training images pass by in batches, and every pair is compared. That grows
//! with both parts, but a pair costs only one product of the descriptors, and an index would miss some.

use std::sync::Mutex;

use dawnwatch_kernels::Precision;
use dawnwatch_kernels::inference::{Convolution, Function, Layer, Operands, PackedLayer};
use dawnwatch_storage::locked;

/// So many validation images' similarities to a batch stay in cache.
const BLOCK: usize = 512;
/// So many similarities are compared with their bars at once.
const LANES: usize = 32;

/// Of the colours, and of the features.
pub type Descriptor = [Vec<f32>; 2];

#[derive(Clone, Copy)]
pub struct Neighbour {
    pub index: u32,
    /// The product of the two descriptors.
    similarity: f32,
}

pub struct Search {
    blocks: Vec<Block>,
}

struct Block {
    /// For each part of a descriptor.
    products: [PackedLayer; 2],
    /// By the first part, and by both.
    found: [Mutex<Found>; 2],
}

struct Found {
    kept: usize,
    /// For each validation image, the nearest first.
    neighbours: Vec<Vec<Neighbour>>,
    /// The similarity that a training image needs to be among them.
    bars: Vec<f32>,
}

/// The layer that multiplies by one part of each of these.
fn products_with(descriptors: &[Descriptor], part: usize, precision: Precision) -> PackedLayer {
    let (count, width) = (descriptors.len(), descriptors[0][part].len());
    let columns = Vec::from_iter((0..width).flat_map(|at| descriptors.iter().map(move |it| it[part][at])));
    let layer = Layer { conv: Convolution::linear(1, width, count), function: Function::Identity };
    PackedLayer::row_by_row(layer, &columns, &vec![0.0; count], precision)
}

impl Search {
    /// There is one descriptor for each validation image, and all are as wide. It finds `kept` neighbours of each: so
    /// many by the colours, and so many by both parts.
    pub fn new(descriptors: &[Descriptor], kept: [usize; 2], precision: Precision) -> Self {
        let block = |descriptors: &[Descriptor]| Block {
            products: [0, 1].map(|part| products_with(descriptors, part, precision)),
            found: kept.map(|kept| Mutex::new(Found::new(descriptors.len(), kept))),
        };
        Self { blocks: descriptors.chunks(BLOCK).map(block).collect() }
    }

    /// Offers a batch of training images, by their indices and descriptors.
    pub fn offer(&self, indices: &[usize], descriptors: &[Descriptor]) {
        let [colours, features] =
            [0, 1].map(|part| Vec::from_iter(descriptors.iter().map(|it| &it[part][..])).concat());
        for Block { products, found } in self.blocks.iter().filter(|_| !indices.is_empty()) {
            let by_colours = products[0].run(Operands { input: &colours, gate: None, residual: None });
            locked(&found[0]).take_in(indices, &by_colours);
            let by_both = products[1].run(Operands { input: &features, gate: None, residual: Some(&by_colours) });
            locked(&found[1]).take_in(indices, &by_both);
        }
    }

    /// By the colours and by both parts, for each validation image.
    pub fn into_neighbours(self) -> [Vec<Vec<Neighbour>>; 2] {
        let of_block = |block: &Block, way: usize| std::mem::take(&mut locked(&block.found[way]).neighbours);
        [0, 1].map(|way| self.blocks.iter().flat_map(|block| of_block(block, way)).collect())
    }
}

impl Found {
    fn new(images: usize, kept: usize) -> Self {
        Self { kept, neighbours: vec![Vec::new(); images], bars: vec![f32::NEG_INFINITY; images] }
    }

    /// `similarities` has a row for each of `indices`.
    fn take_in(&mut self, indices: &[usize], similarities: &[f32]) {
        for (&index, row) in indices.iter().zip(similarities.chunks(self.bars.len())) {
            for (number, similarities) in row.chunks(LANES).enumerate() {
                let bars = &self.bars[number * LANES..][..similarities.len()];
                // Counted without a branch, so that it is vectorised.
                if similarities.iter().zip(bars).map(|(similarity, bar)| u32::from(similarity >= bar)).sum::<u32>() > 0
                {
                    for (image, &similarity) in (number * LANES..).zip(similarities) {
                        self.consider(image, Neighbour { index: index as u32, similarity });
                    }
                }
            }
        }
    }

    fn consider(&mut self, image: usize, new: Neighbour) {
        let (list, bar) = (&mut self.neighbours[image], &mut self.bars[image]);
        if new.similarity >= *bar {
            // Of equals the lowest index comes first, whichever thread brings it.
            list.insert(list.partition_point(|it| (it.similarity, new.index) > (new.similarity, it.index)), new);
            list.truncate(self.kept);
            *bar = list.get(self.kept - 1).map_or(f32::NEG_INFINITY, |last| last.similarity);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn any_descriptor() -> impl Strategy<Value = Descriptor> {
        [vec(-1.0f32..1.0, 5), vec(-1.0f32..1.0, 4)]
    }

    proptest! {
        #![proptest_config(dawnwatch_testing::seeded(32))]

        #[test]
        fn it_finds_what_comparing_every_pair_does(validation in vec(any_descriptor(), 2..2 * BLOCK), training in vec(any_descriptor(), 1..40)) {
            let kept = [2, 3];
            let search = Search::new(&validation, kept, Precision::F32);
            for (indices, batch) in Vec::from_iter(0..training.len()).chunks(16).zip(training.chunks(16)) {
                search.offer(indices, batch);
            }
            for (way, neighbours) in search.into_neighbours().into_iter().enumerate() {
                prop_assert_eq!(neighbours.len(), validation.len());
                for (descriptor, found) in validation.iter().zip(neighbours) {
                    let product = |other: &Descriptor| descriptor[..=way].iter().flatten().zip(other.iter().flatten()).map(|(a, b)| a * b).sum::<f32>();
                    let mut all = Vec::from_iter(training.iter().map(product));
                    all.sort_by(|a, b| b.total_cmp(a));
                    prop_assert_eq!(found.len(), training.len().min(kept[way]));
                    for (neighbour, expected) in found.iter().zip(all) {
                        prop_assert!((product(&training[neighbour.index as usize]) - expected).abs() < 1e-5);
                    }
                }
            }
        }
    }
}

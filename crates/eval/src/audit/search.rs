//! Each validation image's nearest training images, exactly.
//!
//! Only the validation images are kept. The training images pass by in batches, each of which is one matrix product.
//! That is a small share of what the network costs on them, so an approximate index would gain nothing.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use dawnwatch_graph::{Convolution, Graph, Network, Op, Plan, Precision};
use dawnwatch_storage::locked;

const ROWS_AT_ONCE: usize = 64;
/// So many similarities are compared with their bars at once.
const LANES: usize = 32;

#[derive(Clone, Copy)]
pub struct Neighbour {
    pub index: u32,
    /// The product of the two descriptors.
    similarity: f32,
}

pub struct Search {
    products: Network,
    kept: usize,
    found: Mutex<Found>,
}

struct Found {
    /// For each validation image, the nearest first.
    neighbours: Vec<Vec<Neighbour>>,
    /// The similarity that a training image needs to be among them.
    bars: Vec<f32>,
}

impl Search {
    /// There is one descriptor for each validation image, and all are as wide. It finds `kept` neighbours of each.
    pub fn new(descriptors: &[Vec<f32>], kept: usize) -> Result<Self> {
        let (count, width) = (descriptors.len(), descriptors.first().map_or(0, Vec::len));
        let mut columns = vec![0.0; width * count];
        for (column, descriptor) in descriptors.iter().enumerate() {
            columns[column..].iter_mut().step_by(count).zip(descriptor).for_each(|(to, &from)| *to = from);
        }
        let mut graph = Graph::new(width);
        let weights = graph.add(Op::Weight { index: 0, len: columns.len() }, &[]);
        let bias = graph.filled(0.0, count);
        graph.output = graph.add(Op::layer(Convolution::linear(1, width, count)), &[Graph::INPUT, weights, bias]);
        let products = Network::new(Arc::new(Plan::new(graph, ROWS_AT_ONCE)?), vec![Arc::new(columns)], Precision::F32);
        let found = Found { neighbours: vec![Vec::new(); count], bars: vec![f32::NEG_INFINITY; count] };
        Ok(Self { products, kept, found: Mutex::new(found) })
    }

    /// Offers training images, by their indices and descriptors.
    pub fn offer(&self, indices: &[usize], descriptors: &[Vec<f32>]) {
        for (indices, descriptors) in indices.chunks(ROWS_AT_ONCE).zip(descriptors.chunks(ROWS_AT_ONCE)) {
            let similarities = self.products.run(&descriptors.concat());
            let mut found = locked(&self.found);
            for (&index, row) in indices.iter().zip(similarities.chunks(found.bars.len())) {
                found.take_in(index as u32, row, self.kept);
            }
        }
    }

    pub fn into_neighbours(self) -> Vec<Vec<Neighbour>> {
        std::mem::take(&mut locked(&self.found).neighbours)
    }
}

impl Found {
    fn take_in(&mut self, index: u32, similarities: &[f32], kept: usize) {
        let chunks = similarities.chunks(LANES).zip(self.bars.chunks_mut(LANES)).zip(self.neighbours.chunks_mut(LANES));
        for ((similarities, bars), lists) in chunks {
            // Without a branch, so that it is vectorised.
            if !similarities.iter().zip(&*bars).fold(false, |any, (similarity, bar)| any | (similarity >= bar)) {
                continue;
            }
            for ((&similarity, bar), list) in similarities.iter().zip(bars).zip(lists) {
                if similarity >= *bar {
                    // Of equals the lowest index comes first, whichever thread brings it.
                    let place = list.partition_point(|it| (it.similarity, index) > (similarity, it.index));
                    list.insert(place, Neighbour { index, similarity });
                    list.truncate(kept);
                    *bar = list.get(kept - 1).map_or(f32::NEG_INFINITY, |last| last.similarity);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(dawnwatch_testing::seeded(32))]

        #[test]
        fn it_finds_what_comparing_every_pair_does(validation in vec(vec(-1.0f32..1.0, 5), 2..70), training in vec(vec(-1.0f32..1.0, 5), 1..150)) {
            let search = Search::new(&validation, 3).unwrap();
            search.offer(&Vec::from_iter(0..training.len()), &training);
            for (descriptor, found) in validation.iter().zip(search.into_neighbours()) {
                let product = |other: &Vec<f32>| descriptor.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
                let mut all = Vec::from_iter(training.iter().map(product));
                all.sort_by(|a, b| b.total_cmp(a));
                prop_assert_eq!(found.len(), training.len().min(3));
                for (neighbour, expected) in found.iter().zip(all) {
                    prop_assert!((product(&training[neighbour.index as usize]) - expected).abs() < 1e-5);
                }
            }
        }
    }
}

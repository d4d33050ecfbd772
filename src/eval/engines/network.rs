//! A ResNet's weights as a classifier.

use anyhow::Result;

use crate::compute::{Compute, read_back};
use crate::config::Kernels;
use crate::eval::classifier::{Batching, Classifier};
use crate::model::{FrozenNetwork, Weights};

pub struct NetworkClassifier {
    network: FrozenNetwork,
    compute: Compute,
    classes: usize,
    batching: Batching,
}

impl NetworkClassifier {
    pub fn new(weights: Weights, compute: &Compute, size: usize, largest_batch: usize) -> Self {
        let classes = weights.architecture.classes;
        let network = FrozenNetwork::new(weights, compute, largest_batch, size);
        let workers = match compute.kernels {
            // Each core takes a few images through the whole network, which keeps them in its cache.
            Kernels::Tuned => rayon::current_num_threads(),
            // One batch is prepared while the other is computed.
            Kernels::Stock => 2,
        };
        let batching = Batching { images: network.best_batch(), workers };
        Self { network, compute: compute.clone(), classes, batching }
    }
}

impl Classifier for NetworkClassifier {
    fn engine(&self) -> &'static str {
        if self.compute.kernels == Kernels::Tuned { "kernels" } else { "burn" }
    }

    fn classes(&self) -> usize {
        self.classes
    }

    fn batching(&self) -> Batching {
        self.batching
    }

    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>> {
        read_back(self.network.logits(self.compute.upload(pixels, dims)))
    }
}

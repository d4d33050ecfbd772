//! The weights and the optimiser's state, on the host and on a device.

use anyhow::Result;
use burn::tensor::Tensor;
use dawnwatch_models::builtin::Weights;
use xxhash_rust::xxh3::Xxh3;

use super::ranks::Ranks;
use crate::compute::{Compute, read_back};
use crate::network::Network;

/// All that a step depends on besides its number.
#[derive(Clone)]
pub struct TrainState {
    pub weights: Weights,
    /// One for each parameter.
    pub velocities: Vec<Vec<f32>>,
}

impl TrainState {
    pub fn without_momentum(weights: Weights) -> Self {
        let velocities = weights.parameters.iter().map(|values| vec![0.0; values.len()]).collect();
        Self { weights, velocities }
    }

    /// Gives every rank the leader's values.
    pub fn broadcast(&mut self, ranks: Ranks) {
        let weights = self.weights.parameters.iter_mut().chain(&mut self.weights.statistics);
        for values in weights.chain(&mut self.velocities) {
            ranks.broadcast(values);
        }
    }
}

/// A [`TrainState`] on a device. Cloning it copies no values.
#[derive(Clone)]
pub struct DeviceState {
    pub network: Network,
    pub velocities: Vec<Tensor<1>>,
}

impl DeviceState {
    pub fn upload(state: TrainState, compute: &Compute) -> Self {
        let velocities = state.velocities.into_iter().map(|values| compute.flat(values)).collect();
        Self { network: Network::new(state.weights, compute), velocities }
    }

    pub fn velocity(&self, index: usize) -> Result<Vec<f32>> {
        read_back(self.velocities[index].clone())
    }

    pub fn to_host(&self) -> Result<TrainState> {
        let weights = Weights {
            architecture: self.network.architecture.clone(),
            parameters: read_all(&self.network.parameters)?,
            statistics: read_all(&self.network.statistics)?,
        };
        Ok(TrainState { weights, velocities: read_all(&self.velocities)? })
    }

    /// A hash of the weights and the running statistics.
    pub fn checksum(&self) -> Result<u64> {
        let mut hash = Xxh3::new();
        for tensor in self.network.parameters.iter().chain(&self.network.statistics) {
            hash.update(bytemuck::cast_slice(&read_back(tensor.clone())?));
        }
        Ok(hash.digest())
    }
}

fn read_all(tensors: &[Tensor<1>]) -> Result<Vec<Vec<f32>>> {
    tensors.iter().cloned().map(read_back).collect()
}

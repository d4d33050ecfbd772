//! A device as the evaluator sees it, which knows nothing of Burn.

use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::{FloatType, GpuSharing, Hardware, Kernels, Strategy};
use dawnwatch_graph::{Plan, Weights};
use dawnwatch_models::device::{Backend, Device, LoadedNetwork};

use super::device::Compute;
use super::graph::BurnNetwork;

/// The one device that the flags choose for scoring.
pub fn scoring_device(hardware: &Hardware) -> Result<Device> {
    let one_gpu = Hardware { gpus: hardware.gpus.map(|gpus| gpus.min(1)), strategy: Strategy::Off, ..*hardware };
    Ok(Compute::for_replicas(&one_gpu, GpuSharing::ALONE)?[0].without_burn())
}

impl Compute {
    pub fn without_burn(&self) -> Device {
        let backend = (self.kernels == Kernels::Stock).then(|| Arc::new(self.clone()) as Arc<dyn Backend>);
        Device { dtype: self.dtype, has_tf32: self.has_tf32, gpu: self.gpu.clone(), backend }
    }
}

impl Backend for Compute {
    fn load(&self, plan: Arc<Plan>, weights: Weights, dtype: FloatType) -> Box<dyn LoadedNetwork> {
        Box::new(BurnNetwork::new(plan, weights, &Self { dtype, ..self.clone() }))
    }

    fn release_memory(&self) {
        self.device.memory_cleanup();
    }
}

impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.without_burn().fmt(f)
    }
}

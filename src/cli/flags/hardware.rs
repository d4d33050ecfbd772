//! Where to compute.

use clap::Args;
use dawnwatch_core::config::{DeviceChoice, FloatType, Kernels, Strategy};

use super::device_name::{DeviceName, DeviceParser};
use super::heading;
use super::values::count;

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::HARDWARE)]
pub struct HardwareFlags {
    #[command(flatten)]
    pub devices: DeviceFlags,
    /// stock uses only Burn's own operations on the CPU
    #[arg(long, default_value = "tuned", ignore_case = true)]
    pub kernels: Kernels,
    /// What convolutions and linear layers are computed in: on a GPU, or on a CPU with bf16 [default: fp32, but
    /// cifar10-94 trains in bf16 on a CPU where that is faster]
    #[arg(long, visible_alias = "precision", ignore_case = true)]
    pub dtype: Option<FloatType>,
}

#[derive(Args)]
#[command(rename_all = "snake_case", next_help_heading = heading::HARDWARE)]
pub struct DeviceFlags {
    /// auto trains on a real GPU if the build supports one, and scores on the CPU. cuda:1 or wgpu:1 names one GPU
    #[arg(long, default_value = "auto", value_parser = DeviceParser)]
    pub device: DeviceName,
    /// How many GPUs divide each training batch; 0 is the CPU. The evaluator takes one [default: all real GPUs]
    #[arg(long, value_name = "N", value_parser = count(0..=1024))]
    pub num_gpus: Option<usize>,
}

impl DeviceFlags {
    /// How many GPUs are asked for, if the flags say.
    pub fn gpu_count(&self) -> Option<usize> {
        if self.device.choice == DeviceChoice::Cpu { Some(0) } else { self.num_gpus.or(self.device.number.map(|_| 1)) }
    }

    pub fn names_a_gpu_backend(&self) -> bool {
        self.device.choice.is_gpu_backend()
    }
}

#[derive(Args, Default)]
#[command(rename_all = "snake_case", next_help_heading = heading::HARDWARE)]
pub struct ReplicaFlags {
    /// Divide each batch and the threads among this many replicas on the CPU
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub cpu_replicas: Option<usize>,
    /// off trains on one device, and alone even under mpirun or srun
    #[arg(long, value_name = "NAME", default_value = "mirrored", ignore_case = true)]
    pub distribution_strategy: Strategy,
}

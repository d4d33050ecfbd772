//! Where to compute. None of this changes which run it is.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::choice::name_of;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    #[value(alias = "vulkan")]
    Wgpu,
    Cuda,
}

impl DeviceChoice {
    pub fn is_gpu_backend(self) -> bool {
        matches!(self, Self::Wgpu | Self::Cuda)
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&name_of(self))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernels {
    #[default]
    Tuned,
    Stock,
}

/// The aliases are TensorFlow's and PyTorch's spellings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum FloatType {
    #[default]
    #[value(aliases = ["f32", "float32", "tf.float32", "float"])]
    Fp32,
    #[value(aliases = ["f16", "float16", "tf.float16", "mixed_float16", "half"])]
    Fp16,
    #[value(aliases = ["bfloat16", "tf.bfloat16", "mixed_bfloat16"])]
    Bf16,
}

impl fmt::Display for FloatType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&name_of(self))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Strategy {
    Off,
    #[default]
    Mirrored,
}

/// This machine cannot do what is asked, though another could.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

/// One worker's place among `count` that divide some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// The place of `values[index]` among the values that equal it.
    pub fn among_equals<T: PartialEq>(values: &[T], index: usize) -> Self {
        let equal_in = |values_to: usize| values[..values_to].iter().filter(|value| **value == values[index]).count();
        Self { index: equal_in(index), count: equal_in(values.len()) }
    }

    /// Its part of `len` things. Parts differ by one at most.
    pub fn of(self, len: usize) -> std::ops::Range<usize> {
        self.index * len / self.count..(self.index + 1) * len / self.count
    }
}

/// A process's place among those of its host that see the same GPUs, and so have to divide them.
#[derive(Clone, Copy, Debug)]
pub struct GpuSharing {
    pub wgpu: Share,
    pub cuda: Share,
}

impl GpuSharing {
    pub const ALONE: Self = Self { wgpu: Share::WHOLE, cuda: Share::WHOLE };

    pub fn of(self, backend: DeviceChoice) -> Share {
        if backend == DeviceChoice::Cuda { self.cuda } else { self.wgpu }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Hardware {
    /// `None` is f32, unless a recipe has another.
    pub dtype: Option<FloatType>,
    pub device: DeviceChoice,
    /// The one GPU that `--device` names, if it does.
    pub gpu_number: Option<usize>,
    pub kernels: Kernels,
    /// `None` takes every core.
    pub threads: Option<usize>,
    /// `None` takes every real GPU.
    pub gpus: Option<usize>,
    pub cpu_replicas: Option<usize>,
    pub strategy: Strategy,
    /// Whether a `dtype` that the device lacks is an error, as it is in a benchmark of that type.
    pub requires_dtype: bool,
}

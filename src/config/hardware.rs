//! Where to compute. None of this changes which run it is.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Wgpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernels {
    #[default]
    Tuned,
    Stock,
}

impl std::fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        super::write_name(self, f)
    }
}

// The aliases are TensorFlow's and PyTorch's spellings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum FloatType {
    #[default]
    #[value(aliases = ["f32", "float32", "tf.float32", "float"])]
    Fp32,
    #[value(aliases = ["f16", "float16", "tf.float16", "mixed_float16", "half"])]
    Fp16,
    #[value(aliases = ["bfloat16", "tf.bfloat16", "mixed_bfloat16"])]
    Bf16,
}

impl std::fmt::Display for FloatType {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        super::write_name(self, f)
    }
}

// The aliases are TensorFlow Model Garden's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Strategy {
    #[value(aliases = ["one_device", "none"])]
    Off,
    #[default]
    #[value(aliases = ["default", "multi_worker_mirrored"])]
    Mirrored,
}

/// This machine cannot do what is asked, though another could.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Lacks(pub String);

/// One of several that divide something among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Its part of `len` things. Parts differ by one at most.
    pub fn of(self, len: usize) -> std::ops::Range<usize> {
        self.index * len / self.count..(self.index + 1) * len / self.count
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Hardware {
    pub dtype: FloatType,
    /// Whether the flags are tensorflow/tpu's, so that a type that is lacking here is no surprise.
    pub is_meant_for_tpus: bool,
    pub device: DeviceChoice,
    pub kernels: Kernels,
    /// `None` takes every core.
    pub threads: Option<usize>,
    /// `None` takes every real GPU.
    pub gpus: Option<usize>,
    pub cpu_replicas: Option<usize>,
    pub strategy: Strategy,
    /// Whether a type that is lacking is an error, as it is when the type is what is measured.
    pub is_exact: bool,
}

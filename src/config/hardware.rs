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

#[derive(Clone, Copy, Debug, Default)]
pub struct Hardware {
    pub device: DeviceChoice,
    pub kernels: Kernels,
    /// `None` takes every core.
    pub threads: Option<usize>,
}

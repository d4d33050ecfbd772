//! Where a graph runs. Our kernels need nothing more; a GPU is reached through a [`Backend`].

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::FloatType;
use dawnwatch_graph::{Plan, Precision, Weights};

/// Runs graphs in the place of our kernels.
pub trait Backend: Send + Sync {
    fn load(&self, plan: Arc<Plan>, weights: Weights, dtype: FloatType) -> Box<dyn LoadedNetwork>;

    /// Frees memory that is kept for reuse.
    fn release_memory(&self);
}

pub trait LoadedNetwork: Send + Sync {
    /// The outputs of one or more whole items. Lack of memory is a [`DeviceFailure`].
    fn run(&self, input: Vec<f32>) -> Result<Vec<f32>>;
}

/// A failure of a device, which is no fault of what it was given. Lack of memory is the usual cause, though the driver
/// does not always say so.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceFailure(pub String);

#[derive(Clone)]
pub struct Device {
    /// What convolutions and linear layers are computed in.
    pub dtype: FloatType,
    /// Whether products in f32 may round their operands to TF32.
    pub has_tf32: bool,
    /// The GPU's name and driver; `None` on the CPU.
    pub gpu: Option<String>,
    /// `None` for our kernels.
    pub backend: Option<Arc<dyn Backend>>,
}

impl Device {
    /// Our kernels, in f32.
    pub const CPU: Self = Self { dtype: FloatType::Fp32, has_tf32: false, gpu: None, backend: None };

    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none()
    }

    /// The same device without `--dtype`. `reason` is for the warning.
    pub fn in_fp32(&self, reason: &str) -> Self {
        if self.dtype != FloatType::Fp32 {
            log::warn!("--dtype {} is unused: {reason}", self.dtype);
        }
        Self { dtype: FloatType::Fp32, ..self.clone() }
    }

    /// Frees memory kept for reuse; for when the image size changes or work pauses.
    pub fn release_memory(&self) {
        dawnwatch_kernels::release_spare();
        if let Some(backend) = &self.backend {
            backend.release_memory();
        }
    }
}

/// A type as our kernels know it.
pub fn precision(dtype: FloatType) -> Precision {
    if dtype == FloatType::Bf16 { Precision::Bf16 } else { Precision::F32 }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let threads = dawnwatch_core::progress::counted(rayon::current_num_threads(), "thread");
        match (&self.gpu, &self.backend) {
            (Some(name), _) => write!(f, "{name}")?,
            (None, Some(_)) => write!(f, "the CPU ({threads}, stock kernels)")?,
            (None, None) => write!(f, "the CPU ({threads}, {})", dawnwatch_kernels::instruction_set())?,
        }
        if self.dtype != FloatType::Fp32 {
            write!(f, ", in {}", self.dtype)?;
        } else if self.has_tf32 {
            f.write_str(", with TF32")?;
        }
        Ok(())
    }
}

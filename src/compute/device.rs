//! Choosing where to compute.

use anyhow::{Context, Result, bail};
use burn::tensor::{Device, Tensor, TensorData};

use super::cpu;
use crate::config::{DeviceChoice, Hardware, Kernels};

/// A device, and the kernels that run on it.
#[derive(Clone, Debug)]
pub struct Compute {
    pub device: Device,
    pub kernels: Kernels,
    /// The GPU's name; `None` on the CPU.
    gpu: Option<String>,
}

impl Compute {
    /// Also sizes the process's thread pool, unless that has been used already.
    pub fn select(hardware: &Hardware) -> Result<Self> {
        let threads = hardware.threads.unwrap_or(0);
        let _already_sized = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
        let gpu = match hardware.device {
            DeviceChoice::Cpu => None,
            DeviceChoice::Auto => gpu::real(),
            DeviceChoice::Wgpu => Some(gpu::any()?),
            DeviceChoice::Cuda => bail!(
                "--device cuda: this build has no CUDA backend. NVIDIA GPUs work through \
                 --device wgpu, in a build made with `--features wgpu`"
            ),
        };
        Ok(match gpu {
            Some((device, name)) => Self { device, kernels: Kernels::Stock, gpu: Some(name) },
            None => Self::cpu(hardware.kernels),
        })
    }

    pub fn cpu(kernels: Kernels) -> Self {
        Self { device: Device::flex(), kernels, gpu: None }
    }

    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none()
    }

    pub fn tensor<const D: usize>(&self, values: Vec<f32>, dims: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values, dims), &self.device)
    }

    pub fn flat(&self, values: Vec<f32>) -> Tensor<1> {
        let len = values.len();
        self.tensor(values, [len])
    }

    /// Frees memory kept for reuse; for when the image size changes or work pauses.
    pub fn release_memory(&self) {
        cpu::buffer::release_spare();
        self.device.memory_cleanup();
    }
}

impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let threads = rayon::current_num_threads();
        let plural = if threads == 1 { "" } else { "s" };
        match (&self.gpu, self.kernels) {
            (Some(name), _) => write!(f, "{name} (wgpu)"),
            (None, Kernels::Stock) => write!(f, "the CPU ({threads} thread{plural}, stock kernels)"),
            (None, Kernels::Tuned) => {
                write!(f, "the CPU ({threads} thread{plural}, {})", cpu::instruction_set())
            }
        }
    }
}

/// A tensor's values, in order, on the host.
pub fn read_back<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>> {
    let data = tensor.try_into_data().context("cannot read a result back from the device")?;
    Ok(data.as_slice::<f32>().context("the device gave a result that is not f32")?.to_vec())
}

#[cfg(feature = "wgpu")]
mod gpu {
    use anyhow::{Result, bail};
    use burn::tensor::{Device, DeviceType};

    /// Drivers that draw on the CPU, far slower than the CPU kernels.
    const SOFTWARE: [&str; 4] = ["llvmpipe", "lavapipe", "swiftshader", "microsoft basic render"];

    fn is_software(name: &str) -> bool {
        SOFTWARE.iter().any(|driver| name.to_lowercase().contains(driver))
    }

    fn adapters() -> impl Iterator<Item = (Device, String)> {
        let devices = Device::enumerate(DeviceType::Wgpu).into_vec().into_iter();
        devices.filter_map(|device| device.identity().map(|identity| (device, identity.name)))
    }

    pub fn real() -> Option<(Device, String)> {
        adapters().find(|(_, name)| !is_software(name))
    }

    pub fn any() -> Result<(Device, String)> {
        let Some((device, name)) = real().or_else(|| adapters().next()) else {
            bail!(
                "--device wgpu: no GPU was found. Install your GPU's Vulkan driver (Metal and \
                 DirectX 12 need none), or use --device cpu"
            );
        };
        if is_software(&name) {
            log::warn!("no real GPU was found: {name} runs on the CPU, far slower than --device cpu");
        }
        Ok((device, name))
    }
}

#[cfg(not(feature = "wgpu"))]
mod gpu {
    use anyhow::{Result, bail};
    use burn::tensor::Device;

    pub fn real() -> Option<(Device, String)> {
        None
    }

    pub fn any() -> Result<(Device, String)> {
        bail!(
            "--device wgpu: this build has no GPU support. Rebuild with \
             `cargo build --release --features wgpu`, or use --device cpu"
        )
    }
}

//! Listing and opening GPUs, through whichever backends the build has.

use anyhow::{Result, anyhow, ensure};
use burn::tensor::{Device, Tensor};
use dawnwatch_core::config::DeviceChoice;
use dawnwatch_core::panics::catch_with_message;

use crate::compute::failure::read_back;

/// The best first.
pub const BUILT: &[DeviceChoice] = &[
    #[cfg(feature = "cuda")]
    DeviceChoice::Cuda,
    #[cfg(feature = "wgpu")]
    DeviceChoice::Wgpu,
];

/// The best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Card,
    Integrated,
    /// A driver that draws on the CPU, far slower than the CPU kernels.
    Software,
}

/// A GPU that has not been opened, and so costs no memory on it.
#[derive(Clone)]
pub struct Listed {
    device: Device,
    backend: DeviceChoice,
    pub kind: Kind,
}

pub struct Gpu {
    pub device: Device,
    /// With its backend.
    pub name: String,
    /// Whether Burn may round the operands of f32 products to TF32.
    pub has_tf32: bool,
}

/// In the order that `--device` numbers them: by kind, and then as the driver lists them.
pub fn list(backend: DeviceChoice) -> Vec<Listed> {
    let listed = |device: Device| {
        let kind = if backend == DeviceChoice::Wgpu { wgpu_kind(&device) } else { Kind::Card };
        Listed { device, backend, kind }
    };
    let mut found: Vec<_> = devices(backend).into_iter().map(listed).collect();
    found.sort_by_key(|gpu| gpu.kind);
    found
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn devices(backend: DeviceChoice) -> Vec<Device> {
    use burn::tensor::DeviceType;
    use cubecl::config::cache::CacheConfig;
    use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

    // By default, the tuning results would go to a folder that depends on the working directory.
    let mut config = CubeClRuntimeConfig::default();
    config.environment.path = dawnwatch_core::config::cache_folder()
        .map_or(CacheConfig::Global, |cache| CacheConfig::Directory(cache.join("gpu")));
    config.compilation.cache = true;
    let _already_set = CubeClRuntimeConfig::try_set(config.override_from_env());

    let kind = match backend {
        #[cfg(feature = "wgpu")]
        DeviceChoice::Wgpu => DeviceType::Wgpu,
        #[cfg(feature = "cuda")]
        DeviceChoice::Cuda => DeviceType::Cuda,
        _ => return Vec::new(),
    };
    Device::enumerate(kind).into_vec()
}

#[cfg(not(any(feature = "wgpu", feature = "cuda")))]
fn devices(_: DeviceChoice) -> Vec<Device> {
    Vec::new()
}

/// Burn does not tell a device's kind, but it can name the devices of each kind.
#[cfg(feature = "wgpu")]
fn wgpu_kind(device: &Device) -> Kind {
    use burn::tensor::DeviceKind;

    const MOST_CARDS: usize = 64;
    if (0..MOST_CARDS).any(|index| *device == Device::wgpu(DeviceKind::DiscreteGpu(index))) {
        Kind::Card
    } else if *device == Device::wgpu(DeviceKind::Cpu) {
        Kind::Software
    } else {
        Kind::Integrated
    }
}

#[cfg(not(feature = "wgpu"))]
fn wgpu_kind(_: &Device) -> Kind {
    Kind::Integrated
}

impl Listed {
    /// Also runs one kernel. A driver may list a GPU that is full, or that it cannot compile for.
    pub fn open(self) -> Result<Gpu> {
        let Self { device, backend, .. } = self;
        let try_it = || {
            let doubled = read_back(Tensor::<1>::from_data([1.0f32, 2.0], &device) * 2.0)?;
            ensure!(doubled == [2.0, 4.0], "it doubles 1 and 2 to {doubled:?}");
            Ok(name_and_target(&device))
        };
        let outcome = catch_with_message(try_it).unwrap_or_else(|panic| Err(anyhow!(panic)));
        let (name, target) = outcome.map_err(|error| anyhow!("its GPU does not work ({error:#})"))?;
        Ok(Gpu { device, name: format!("{name} ({backend})"), has_tf32: has_tf32(&target) })
    }
}

/// The target is what its kernels are compiled for.
#[cfg(feature = "gpu")]
fn name_and_target(device: &Device) -> (String, String) {
    device.identity().map(|identity| (identity.name, identity.fingerprint)).unwrap_or_default()
}

#[cfg(not(feature = "gpu"))]
fn name_and_target(_: &Device) -> (String, String) {
    Default::default()
}

/// Only the CUDA backend has it, from Ampere on, and there it cannot be turned off.
fn has_tf32(target: &str) -> bool {
    target.strip_prefix("ptx_sm").and_then(|version| version.parse::<u32>().ok()) >= Some(80)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tf32_begins_with_ampere() {
        let targets = ["ptx_sm75", "ptx_sm80", "ptx_sm120", "spirv_4318_9008"];
        assert_eq!(targets.map(has_tf32), [false, true, true, false]);
    }
}

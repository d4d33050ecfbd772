//! Finding a GPU, through whichever backends the build has.

use anyhow::{Result, bail};
use burn::tensor::Device;

use crate::config::{DeviceChoice, Hardware};

/// Drivers that draw on the CPU, far slower than the CPU kernels.
const SOFTWARE: [&str; 4] = ["llvmpipe", "lavapipe", "swiftshader", "microsoft basic render"];

/// A device, and its name and backend.
type Gpu = (Device, String);

fn is_software((_, name): &Gpu) -> bool {
    SOFTWARE.iter().any(|driver| name.to_lowercase().contains(driver))
}

/// `None` if the build lacks the backend.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn devices(backend: DeviceChoice) -> Option<Vec<Gpu>> {
    use burn::cubecl::config::cache::CacheConfig;
    use burn::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
    use burn::tensor::DeviceType;

    // Left alone, the tuning results would go wherever the working directory led.
    let mut config = CubeClRuntimeConfig::default();
    config.environment.path =
        crate::config::cache_folder().map_or(CacheConfig::Global, |cache| CacheConfig::Directory(cache.join("gpu")));
    config.compilation.cache = true;
    let _already_set = CubeClRuntimeConfig::try_set(config.override_from_env());

    let kind = match backend {
        #[cfg(feature = "wgpu")]
        DeviceChoice::Wgpu => DeviceType::Wgpu,
        #[cfg(feature = "cuda")]
        DeviceChoice::Cuda => DeviceType::Cuda,
        _ => return None,
    };
    let named = |device: Device| device.identity().map(|identity| (device, format!("{} ({backend})", identity.name)));
    Some(Device::enumerate(kind).into_vec().into_iter().filter_map(named).collect())
}

#[cfg(not(any(feature = "wgpu", feature = "cuda")))]
fn devices(_: DeviceChoice) -> Option<Vec<Gpu>> {
    None
}

/// `None` for the CPU.
pub fn find(hardware: &Hardware) -> Result<Option<Gpu>> {
    let (backend, driver) = match hardware.device {
        DeviceChoice::Cpu => return Ok(None),
        DeviceChoice::Auto => {
            let all = [DeviceChoice::Cuda, DeviceChoice::Wgpu].into_iter().filter_map(devices);
            return Ok(all.flatten().find(|gpu| !is_software(gpu)));
        }
        backend @ DeviceChoice::Wgpu => (backend, "your GPU's Vulkan driver (Metal and DirectX 12 need none)"),
        backend @ DeviceChoice::Cuda => (backend, "NVIDIA's driver and the CUDA toolkit"),
    };
    let Some(found) = devices(backend) else {
        bail!(
            "--device {backend}: this build lacks that backend. Rebuild with \
             `cargo build --release --features {backend}`, or use --device cpu"
        );
    };
    let Some(gpu) = found.into_iter().min_by_key(is_software) else {
        bail!("--device {backend}: no GPU was found. Install {driver}, or use --device cpu");
    };
    if is_software(&gpu) {
        log::warn!("no real GPU was found: {} runs on the CPU, far slower than --device cpu", gpu.1);
    }
    Ok(Some(gpu))
}

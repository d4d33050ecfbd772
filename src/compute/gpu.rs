//! Finding GPUs, through whichever backends the build has.

use anyhow::{Result, bail};
use burn::tensor::Device;

use crate::config::{DeviceChoice, Hardware, Share, Strategy, Unsupported};
use crate::progress::counted;

/// Drivers that draw on the CPU, far slower than the CPU kernels.
const SOFTWARE_DRIVERS: [&str; 4] = ["llvmpipe", "lavapipe", "swiftshader", "microsoft basic render"];

#[derive(Clone)]
pub struct Gpu {
    pub device: Device,
    backend: DeviceChoice,
}

impl Gpu {
    /// With its backend. This opens the device, which costs memory on it.
    pub fn name(&self) -> String {
        let name: Option<String> = cfg_select! {
            feature = "gpu" => self.device.identity().map(|identity| identity.name),
            _ => None,
        };
        format!("{} ({})", name.as_deref().unwrap_or("a GPU"), self.backend)
    }

    fn is_software(&self) -> bool {
        self.backend == DeviceChoice::Wgpu
            && SOFTWARE_DRIVERS.iter().any(|driver| self.name().to_lowercase().contains(driver))
    }
}

/// `None` if the build lacks the backend.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn devices(backend: DeviceChoice) -> Option<Vec<Gpu>> {
    use burn::cubecl::config::cache::CacheConfig;
    use burn::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
    use burn::tensor::DeviceType;

    // By default, the tuning results would go to a folder that depends on the working directory.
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
    #[allow(unused_mut)]
    let mut found = Device::enumerate(kind).into_vec();
    #[cfg(feature = "wgpu")]
    if backend == DeviceChoice::Wgpu {
        // An integrated GPU beside a card would slow both to its own speed.
        let cards: Vec<_> =
            (0..found.len()).map(|index| Device::wgpu(burn::tensor::DeviceKind::DiscreteGpu(index))).collect();
        let has_card = found.iter().any(|device| cards.contains(device));
        found.retain(|device| (!has_card || cards.contains(device)) && device.identity().is_some());
    }
    Some(found.into_iter().map(|device| Gpu { device, backend }).collect())
}

#[cfg(not(any(feature = "wgpu", feature = "cuda")))]
fn devices(_: DeviceChoice) -> Option<Vec<Gpu>> {
    None
}

fn without_software(found: &[Gpu]) -> Vec<Gpu> {
    found.iter().filter(|gpu| !gpu.is_software()).cloned().collect()
}

/// The real GPUs of the first backend that has any. Two backends may show the same GPU.
fn of_any_backend() -> Vec<Gpu> {
    for backend in [DeviceChoice::Cuda, DeviceChoice::Wgpu] {
        let real = without_software(&devices(backend).unwrap_or_default());
        if !real.is_empty() {
            return real;
        }
    }
    Vec::new()
}

/// The host's GPUs for a `--device`. A software driver counts only where its backend was asked for and has no other.
fn available(choice: DeviceChoice) -> Result<Vec<Gpu>> {
    let driver = match choice {
        DeviceChoice::Cpu => return Ok(Vec::new()),
        DeviceChoice::Auto => return Ok(of_any_backend()),
        DeviceChoice::Wgpu => "your GPU's Vulkan driver (Metal and DirectX 12 need none)",
        DeviceChoice::Cuda => "NVIDIA's driver and the CUDA toolkit",
    };
    let Some(found) = devices(choice) else {
        bail!(Unsupported(format!(
            "--device {choice}: this build lacks that backend. Rebuild with \
             `cargo build --release --features {choice}`, or use --device cpu"
        )));
    };
    let real = without_software(&found);
    if !real.is_empty() {
        return Ok(real);
    }
    let Some(software) = found.first() else {
        bail!(Unsupported(format!("--device {choice}: no GPU was found. Install {driver}, or use --device cpu")));
    };
    log::warn!("no real GPU was found: {} runs on the CPU, far slower than --device cpu", software.name());
    Ok(vec![software.clone()])
}

/// The positions of a process's GPUs among the `found` of its host. If there are too few, processes share.
fn positions(wanted: Option<usize>, found: usize, host: Share) -> impl Iterator<Item = usize> {
    let count = wanted.unwrap_or((found / host.count).max(1)).min(found);
    (host.index * count..(host.index + 1) * count).map(move |position| position % found)
}

/// This process's GPUs; none for the CPU.
pub fn find(hardware: &Hardware, host: Share) -> Result<Vec<Gpu>> {
    if hardware.gpus == Some(0) || hardware.cpu_replicas.is_some() {
        return Ok(Vec::new());
    }
    let found = available(hardware.device)?;
    if let Some(wanted) = hardware.gpus
        && wanted > found.len()
    {
        let cause = if cfg!(any(feature = "wgpu", feature = "cuda")) {
            format!("this machine has {}; lower it", counted(found.len(), "usable GPU"))
        } else {
            "this build has no GPU support; rebuild with `--features wgpu` or `--features cuda`".to_owned()
        };
        bail!(Unsupported(format!("--num_gpus is {wanted}, but {cause}")));
    }
    if hardware.gpus.is_some_and(|each| each * host.count > found.len()) {
        log::warn!(
            "--num_gpus is for each rank, so the {} on this host share its {}",
            host.count,
            counted(found.len(), "GPU")
        );
    }
    let wanted = hardware.gpus.or((hardware.strategy == Strategy::Off).then_some(1));
    Ok(positions(wanted, found.len(), host).map(|position| found[position].clone()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_on_a_host_divide_its_gpus() {
        let assigned = |wanted, found, count| {
            Vec::from_iter((0..count).map(|index| Vec::from_iter(positions(wanted, found, Share { index, count }))))
        };
        assert_eq!(assigned(None, 4, 1), [[0, 1, 2, 3]]);
        assert_eq!(assigned(None, 4, 2), [[0, 1], [2, 3]]);
        assert_eq!(assigned(Some(1), 4, 2), [[0], [1]]);
        assert_eq!(assigned(None, 1, 2), [[0], [0]]);
        assert_eq!(assigned(None, 0, 2), [[0; 0]; 2]);
    }
}

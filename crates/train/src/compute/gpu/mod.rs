//! Choosing a process's GPUs. Only those are opened, since an open GPU has less memory for others.

mod backends;
#[cfg(any(feature = "mpi", test))]
mod sharing;
mod visibility;

use anyhow::{Result, bail, ensure};

pub use backends::Gpu;
use backends::{BUILT, Kind, Listed};
use dawnwatch_core::config::{DeviceChoice, GpuSharing, Hardware, Share, Strategy, Unsupported};
use dawnwatch_core::progress::counted;
#[cfg(feature = "mpi")]
pub use sharing::gpu_sharing;

use visibility::CUDA_LIST;

/// This process's GPUs; none for the CPU.
pub fn find(hardware: &Hardware, sharing: GpuSharing) -> Result<Vec<Gpu>> {
    if hardware.gpus == Some(0) || hardware.cpu_replicas.is_some() {
        return Ok(Vec::new());
    }
    match hardware.device {
        DeviceChoice::Cpu => Ok(Vec::new()),
        DeviceChoice::Auto => of_any_backend(hardware, sharing),
        backend => of_named_backend(backend, hardware, sharing.of(backend)),
    }
}

fn driver(backend: DeviceChoice) -> &'static str {
    match backend {
        DeviceChoice::Cuda => "NVIDIA's driver and the CUDA toolkit",
        _ => "your GPU's Vulkan driver (Metal and DirectX 12 need none)",
    }
}

/// The real GPUs of the first backend where they work. Two backends may show the same GPU.
fn of_any_backend(hardware: &Hardware, sharing: GpuSharing) -> Result<Vec<Gpu>> {
    let mut causes = Vec::new();
    let mut level = log::Level::Info;
    for &backend in BUILT {
        match real_gpus(backend, hardware.gpus.is_some()) {
            Ok(found) => match open(choose(found, hardware, sharing.of(backend))?) {
                Ok(gpus) => return Ok(gpus),
                Err(error) => {
                    level = log::Level::Warn;
                    causes.push(format!("{backend}: {error}"));
                }
            },
            Err(cause) => causes.push(cause.to_string()),
        }
    }
    causes.dedup();
    let cause = causes.join("; ");
    match hardware.gpus {
        Some(wanted) if BUILT.is_empty() => bail!(Unsupported(format!(
            "--num_gpus is {wanted}, but this build has no GPU support; rebuild with `--features wgpu` or \
             `--features cuda`"
        ))),
        Some(wanted) => bail!(Unsupported(format!("--num_gpus is {wanted}, but no GPU can be used: {cause}"))),
        None if BUILT.is_empty() => {}
        None => log::log!(level, "no GPU is used: {cause}"),
    }
    Ok(Vec::new())
}

/// What `--device auto` may take. `are_asked_for` is whether `--num_gpus` is given.
fn real_gpus(backend: DeviceChoice, are_asked_for: bool) -> Result<Vec<Listed>> {
    // Loading the drivers would delay every start on a machine without a GPU.
    let has_no_files = visibility::device_files().is_some_and(|files| files.is_empty());
    ensure!(are_asked_for || !has_no_files, "/dev has no GPU that this process may open");
    let mut found = backends::list(backend);
    found.retain(|gpu| gpu.kind != Kind::Software);
    ensure!(!found.is_empty(), "{backend} finds none, and needs {}", driver(backend));
    let best = best_kind(found);
    // The others may be someone else's.
    let are_some_hidden = visibility::listed_for_cuda().is_some_and(|listed| listed < best.len());
    ensure!(
        are_asked_for || backend == DeviceChoice::Cuda || !are_some_hidden,
        "{CUDA_LIST} hides some, and wgpu cannot tell which; name one, as in --device wgpu:0"
    );
    Ok(best)
}

/// An integrated GPU beside a card would slow both to its own speed.
fn best_kind(mut found: Vec<Listed>) -> Vec<Listed> {
    let best = found.first().map(|gpu| gpu.kind);
    found.retain(|gpu| Some(gpu.kind) == best);
    found
}

fn of_named_backend(backend: DeviceChoice, hardware: &Hardware, share: Share) -> Result<Vec<Gpu>> {
    let refusal = |cause: String| Unsupported(format!("--device {backend}: {cause}"));
    if !BUILT.contains(&backend) {
        let other = BUILT.first().unwrap_or(&DeviceChoice::Cpu);
        bail!(refusal(format!(
            "this build lacks that backend. Rebuild with `cargo build --release --features {backend}`, or use \
             --device {other}"
        )));
    }
    let mut found = backends::list(backend);
    let Some(best) = found.first() else {
        bail!(refusal(format!("no GPU was found. Install {}, or use --device cpu", driver(backend))));
    };
    if best.kind == Kind::Software {
        log::warn!("no real GPU was found: the driver draws on the CPU, far slower than --device cpu");
        found.truncate(1);
    } else {
        found.retain(|gpu| gpu.kind != Kind::Software);
    }
    let chosen = match hardware.gpu_number {
        Some(number) if number < found.len() => vec![found.swap_remove(number)],
        Some(number) => bail!(Unsupported(format!(
            "--device {backend}:{number}: this machine has {}, numbered from 0; lower the number",
            counted(found.len(), "usable GPU")
        ))),
        None => choose(best_kind(found), hardware, share)?,
    };
    Ok(open(chosen).map_err(|error| refusal(format!("{error}. Check {}, or use --device cpu", driver(backend))))?)
}

fn open(chosen: Vec<Listed>) -> Result<Vec<Gpu>> {
    chosen.into_iter().map(Listed::open).collect()
}

/// This process's part of the GPUs that it sees.
fn choose(found: Vec<Listed>, hardware: &Hardware, share: Share) -> Result<Vec<Listed>> {
    let usable = counted(found.len(), "usable GPU");
    if let Some(each) = hardware.gpus {
        ensure!(
            each <= found.len(),
            Unsupported(format!("--num_gpus is {each}, but this machine has {usable}; lower it"))
        );
        if each * share.count > found.len() {
            log::warn!("--num_gpus is for each rank, so {} on this host share {usable}", share.count);
        }
    }
    let wanted = hardware.gpus.or((hardware.strategy == Strategy::Off).then_some(1));
    Ok(positions(wanted, found.len(), share).map(|position| found[position].clone()).collect())
}

/// The positions of a process's GPUs among the `found` that it sees. If there are too few, processes share.
fn positions(wanted: Option<usize>, found: usize, share: Share) -> impl Iterator<Item = usize> {
    let count = wanted.unwrap_or((found / share.count).max(1)).min(found);
    (share.index * count..(share.index + 1) * count).map(move |position| position % found)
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

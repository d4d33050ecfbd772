//! The summary's description of this machine.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SystemInfo {
    cpu_model: String,
    physical_cpu_count: Option<usize>,
    logical_cpu_count: usize,
    /// Known on Linux only.
    cpu_socket_count: Option<usize>,
    hostname: String,
    /// The model of the GPUs that the benchmark used.
    #[serde(skip_serializing_if = "Option::is_none")]
    accelerator_model: Option<String>,
    accelerator_count: usize,
}

impl SystemInfo {
    pub fn gather(gpus: &[String]) -> Self {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let cpus = system.as_ref().map_or(&[][..], System::cpus);
        let socket = |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id")).ok();
        let sockets: BTreeSet<_> = (0..cpus.len()).filter_map(socket).collect();
        Self {
            cpu_model: cpus.first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned(),
            physical_cpu_count: System::physical_core_count().ok(),
            logical_cpu_count: cpus.len(),
            cpu_socket_count: (!sockets.is_empty()).then_some(sockets.len()),
            hostname: gethostname::gethostname().to_string_lossy().into_owned(),
            accelerator_model: gpus.first().cloned(),
            accelerator_count: gpus.len(),
        }
    }
}

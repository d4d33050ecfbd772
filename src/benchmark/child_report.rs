//! What a command tells the harness that has started it.

use dawnwatch_core::run::tally::Tally;
use dawnwatch_models::device::Device;
use serde::{Deserialize, Serialize};

use super::summary::ProcessInfo;

/// The exit status of a command that this machine cannot run. Automake uses it for a skipped test.
pub const EXIT_UNSUPPORTED: u8 = 77;

/// What the harness wants of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ChildTask {
    /// Its usual work, and a [`ChildReport`].
    Usual,
    /// One image at a time, timed.
    Latency,
    /// The validation images on standard output, as a network is given them.
    Inputs,
}

/// The last line of standard output.
#[derive(Default, Serialize, Deserialize)]
pub struct ChildReport {
    pub device: Option<String>,
    pub gpus: Vec<String>,
    pub counts: Option<[u64; 3]>,
    pub latency: Option<Latency>,
    /// The kernel's own record, or zero without one. Samples would miss a short peak.
    pub peak_memory: ProcessInfo,
}

/// The images, and those that were right by top-1 and by top-5.
pub fn counts(tally: &Tally) -> [u64; 3] {
    let [top1, top5] = tally.correct();
    [tally.images, top1, top5]
}

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
}

impl Latency {
    /// Percentiles are by nearest rank.
    fn of(mut seconds: Vec<f64>) -> Option<Self> {
        if seconds.is_empty() {
            return None;
        }
        seconds.sort_by(f64::total_cmp);
        let percentile = |percent: usize| seconds[(percent * seconds.len()).div_ceil(100) - 1];
        let mean = seconds.iter().sum::<f64>() / seconds.len() as f64;
        Some(Self { mean, p50: percentile(50), p99: percentile(99) })
    }
}

impl ChildReport {
    pub fn on(devices: &[Device]) -> Self {
        let gpus = devices.iter().filter_map(|device| device.gpu.clone()).collect();
        Self { device: devices.first().map(Device::to_string), gpus, ..Self::default() }
    }

    pub fn with_latencies(self, seconds: Vec<f64>) -> Self {
        Self { latency: Latency::of(seconds), ..self }
    }

    pub fn into_line(self) -> String {
        serde_json::to_string(&Self { peak_memory: peak_memory(), ..self }).expect("plain fields") + "\n"
    }
}

fn peak_memory() -> ProcessInfo {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let bytes = |field: &str| {
        let (_, rest) = status.split_once(field)?;
        let kibibytes: u64 = rest.split_whitespace().next()?.parse().ok()?;
        Some(kibibytes << 10)
    };
    ProcessInfo { max_rss: bytes("VmHWM:").unwrap_or(0), max_vms: bytes("VmPeak:").unwrap_or(0), max_cpu_percent: 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latencies_give_their_mean_and_nearest_ranks() {
        let of = |seconds: Vec<f64>| ChildReport::default().with_latencies(seconds).latency;
        assert_eq!(of((1..=200).rev().map(f64::from).collect()), Some(Latency { mean: 100.5, p50: 100.0, p99: 198.0 }));
        assert_eq!([of(vec![3.0]), of(Vec::new())], [Some(Latency { mean: 3.0, p50: 3.0, p99: 3.0 }), None]);
    }
}

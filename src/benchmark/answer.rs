//! What a command tells the harness that has started it.

use serde::{Deserialize, Serialize};

use crate::compute::Compute;

/// The exit status of a command that this machine cannot run; Automake's for a skipped test.
pub const LACKING: u8 = 77;

/// What the harness wants of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    /// Its usual work, and an [`Answer`].
    Usual,
    /// One image at a time, timed.
    Latency,
    /// The validation images on standard output, as a network is given them.
    Inputs,
}

/// The last line of standard output.
#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub device: Option<String>,
    pub gpus: Vec<String>,
    /// The images, and those that were right by top-1 and by top-5.
    pub counts: Option<[u64; 3]>,
    /// The mean, the median and the 99th percentile, in seconds.
    pub latency: Option<[f64; 3]>,
    /// Resident and virtual, in bytes, where the system records them: samples would miss a short peak.
    pub peak_memory: [u64; 2],
}

impl Answer {
    pub fn on(computes: &[Compute]) -> Self {
        let gpus = computes.iter().filter_map(Compute::gpu).map(str::to_owned).collect();
        Self { device: computes.first().map(Compute::to_string), gpus, ..Self::default() }
    }

    /// Percentiles are by nearest rank.
    pub fn with_latencies(self, mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        let at = |percent: usize| seconds[(percent * seconds.len()).div_ceil(100) - 1];
        let latency =
            (!seconds.is_empty()).then(|| [seconds.iter().sum::<f64>() / seconds.len() as f64, at(50), at(99)]);
        Self { latency, ..self }
    }

    pub fn into_line(self) -> String {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kibibytes = |field: &str| status.split_once(field)?.1.split_whitespace().next()?.parse::<u64>().ok();
        let peak_memory = ["VmHWM:", "VmPeak:"].map(|field| kibibytes(field).unwrap_or(0) << 10);
        serde_json::to_string(&Self { peak_memory, ..self }).expect("plain fields") + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latencies_give_their_mean_and_nearest_ranks() {
        let of = |seconds: Vec<f64>| Answer::default().with_latencies(seconds).latency;
        assert_eq!(of((1..=200).rev().map(f64::from).collect()), Some([100.5, 100.0, 198.0]));
        assert_eq!([of(vec![3.0]), of(Vec::new())], [Some([3.0; 3]), None]);
    }
}

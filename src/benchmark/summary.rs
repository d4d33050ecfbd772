//! `perfzero_summary.json`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use dawnwatch_core::config::text;
use dawnwatch_core::run::{parse_versioned, versioned};
use dawnwatch_storage::Storage;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::machine::SystemInfo;

pub const FILE: &str = "perfzero_summary.json";
const MAX_BYTES: u64 = 4 << 20;

pub const EXP_PER_SECOND: &str = "exp_per_second";
pub const TOP_1: &str = "accuracy_top_1";
pub const TOP_5: &str = "accuracy_top_5";
pub const TIME_TO_ACCURACY: &str = "time_to_accuracy";
pub const LATENCY_MEAN: &str = "latency_mean_ms";
pub const LATENCY_P50: &str = "latency_p50_ms";
pub const LATENCY_P99: &str = "latency_p99_ms";
pub const PEAK_MEMORY: &str = "peak_memory_mb";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    pub value: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_value: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_value: Option<f64>,
}

impl Metric {
    pub fn new(name: &str, value: f64) -> Self {
        Self { name: name.to_owned(), value, min_value: None, max_value: None }
    }

    /// Which bound it misses, if one.
    pub fn miss(&self) -> Option<String> {
        let Self { name, value, min_value, max_value } = self;
        match (min_value, max_value) {
            (Some(min), _) if value < min => Some(format!("{name} {value:.4} is below {min}")),
            (_, Some(max)) if value > max => Some(format!("{name} {value:.4} is above {max}")),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extra {
    pub name: String,
    pub value: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BenchmarkResult {
    pub name: String,
    /// In seconds; −1 after an exception.
    pub wall_time: f64,
    pub succeeded: bool,
    #[serde(default)]
    pub trial_id: usize,
    #[serde(default)]
    pub extras: Vec<Extra>,
    pub metrics: Vec<Metric>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BenchmarkInfo {
    pub harness_name: String,
    pub has_exception: bool,
    pub flags: BTreeMap<String, Value>,
}

/// The peaks of a command and its descendants together. Memory is in bytes, and a busy core is 100 percent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    pub max_rss: u64,
    pub max_vms: u64,
    pub max_cpu_percent: f32,
}

impl ProcessInfo {
    pub fn add_sample(&mut self, sample: Self) {
        self.max_rss = self.max_rss.max(sample.max_rss);
        self.max_vms = self.max_vms.max(sample.max_vms);
        self.max_cpu_percent = self.max_cpu_percent.max(sample.max_cpu_percent);
    }
}

/// What a baseline does not need may be missing, so that PerfZero's own files are read too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    #[serde(default)]
    pub execution_id: String,
    #[serde(default)]
    pub execution_timestamp: f64,
    #[serde(default)]
    pub setup_info: BTreeMap<String, Value>,
    pub benchmark_result: BenchmarkResult,
    #[serde(default)]
    pub benchmark_info: BenchmarkInfo,
    #[serde(default)]
    pub ml_framework_info: BTreeMap<String, Value>,
    #[serde(default)]
    pub system_info: SystemInfo,
    #[serde(default)]
    pub process_info: ProcessInfo,
}

impl Summary {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let value: Value = serde_json::from_str(&text::decode(bytes))?;
        Ok(if value.get("format_version").is_some() { parse_versioned(bytes)? } else { serde_json::from_value(value)? })
    }

    pub fn read(storage: &dyn Storage, name: &str) -> Result<Option<Self>> {
        let Some(bytes) = storage.read(name, MAX_BYTES)? else { return Ok(None) };
        let summary =
            Self::parse(&bytes).with_context(|| format!("cannot use {} (move it away)", storage.locate(name)))?;
        Ok(Some(summary))
    }

    pub fn metric(&self, name: &str) -> Option<f64> {
        self.benchmark_result.metrics.iter().find(|metric| metric.name == name).map(|metric| metric.value)
    }

    pub fn add_extra(&mut self, name: &str, value: impl ToString) {
        self.benchmark_result.extras.push(Extra { name: name.to_owned(), value: value.to_string().into() });
    }

    pub fn remove_extra(&mut self, name: &str) {
        self.benchmark_result.extras.retain(|extra| extra.name != name);
    }

    pub fn write(&self, output: &dyn Storage) -> Result<()> {
        let text = serde_json::to_string_pretty(&versioned(self))? + "\n";
        output.publish(&format!("{}/{FILE}", self.execution_id), text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_are_inclusive() {
        let bounded = |correct: u32| Metric {
            min_value: Some(0.929),
            max_value: Some(0.938),
            ..Metric::new(TOP_1, f64::from(correct) / 1e4)
        };
        assert_eq!(
            [9289, 9290, 9380, 9381].map(|correct| bounded(correct).miss().is_some()),
            [true, false, false, true]
        );
    }
}

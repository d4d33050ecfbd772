//! How a trial ended.

use std::fmt;

use super::summary::{Metric, Summary};

pub struct TrialResult {
    pub summary: Summary,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// It missed a bound or the baseline.
    Missed(String),
    Crashed(String),
    Skipped(String),
}

impl Verdict {
    pub(super) fn by_bounds(summary: &Summary) -> Self {
        let misses: Vec<_> = summary.benchmark_result.metrics.iter().filter_map(Metric::miss).collect();
        if misses.is_empty() { Self::Passed } else { Self::Missed(misses.join("; ")) }
    }

    pub(super) fn word(&self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Missed(_) => "missed",
            Self::Crashed(_) => "crashed",
            Self::Skipped(_) => "skipped",
        }
    }

    pub(super) fn reason(&self) -> Option<&str> {
        match self {
            Self::Passed => None,
            Self::Missed(reason) | Self::Crashed(reason) | Self::Skipped(reason) => Some(reason),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.reason() {
            Some(reason) => write!(f, "{}: {reason}", self.word()),
            None => f.write_str(self.word()),
        }
    }
}

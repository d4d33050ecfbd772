//! Epochs whose checkpoints are missing between those that are there.

use std::fmt;

use serde::Serialize;

use crate::config::format_epoch;

/// The first and the last epoch that are missing. They are the same if only one is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Gap {
    pub first: f64,
    pub last: f64,
}

impl Gap {
    /// For a trainer that saves every `interval` epochs. `earlier` is zero before the first checkpoint.
    pub fn between(earlier: f64, later: f64, interval: f64) -> Option<Self> {
        // A run's last checkpoint may come early, so saves are counted from the earlier one.
        let missing = ((later - earlier) / interval - 0.01).ceil() - 1.0;
        (interval > 0.0 && missing >= 1.0)
            .then_some(Self { first: earlier + interval, last: earlier + missing * interval })
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.first == self.last {
            true => write!(f, "epoch {}", format_epoch(self.first)),
            false => write!(f, "epochs {} to {}", format_epoch(self.first), format_epoch(self.last)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_intervals_are_missing() {
        let gap = |earlier, later, interval| Gap::between(earlier, later, interval).map(|gap| gap.to_string());
        assert_eq!(
            [gap(0.0, 1.0, 1.0), gap(2.0, 2.3, 0.5), gap(0.1, 0.2, 0.1), gap(3.0, 2.0, 1.0)],
            [const { None }; 4]
        );
        assert_eq!(gap(0.0, 3.0, 1.0).unwrap(), "epochs 1 to 2");
        assert_eq!(gap(2.0, 2.7, 0.5).unwrap(), "epoch 2.5");
    }
}

//! A training loop that we know nothing of, but whose checkpoints may use the usual keys.

use dawnwatch_core::units::Step;
use serde_json::Value;

use super::interface::{Conventions, Epoch, Facts, Trainer};
use super::metrics::{accuracy_among, metrics_among, numbers_in};

const STEP_KEYS: [&str; 4] = ["global_step", "step", "iteration", "iter"];

pub struct OwnLoop;

impl Trainer for OwnLoop {
    fn name(&self) -> &'static str {
        "another trainer"
    }

    fn conventions(&self) -> Conventions {
        Conventions::UNSIGNED
    }

    fn facts(&self, record: &Value, _path: &str) -> Facts {
        let epoch = &record["epoch"];
        let fraction = epoch.as_f64().filter(|epoch| *epoch >= 0.0);
        Facts {
            step: STEP_KEYS.iter().find_map(|key| record[key].as_u64()).map(Step),
            epoch: epoch.as_u64().map(Epoch::Number).or(fraction.map(Epoch::Done)),
            accuracy: accuracy_among(&numbers_in(record)),
            metrics: metrics_among(numbers_in(record)),
            ..Facts::default()
        }
    }
}

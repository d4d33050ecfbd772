//! A training loop that we know nothing of, but whose checkpoints may use the usual keys.

use anyhow::Result;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::units::Step;
use serde_json::Value;

use super::interface::{Conventions, Epoch, Facts, Places, RunRecord, Trainer};
use super::metrics::{accuracy_among, metrics_among, numbers_in};

const STEP_KEYS: [&str; 4] = ["global_step", "step", "iteration", "iter"];
const SETTINGS_KEYS: [&str; 8] =
    ["args", "opt", "opts", "config", "cfg", "hparams", "hyperparameters", "hyper_parameters"];

pub struct OwnLoop;

impl Trainer for OwnLoop {
    fn name(&self) -> &'static str {
        "another trainer"
    }

    fn conventions(&self) -> Conventions {
        Conventions::UNSIGNED
    }

    fn describe(&self, record: &Value, _places: Places) -> Result<RunRecord> {
        let mut hyperparameters = Hyperparameters::default();
        // `opt` may be the optimiser's state.
        let tables = SETTINGS_KEYS.iter().map(|key| &record[key]).filter(|table| table["param_groups"].is_null());
        tables.for_each(|table| hyperparameters.add_json(table));
        Ok(RunRecord { hyperparameters, ..RunRecord::default() })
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

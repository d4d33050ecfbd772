//! Accelerate's `save_state`. It writes a folder of weights and states, none of which tells the epoch or the step.

use anyhow::Result;
use dawnwatch_models::checkpoint::folder_of;
use dawnwatch_storage::{Entry, Storage};
use serde_json::Value;

use super::interface::{FoundRecord, Places, RunRecord, Trainer};

/// It is written after the weights.
const RANDOM_STATES: &str = "random_states_0.pkl";
const SECOND_MODELS: [&str; 3] = ["model_1.safetensors", "pytorch_model_1.bin", "pytorch_model_fsdp_1.bin"];

pub struct Accelerate;

impl Trainer for Accelerate {
    fn name(&self) -> &'static str {
        "Accelerate"
    }

    fn find_record(&self, storage: &dyn Storage, file: &Entry) -> Result<FoundRecord> {
        let (folder, name) = file.name.split_at(folder_of(&file.name).len());
        let is_its_name = name == "model.safetensors" || name.starts_with("pytorch_model");
        let is_its_file = is_its_name && storage.stat(&format!("{folder}{RANDOM_STATES}"))?.is_some();
        Ok(if is_its_file { FoundRecord::Whole(Value::Null) } else { FoundRecord::NotItsFile })
    }

    fn describe(&self, _record: &Value, Places { files, folder, .. }: Places) -> Result<RunRecord> {
        let mut may_validate_other_weights = false;
        for name in SECOND_MODELS {
            may_validate_other_weights |= files.stat(&format!("{folder}{name}"))?.is_some();
        }
        Ok(RunRecord { may_validate_other_weights, ..RunRecord::default() })
    }
}

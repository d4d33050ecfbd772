//! The `Trainer` of Hugging Face's transformers. A checkpoint's record is the `trainer_state.json` in its folder, which
//! is written last. The network and the processor are in the files that `sidecar` reads.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::config::json::SyntaxError;
use dawnwatch_core::config::text;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::units::Step;
use dawnwatch_data::FolderRule;
use dawnwatch_formats::pytorch::read_plain_data;
use dawnwatch_models::checkpoint::parts::SHARD_INDEXES;
use dawnwatch_models::checkpoint::sidecar::{CONFIG, read_json, read_json_with_log};
use dawnwatch_models::checkpoint::{ADAPTERS, WEIGHTS_IN_A_FOLDER, folder_of};
use dawnwatch_storage::{Entry, Storage};
use serde_json::{Value, json};

use super::interface::{
    Conventions, Epoch, Facts, FoundRecord, Layout, Places, RecordedTransform, RunRecord, StartTrace, StepFolders,
    Trainer,
};
use super::metrics::{accuracy_among, metrics_among, numbers_in};

const TRAINER_STATE: &str = "trainer_state.json";
const TRAINING_ARGS: &str = "training_args.bin";

const STEP_FOLDERS: StepFolders =
    StepFolders { prefix: "checkpoint-", marker: TRAINING_ARGS, record_delay: Duration::from_secs(60) };

pub struct HuggingFace;

/// Whether this is a `Trainer`'s `output_dir`, all of which `push_to_hub` uploads.
pub fn is_output_dir(storage: &dyn Storage) -> Result<bool> {
    let has_arguments = |entry: &Entry| {
        let is_checkpoint = entry.is_folder && entry.name.starts_with(STEP_FOLDERS.prefix);
        is_checkpoint && matches!(storage.stat(&format!("{}/{TRAINING_ARGS}", entry.name)), Ok(Some(_)))
    };
    Ok(storage.list("")?.unwrap_or_default().iter().any(|entry| entry.name == TRAINING_ARGS || has_arguments(entry)))
}

/// Whether these are only the labels, bare or as a model's configuration has them until the user names its classes.
pub fn are_placeholders(classes: &[String]) -> bool {
    classes.iter().enumerate().all(|(label, name)| name.trim_start_matches("LABEL_") == label.to_string())
}

fn steps_per_epoch(state: &Value) -> Option<f64> {
    Some(state["global_step"].as_f64()? / state["epoch"].as_f64()?).filter(|steps| steps.is_normal())
}

fn training_args(Places { files, folder, .. }: Places) -> Option<Value> {
    let bytes = files.read(&format!("{folder}{TRAINING_ARGS}"), text::MAX_BYTES).ok()??;
    read_plain_data(std::io::Cursor::new(bytes), |_| true).ok()
}

fn hyperparameters(args: &Value, Places { files, folder, .. }: Places) -> Hyperparameters {
    let [model, adapter] =
        [CONFIG, "adapter_config.json"].map(|name| read_json(files, &format!("{folder}{name}")).unwrap_or_default());
    let mut all = Hyperparameters::of_json(args);
    for (table, mut config) in [("model", model), ("peft", adapter)] {
        for (key, value) in config.as_object_mut().into_iter().flatten() {
            match (key.as_str(), value) {
                ("id2label" | "label2id" | "transformers_version", value) => *value = Value::Null,
                // PEFT writes a set, in any order.
                ("target_modules", Value::Array(names)) => names.sort_by_key(Value::to_string),
                _ => {}
            }
        }
        all.add_json(&json!({table: config}));
    }
    all
}

fn save_interval(state: &Value, args: &Value) -> Option<f64> {
    match args["save_strategy"].as_str()? {
        "epoch" => Some(1.0),
        "steps" => Some(state["save_steps"].as_f64()? / steps_per_epoch(state)?),
        _ => None,
    }
}

impl Trainer for HuggingFace {
    fn name(&self) -> &'static str {
        "Hugging Face's Trainer"
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    fn layout(&self) -> Layout {
        Layout {
            output_folder: Some("trainer_output"),
            step_folders: Some(STEP_FOLDERS),
            not_weights: &["rng_state", "training_args"],
            ..Layout::default()
        }
    }

    fn checkpoint_names(&self, _extension: &str, any_format: bool) -> Vec<String> {
        let weights: Vec<_> =
            WEIGHTS_IN_A_FOLDER.into_iter().chain(SHARD_INDEXES).chain(ADAPTERS).map(regex::escape).collect();
        let in_folder = if any_format { String::new() } else { format!("/(?:{})", weights.join("|")) };
        vec![format!(r"{}(?<step>\d+){in_folder}", STEP_FOLDERS.prefix)]
    }

    fn find_record(&self, storage: &dyn Storage, file: &Entry) -> Result<FoundRecord> {
        let folder = if file.is_folder { &format!("{}/", file.name) } else { folder_of(&file.name) };
        // A state in any other folder is the whole run's, and not this checkpoint's.
        let top = PathBuf::from(storage.locate(""));
        let is_named_itself = folder.is_empty()
            && top.file_name().is_some_and(|name| name.to_string_lossy().starts_with(STEP_FOLDERS.prefix));
        if !folder.contains(|c: char| c.is_ascii_digit()) && !is_named_itself {
            return Ok(FoundRecord::NotItsFile);
        }
        match read_json_with_log(storage, &format!("{folder}{TRAINER_STATE}"), Some("log_history")) {
            Ok(Value::Null) => Ok(FoundRecord::NotItsFile),
            Err(error) if error.is::<SyntaxError>() => Ok(FoundRecord::Unusable(format!("{error:#}"))),
            state => state.map(FoundRecord::Whole),
        }
    }

    fn facts(&self, state: &Value, path: &str) -> Facts {
        let step = state["global_step"].as_u64();
        let history = state["log_history"].as_array().into_iter().flatten();
        let of_this_step = history.rev().filter(|entry| step.is_some() && entry["step"].as_u64() == step);
        let logged: Vec<_> = of_this_step.flat_map(numbers_in).collect();
        let is_planned_end = step.zip(state["max_steps"].as_u64()).is_some_and(|(step, last)| last > 0 && step >= last);
        let is_stopped = state["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"] == true;
        let epoch = state["epoch"].as_f64().filter(|epoch| *epoch >= 0.0).map(Epoch::Done);
        let folder = if path.ends_with(|c: char| c.is_ascii_digit()) { path } else { folder_of(path) };
        let without_epoch = || format!("{}/{TRAINER_STATE} has no `epoch`", folder.trim_end_matches('/'));
        Facts {
            step: step.map(Step),
            epoch,
            unusable_record: epoch.is_none().then(without_epoch),
            steps_per_epoch: steps_per_epoch(state),
            accuracy: accuracy_among(&logged),
            metrics: metrics_among(logged),
            ends_run: is_planned_end || is_stopped,
            ..Facts::default()
        }
    }

    fn describe(&self, state: &Value, places: Places) -> Result<RunRecord> {
        // `datasets` does this as it decodes an image, before any processor sees it.
        let transform = RecordedTransform { exif_transpose: true, ..RecordedTransform::default() };
        let args = training_args(places).unwrap_or_default();
        Ok(RunRecord {
            transform,
            save_interval: save_interval(state, &args),
            marks_its_end: true,
            hyperparameters: hyperparameters(&args, places),
            folder_rule: Some(FolderRule::HuggingFace),
            ..RunRecord::default()
        })
    }

    fn conventions(&self) -> Conventions {
        Conventions { start: StartTrace::Folder, ..Conventions::USUAL }
    }
}

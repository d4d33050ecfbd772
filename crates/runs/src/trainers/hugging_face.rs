//! The `Trainer` of Hugging Face's transformers. A checkpoint's record is the `trainer_state.json` in its folder, which
//! is written last. The network and the processor are in the files that `sidecar` reads.

use dawnwatch_core::config::text;
use dawnwatch_core::units::Step;
use dawnwatch_formats::pytorch::read_plain_data;
use serde_json::Value;

use super::interface::{Description, Epoch, Facts, Habits, Places, StartTrace, Trainer};
use super::metrics::{measured_among, numbers_in};

pub const TRAINER_STATE: &str = "trainer_state.json";
/// Written with the weights, so it shows that a state is to come.
pub const TRAINING_ARGS: &str = "training_args.bin";

pub struct HuggingFace;

fn steps_per_epoch(state: &Value) -> Option<f64> {
    Some(state["global_step"].as_f64()? / state["epoch"].as_f64()?).filter(|steps| steps.is_normal())
}

fn save_interval(state: &Value, Places { files, folder, .. }: Places) -> Option<f64> {
    let bytes = files.read(&format!("{folder}{TRAINING_ARGS}"), text::MAX_BYTES).ok()??;
    let args = read_plain_data(std::io::Cursor::new(bytes), |_| true).ok()?;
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

    /// It is known by its state's file name, and pickles nothing into its weights.
    fn recognises(&self, _record: &Value) -> bool {
        false
    }

    fn facts(&self, state: &Value, _file_name: &str) -> Facts {
        let step = state["global_step"].as_u64();
        let history = state["log_history"].as_array().into_iter().flatten();
        let of_this_step = history.rev().filter(|entry| step.is_some() && entry["step"].as_u64() == step);
        let logged: Vec<_> = of_this_step.flat_map(numbers_in).collect();
        let is_planned_end = step.zip(state["max_steps"].as_u64()).is_some_and(|(step, last)| last > 0 && step >= last);
        let is_stopped = state["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"] == true;
        Facts {
            step: step.map(Step),
            epoch: state["epoch"].as_f64().filter(|epoch| *epoch >= 0.0).map(Epoch::Done),
            steps_per_epoch: steps_per_epoch(state),
            measured: measured_among(&logged, TRAINER_STATE),
            ends_run: is_planned_end || is_stopped,
            ..Facts::default()
        }
    }

    fn describe(&self, state: &Value, places: Places) -> Description {
        Description { save_interval: save_interval(state, places), ..Description::default() }
    }

    fn habits(&self) -> Habits {
        Habits { start: StartTrace::Folder, ..Habits::default() }
    }
}

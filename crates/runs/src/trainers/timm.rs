//! timm's `train.py`. It pickles its arguments into each checkpoint, and writes them to `args.yaml` at the start.

use anyhow::{Error, Result};
use dawnwatch_core::config::{Normalization, Origin, Sourced, WeightSet};
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::architecture::{self, ArchitectureName};
use dawnwatch_models::checkpoint::sidecar::{self, values};
use dawnwatch_models::checkpoint::{NetworkRecipe, entries};
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::files::{logged_numbers, read_yaml, usable};
use super::interface::{Description, Epoch, Facts, Habits, Measured, Places, RecordedView, StartTrace, Trainer};
use super::timm_defaults;

const ARGS: &str = "args.yaml";
const SUMMARY: &str = "summary.csv";
/// If the split's folder is missing and it has one of these names, timm tries them all.
const VALIDATION_NAMES: [&str; 5] = ["val", "valid", "validation", "eval", "evaluation"];

pub struct Timm;

/// What the arguments set, over the defaults of the architecture `name`.
fn view(args: &Value, place: &str, name: &str) -> RecordedView {
    let (defaults, default_size, origin) = match ArchitectureName::parse(name).as_ref().and_then(timm_defaults::of) {
        Some((defaults, size)) => (defaults, size, Origin::Recorded(format!("timm's defaults for {name}"))),
        None => (sidecar::timm::DEFAULT, 224, Origin::Assumed),
    };
    let mut view = RecordedView::of(defaults, Some(default_size), &origin);
    let size_key = if args["input_size"].is_null() { "img_size" } else { "input_size" };
    let framing = values::crop_pct(&args["crop_pct"])
        .and_then(|share| share.map(|share| sidecar::timm::framing(args, share)).transpose());
    overwrite(&mut view.size, values::square_side(&args[size_key]), place);
    overwrite(&mut view.framing, framing, place);
    overwrite(&mut view.interpolation, values::interpolation(&args["interpolation"]), place);
    overwrite(&mut view.normalization, normalization(args, defaults.normalization), place);
    view.recorded_moments = ["mean", "std"].map(|key| values::per_channel(args, key).ok().flatten());
    if let Some(normalization) = view.normalization.as_mut()
        && origin == Origin::Assumed
        && view.recorded_moments.contains(&None)
    {
        normalization.origin = Origin::Assumed;
    }
    let is_grey = args["in_chans"] == 1 || args["input_size"][0] == 1;
    if let Some(Sourced { value: Normalization::Fixed { mean, std }, .. }) =
        view.normalization.as_mut().filter(|_| is_grey)
    {
        // For one channel, its loader takes the average of the three.
        for moments in [mean, std] {
            *moments = [moments.iter().sum::<f32>() / 3.0; 3];
        }
    }
    view
}

/// A value that is set but cannot be followed leaves the matter open, since the default is then wrong too.
fn overwrite<T>(default: &mut Option<Sourced<T>>, value: Result<Option<T>>, place: &str) {
    if !matches!(value, Ok(None)) {
        *default = usable(place, value).map(|value| Sourced::recorded(value, place));
    }
}

fn normalization(args: &Value, default: Normalization) -> Result<Option<Normalization>> {
    match (values::per_channel(args, "mean")?, values::per_channel(args, "std")?) {
        (None, None) => Ok(None),
        (mean, std) => default.with_moments(mean, std).map(Some).map_err(Error::msg),
    }
}

/// What `train.py` gives `create_model`, as far as that changes what a trained network computes.
fn recipe(args: &Value, name: &str) -> Option<NetworkRecipe> {
    let channels = if args["in_chans"].is_null() { &args["input_size"][0] } else { &args["in_chans"] };
    let options = [("in_chans", channels), ("global_pool", &args["gp"]), ("bn_eps", &args["bn_eps"])];
    NetworkRecipe::timm(name, options.into_iter().chain(entries(&args["model_kwargs"])))
}

/// As timm's `create_scheduler_v2` counts them.
fn planned_epochs(args: &Value) -> Option<f64> {
    let number = |key: &str, default: f64| args[key].as_f64().unwrap_or(default);
    let mut epochs = args["epochs"].as_f64()?;
    if matches!(args["sched"].as_str(), Some("cosine" | "tanh" | "poly")) {
        let cycles = number("lr_cycle_limit", 1.0).max(1.0);
        let growth = number("lr_cycle_mul", 1.0);
        let lengths = if growth == 1.0 { cycles } else { (growth.powf(cycles) - 1.0) / (growth - 1.0) };
        epochs = (epochs * lengths).floor() + number("cooldown_epochs", 0.0);
    }
    Some(epochs + if args["warmup_prefix"] == true { number("warmup_epochs", 0.0) } else { 0.0 })
}

fn splits(args: &Value) -> Vec<String> {
    let split = args["val_split"].as_str().unwrap_or("validation");
    let others = VALIDATION_NAMES.into_iter().filter(|_| VALIDATION_NAMES.contains(&split));
    [split].into_iter().chain(others).map(String::from).collect()
}

impl Trainer for Timm {
    fn name(&self) -> &'static str {
        "timm"
    }

    fn recognises(&self, record: &Value) -> bool {
        record["arch"].is_string() && record["epoch"].is_u64() && record["version"].is_u64()
    }

    fn facts(&self, record: &Value, _file_name: &str) -> Facts {
        let is_counted_from_zero = record["version"].as_u64() >= Some(2);
        let is_top1 = record["args"]["eval_metric"] == "top1";
        let measured = |top1| Measured { top1, loss: None, place: "metric in the checkpoint".into() };
        Facts {
            epoch: record["epoch"].as_f64().map(|epoch| Epoch::Done(epoch + f64::from(is_counted_from_zero))),
            measured: record["metric"].as_f64().filter(|_| is_top1).map(measured),
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, Places { run, .. }: Places) -> Description {
        let logged = read_yaml(run, ARGS);
        // The checkpoint's arguments are surely its own. The file's plan is later, if the run has been resumed.
        let (args, place) = match &record["args"] {
            Value::Null => (&logged, ARGS),
            args => (args, "the checkpoint's args"),
        };
        let text = |key: &str| {
            args[key].as_str().filter(|text| !text.is_empty()).map(|text| Sourced::recorded(text.to_owned(), place))
        };
        let Some(architecture) = text("model") else { return Description::default() };
        let folder_rule = match args["dataset"].as_str().unwrap_or_default() {
            "" | "folder" | "image_folder" => Some(FolderRule::Timm),
            "torch/folder" | "torch/image_folder" => Some(FolderRule::Torchvision),
            _ => None,
        };
        Description {
            view: view(args, place, &architecture.value),
            recipe: recipe(args, &architecture.value).map(|recipe| Sourced::recorded(recipe, place)),
            architecture: Some(architecture).filter(|name| ArchitectureName::parse(&name.value).is_some()),
            data: text("data_dir").or(text("data")).filter(|_| folder_rule.is_some()),
            splits: splits(args),
            class_map: text("class_map"),
            folder_rule,
            keeps_spare_outputs: true,
            is_continuation: text("resume").is_some() && logged_numbers(run, SUMMARY, "epoch", 0.0).is_empty(),
            planned_epochs: planned_epochs(&logged).or(planned_epochs(args)),
            save_interval: Some(args["val_interval"].as_f64().unwrap_or(1.0)),
            ..Description::default()
        }
    }

    fn unsupported_feature(&self, record: &Value) -> Option<String> {
        let args = &record["args"];
        // Without the arguments, `arch` is only the name of the network's class.
        let by_name = args["model"].as_str().and_then(architecture::unsupported_name);
        by_name.or(architecture::unsupported_option(args)).or(architecture::unsupported_option(&args["model_kwargs"]))
    }

    /// An average that is kept on the CPU is not validated.
    fn validated_weights(&self, record: &Value) -> Option<WeightSet> {
        let is_validated = record["args"]["model_ema_force_cpu"] != true;
        record.get("state_dict_ema").filter(|_| is_validated).map(|_| WeightSet::Ema)
    }

    fn logged_accuracy(&self, facts: &Facts, run: &dyn Storage) -> Option<Measured> {
        // The checkpoint's own number is surely its own, and the log may be from before a rollback.
        let (Some(Epoch::Done(epochs)), None) = (facts.epoch, &facts.measured) else { return None };
        let numbers = logged_numbers(run, SUMMARY, "epoch", epochs - 1.0);
        let &(_, top1) = numbers.iter().find(|(title, _)| title == "eval_top1")?;
        Some(Measured { top1, loss: None, place: format!("eval_top1 in {SUMMARY}") })
    }

    fn habits(&self) -> Habits {
        Habits { replaces_files: true, start: StartTrace::File(ARGS), ..Habits::default() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mean_alone_keeps_the_networks_own_deviation() {
        let mut view = view(&json!({"mean": [0.25]}), ARGS, "vit_tiny_patch16_224");
        view.correct_timm_defaults(&json!({"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}), "a ViT");
        assert_eq!(view.normalization.unwrap().value, Normalization::Fixed { mean: [0.25; 3], std: [0.5; 3] });
    }
}

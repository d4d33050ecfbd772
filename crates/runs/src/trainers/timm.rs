//! timm's `train.py`. It pickles its arguments into each checkpoint, and writes them to `args.yaml` at the start.

use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use dawnwatch_core::config::{
    Framing, ImageSize, Interpolation, MAX_CLASSES, Normalization, Origin, Preprocessing, Sourced, WeightSet, text,
};
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_data::{ClassList, FolderRule};
use dawnwatch_formats::pytorch::read_plain_pickle;
use dawnwatch_metrics::USUAL_THRESHOLD;
use dawnwatch_models::checkpoint::architecture::{self, ArchitectureName};
use dawnwatch_models::checkpoint::sidecar::{self, values};
use dawnwatch_models::checkpoint::{NetworkRecipe, entries};
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::interface::{
    Conventions, Epoch, Facts, Layout, Places, RecordedTransform, ReportedAccuracy, RunRecord, StartTrace, Trainer,
    TrainerMetrics,
};
use super::logs::{Logs, read_yaml};
use super::metrics::metrics_among;
use super::unsupported::{Setting, Unsupported};

const ARGS: &str = "args.yaml";
const SUMMARY: &str = "summary.csv";
/// A spreadsheet may have rounded the summary.
const SAME_NUMBER: f64 = 1e-4;
/// If the split's folder is missing and it has one of these names, timm tries them all.
const VALIDATION_NAMES: [&str; 5] = ["val", "valid", "validation", "eval", "evaluation"];

pub struct Timm;

/// The run's size, crop, filter and normalisation: what the arguments set, over the defaults of the architecture `name`.
/// Those are known here only for ResNets. For other networks they are assumed, until [`with_network_defaults`].
fn transform(args: &Value, place: &str, name: &str, unsupported: &mut Unsupported) -> RecordedTransform {
    let has_other_defaults = entries(&args["model_kwargs"]).any(|(key, _)| key.starts_with("pretrained_cfg"));
    let known_defaults = ArchitectureName::parse(name).as_ref().and_then(resnet_defaults);
    let (defaults, default_size, origin) = match known_defaults.filter(|_| !has_other_defaults) {
        Some((defaults, size)) => (defaults, size, Origin::Recorded(format!("timm's defaults for {name}"))),
        None => (sidecar::timm::DEFAULT, 224, Origin::Assumed),
    };
    let size_key = if args["input_size"].is_null() { "img_size" } else { "input_size" };
    let size = unsupported.follow(Setting::Size, place, values::image_size(&args[size_key]));
    let crop_pct = unsupported.follow(Setting::Crop, place, values::crop_pct(&args["crop_pct"]));
    let filter = unsupported.follow(Setting::Interpolation, place, values::interpolation(&args["interpolation"]));
    let moments = unsupported.follow(Setting::Normalization, place, normalization(args, defaults.normalization));

    let mut transform = RecordedTransform::of(defaults, Some(ImageSize::square(default_size)), &origin);
    overwrite(&mut transform.size, size, place);
    // It validates on the centre, whatever `crop_mode` says.
    overwrite(&mut transform.framing, crop_pct.map(|crop_pct| Framing::Centre { crop_pct }), place);
    overwrite(&mut transform.interpolation, filter, place);
    overwrite(&mut transform.normalization, moments, place);
    transform.recorded_moments = ["mean", "std"].map(|key| values::per_channel(args, key).ok().flatten());
    if let Some(normalization) = transform.normalization.as_mut()
        && origin == Origin::Assumed
        && transform.recorded_moments.contains(&None)
    {
        normalization.origin = Origin::Assumed;
    }
    transform.averages_moments = channels(args) == 1;
    // Of its readers, only this one leaves the decoding to `datasets`.
    transform.exif_transpose = reader(args).0 == "hfids";
    with_averaged_moments(transform)
}

fn overwrite<T>(default: &mut Option<Sourced<T>>, value: Option<T>, place: &str) {
    if let Some(value) = value {
        *default = Some(Sourced::recorded(value, place));
    }
}

fn with_averaged_moments(mut transform: RecordedTransform) -> RecordedTransform {
    if let Some(Sourced { value: Normalization::Fixed { mean, std }, .. }) =
        transform.normalization.as_mut().filter(|_| transform.averages_moments)
    {
        for moments in [mean, std] {
            *moments = [moments.iter().sum::<f32>() / 3.0; 3];
        }
    }
    transform
}

fn channels(args: &Value) -> u64 {
    args["input_size"][0].as_u64().or(args["in_chans"].as_u64()).unwrap_or(3)
}

/// The prefix of `--dataset`, and the rest. Without a prefix, any name stands for a folder.
fn reader(args: &Value) -> (String, String) {
    let name = args["dataset"].as_str().unwrap_or_default().to_lowercase();
    name.split_once('/').map_or_else(Default::default, |(prefix, rest)| (prefix.into(), rest.into()))
}

/// `None` if the images are not in class folders.
fn folder_rule(args: &Value) -> Option<FolderRule> {
    let (prefix, name) = reader(args);
    match prefix.as_str() {
        "torch" => ["folder", "image_folder"].contains(&name.as_str()).then_some(FolderRule::Torchvision),
        "hfds" | "hfids" | "tfds" | "wds" => None,
        _ => Some(FolderRule::Timm),
    }
}

/// The images in a row whose logits `--tta` averages, if it does.
fn averaged_images(args: &Value) -> Option<u64> {
    args["tta"].as_u64().filter(|&count| count > 1)
}

/// Whether its numbers are those of a validation of each image. Without a split they are the training's.
fn validates_each_image(args: &Value) -> bool {
    args["val_split"] != "" && averaged_images(args).is_none()
}

/// The arguments with which it validates in a way that we have not.
fn unsupported_arguments(args: &Value, place: &str) -> Unsupported {
    let mut unsupported = Unsupported::default();
    let mut add = |flag: &str, effect: &str, settings: &[Setting]| {
        unsupported.add(format!("timm's {flag} in {place}, which {effect}"), settings);
    };
    if args["naflex_loader"] == true {
        add("--naflex-loader", "gives each image a size of its own", &[]);
    }
    if let Some(count) = averaged_images(args) {
        add(&format!("--tta {count}"), "averages the logits of neighbouring images", &[Setting::Tta]);
    }
    let (prefix, _) = reader(args);
    let usual_mode = if channels(args) == 3 { "RGB" } else { "L" };
    // torchvision's data sets are not told the mode.
    if let Some(mode) = args["input_img_mode"].as_str().filter(|&mode| mode != usual_mode && prefix != "torch") {
        add(&format!("--input-img-mode {mode}"), "gives the network other channels than red, green and blue", &[]);
    }
    // Everywhere else it only sets the length that the log shows.
    if args["val_num_samples"].is_u64() && prefix == "wds" && args["distributed"] == true {
        add("--val-num-samples", "has each rank cut its shards short or repeat them", &[]);
    }
    unsupported
}

/// The tag that timm takes when a name has none.
fn default_tag(network: &str) -> &'static str {
    match network {
        "resnet18" | "resnet34" | "resnet50" => "a1_in1k",
        "resnet101" | "resnet152" | "resnext50_32x4d" => "a1h_in1k",
        "resnext101_64x4d" => "c1_in1k",
        "resnet26" | "resnet200" | "wide_resnet50_2" => "untrained",
        _ => "tv_in1k",
    }
}

/// What timm 1.0 gives a plain ResNet, where the arguments leave it unset. `None` for another network, or a tag from a later timm.
fn resnet_defaults(name: &ArchitectureName) -> Option<(Preprocessing, usize)> {
    use Interpolation::{Bicubic, Bilinear};

    if !name.is_plain_resnet() {
        return None;
    }
    let recipe = name.tag.unwrap_or(default_tag(name.network)).split('_').next()?;
    let (size, crop_pct, interpolation) = match recipe {
        "a1h" if name.network == "resnet50" => (176, 0.9, Bicubic),
        "a1" | "a1h" | "a2" | "b1k" | "b2k" | "c1" | "c2" | "d" => (224, 0.95, Bicubic),
        "a3" => (160, 0.95, Bicubic),
        "am" | "bt" | "gluon" | "ra" | "racm" | "ram" | "untrained" => (224, 0.875, Bicubic),
        "bamboo" => (224, 1.0, Bicubic),
        "fb" | "tv" => (224, 0.875, Bilinear),
        "ra4" => (224, 0.9, Bicubic),
        "tv2" => (176, 0.875, Bilinear),
        _ => return None,
    };
    let halves = Normalization::Fixed { mean: [0.5; 3], std: [0.5; 3] };
    let normalization = if recipe == "ra4" { halves } else { Normalization::IMAGENET };
    let framing = Framing::Centre { crop_pct };
    Some((Preprocessing { framing, interpolation, normalization, ..Preprocessing::TORCHVISION }, size))
}

/// Puts the `pretrained_cfg` that timm gave the network `name`, once it was built, in the place of what was assumed.
pub fn with_network_defaults(transform: &RecordedTransform, keys: &Value, name: &str) -> Option<RecordedTransform> {
    fn unless_assumed<T: Clone>(part: &Option<Sourced<T>>, default: Option<Sourced<T>>) -> Option<Sourced<T>> {
        let is_assumed = part.as_ref().is_some_and(|part| part.origin == Origin::Assumed);
        default.filter(|_| is_assumed).or(part.clone())
    }
    keys.as_object()?;
    let mut preprocessing = sidecar::timm::preprocessing(keys).ok()?;
    let [mean, std] = transform.recorded_moments;
    preprocessing.normalization = preprocessing.normalization.with_moments(mean, std).ok()?;
    let origin = Origin::Recorded(format!("the defaults for {name}"));
    let defaults = RecordedTransform::of(preprocessing, sidecar::timm::image_size(keys).ok()?, &origin);
    let defaults =
        with_averaged_moments(RecordedTransform { averages_moments: transform.averages_moments, ..defaults });
    Some(RecordedTransform {
        size: unless_assumed(&transform.size, defaults.size),
        framing: unless_assumed(&transform.framing, defaults.framing),
        interpolation: unless_assumed(&transform.interpolation, defaults.interpolation),
        normalization: unless_assumed(&transform.normalization, defaults.normalization),
        ..transform.clone()
    })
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
    let mut recipe = NetworkRecipe::timm(name, options.into_iter().chain(entries(&args["model_kwargs"])))?;
    if let NetworkRecipe::Timm { trained_size, .. } = &mut recipe {
        let size = if args["input_size"].is_null() { &args["img_size"] } else { &args["input_size"] };
        *trained_size = values::image_size(size).ok().flatten().map(ImageSize::sides);
    }
    Some(recipe)
}

/// As timm's `create_scheduler_v2` counts them.
fn planned_epochs(args: &Value) -> Option<f64> {
    let number = |key: &str, default: f64| args[key].as_f64().unwrap_or(default);
    let mut epochs = args["epochs"].as_f64()?;
    let schedule = args["sched"].as_str().unwrap_or_default();
    let has_cycles = ["cosine", "tanh", "poly"].contains(&schedule);
    if has_cycles {
        let cycles = number("lr_cycle_limit", 1.0).max(1.0);
        let growth = number("lr_cycle_mul", 1.0);
        epochs = if growth == 1.0 { epochs * cycles } else { epochs * (growth.powf(cycles) - 1.0) / (growth - 1.0) };
    }
    if has_cycles || ["wsd", "rsqrt"].contains(&schedule) {
        epochs = epochs.floor() + number("cooldown_epochs", 0.0);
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

    fn ignores_stop(&self) -> bool {
        true
    }

    fn layout(&self) -> Layout {
        Layout {
            output_folder: Some("output"),
            first_files: &[ARGS],
            progress_files: &[ARGS, SUMMARY, "tmp.pth.tar"],
            not_weights: &["recovery"],
            ..Layout::default()
        }
    }

    fn checkpoint_names(&self, _extension: &str, _any_format: bool) -> Vec<String> {
        vec![r"checkpoint-(?<epoch0>\d+)\.pth\.tar".into()]
    }

    fn recognises(&self, record: &Value) -> bool {
        record["arch"].is_string() && record["epoch"].is_u64() && record["version"].is_u64()
    }

    fn facts(&self, record: &Value, _path: &str) -> Facts {
        let args = &record["args"];
        let is_counted_from_zero = record["version"].as_u64() >= Some(2);
        let is_top1 = args["eval_metric"] == "top1" && validates_each_image(args);
        let selected_on =
            args["eval_metric"].as_str().map(|name| format!("eval_{name}")).zip(record["metric"].as_f64());
        Facts {
            epoch: record["epoch"].as_f64().map(|epoch| Epoch::Done(epoch + f64::from(is_counted_from_zero))),
            accuracy: record["metric"].as_f64().filter(|_| is_top1).map(|top1| ReportedAccuracy { top1, loss: None }),
            metrics: metrics_among(selected_on.filter(|_| validates_each_image(args))),
            has_incomparable_log: !validates_each_image(args),
            is_self_contained: args["model"].is_string(),
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, Places { run, .. }: Places) -> Result<RunRecord> {
        let logged = read_yaml(run, ARGS);
        // The checkpoint's arguments are surely its own. The file's plan is later, if the run has been resumed.
        let (args, place) = match &record["args"] {
            Value::Null => (&logged, ARGS),
            args => (args, "the checkpoint's args"),
        };
        let text = |key: &str| {
            args[key].as_str().filter(|text| !text.is_empty()).map(|text| Sourced::recorded(text.to_owned(), place))
        };
        let Some(architecture) = text("model") else { return Ok(RunRecord::default()) };
        let folder_rule = folder_rule(args);
        let is_multi_label = args["task"] == "multilabel";
        // With several, each is a class.
        let fields = args["target_key"].as_str().filter(|keys| keys.contains(','));
        let mut unsupported = unsupported_arguments(args, place);
        Ok(RunRecord {
            transform: transform(args, place, &architecture.value, &mut unsupported),
            recipe: recipe(args, &architecture.value).map(|recipe| Sourced::recorded(recipe, place)),
            architecture: Some(architecture).filter(|name| ArchitectureName::parse(&name.value).is_some()),
            data: text("data_dir").or(text("data")).filter(|_| folder_rule.is_some()),
            names_validation_data: true,
            splits: splits(args),
            training_split: args["train_split"].as_str().map(String::from),
            // torchvision's data sets are not given it.
            class_map: text("class_map").map(|path| path.value).filter(|_| reader(args).0 != "torch"),
            folder_rule,
            threshold: is_multi_label.then(|| args["multilabel_threshold"].as_f64().unwrap_or(USUAL_THRESHOLD)),
            classes: fields
                .filter(|_| is_multi_label)
                .map(|keys| keys.split(',').map(|key| key.trim().into()).collect()),
            keeps_spare_outputs: true,
            is_continuation: text("resume").is_some() && Logs::default().numbers(run, SUMMARY, "epoch", 0.0).is_empty(),
            planned_epochs: planned_epochs(&logged).or(planned_epochs(args)),
            save_interval: Some(args["val_interval"].as_f64().unwrap_or(1.0)),
            hyperparameters: Hyperparameters::of_json(args),
            unsupported,
            ..RunRecord::default()
        })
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

    fn logged_accuracy(&self, facts: &Facts, run: &dyn Storage, logs: &mut Logs) -> Option<ReportedAccuracy> {
        let row = self.logged_metrics(facts, run, logs);
        Some(ReportedAccuracy { top1: *row.get("eval_top1")?, loss: row.get("eval_loss").copied() })
    }

    fn logged_metrics(&self, facts: &Facts, run: &dyn Storage, logs: &mut Logs) -> TrainerMetrics {
        let Some(Epoch::Done(epochs)) = facts.epoch.filter(|_| !facts.has_incomparable_log) else {
            return TrainerMetrics::new();
        };
        let numbers = logs.numbers(run, SUMMARY, "epoch", epochs - 1.0);
        let mut rows = numbers.chunk_by(|_, (title, _)| title != "epoch").map(|row| metrics_among(row.iter().cloned()));
        // The checkpoint's own number is surely its own, and a row may be from before a rollback.
        let is_its_row = |row: &TrainerMetrics| {
            facts.metrics.iter().all(|(title, own)| row.get(title).is_none_or(|it| (own - it).abs() < SAME_NUMBER))
        };
        rows.find(is_its_row).unwrap_or_default()
    }

    /// A name on each line, or a pickled table of names and labels.
    fn read_class_map(&self, path: &Path) -> Result<ClassList> {
        let origin = path.display().to_string();
        if path.extension().is_none_or(|extension| extension != "pkl") {
            return ClassList::of_names(text::read(path)?.lines().map(str::trim), origin);
        }
        let table = read_plain_pickle(&std::fs::read(path)?)?;
        let mut names = Vec::new();
        for (name, label) in table.as_object().context("it is not a table")? {
            let label =
                label.as_u64().filter(|&label| label < MAX_CLASSES as u64).context("a label is out of range")? as usize;
            names.resize(names.len().max(label + 1), "");
            ensure!(
                std::mem::replace(&mut names[label], name).is_empty(),
                "it gives several folders the label {label}"
            );
        }
        ClassList::of_names(names, origin)
    }

    fn conventions(&self) -> Conventions {
        Conventions { replaces_files: true, start: StartTrace::File(ARGS), ..Conventions::USUAL }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mean_alone_keeps_the_networks_own_deviation() {
        let by_args = transform(&json!({"mean": [0.25]}), ARGS, "vit_tiny_patch16_224", &mut Unsupported::default());
        let keys = json!({"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]});
        let transform = with_network_defaults(&by_args, &keys, "a ViT").unwrap();
        assert_eq!(transform.normalization.unwrap().value, Normalization::Fixed { mean: [0.25; 3], std: [0.5; 3] });
    }

    #[test]
    fn the_loss_is_that_of_the_checkpoints_own_row() {
        let folder = tempfile::tempdir().unwrap();
        let header = "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr\r\n";
        let summary = format!("{header}0,9,2.5,12.5,50,0.1\r\n{header}0,9,1.5,25.0,50,0.1\r\n");
        std::fs::write(folder.path().join(SUMMARY), summary).unwrap();
        let loss = |metric: &str, value: f64| {
            let facts =
                Timm.facts(&json!({"epoch": 0, "version": 2, "args": {"eval_metric": metric}, "metric": value}), "");
            Timm.logged_accuracy(&facts, &dawnwatch_storage::LocalDisk::new(folder.path()), &mut Logs::default())?.loss
        };
        assert_eq!([loss("top1", 12.5), loss("top5", 50.0), loss("top1", 37.5)], [Some(2.5), Some(1.5), None]);
    }

    #[test]
    fn one_channel_gets_the_average_of_the_networks_own_moments() {
        let by_args = transform(&json!({"in_chans": 1}), ARGS, "vit_tiny_patch16_224", &mut Unsupported::default());
        let keys = json!({"mean": [0.25, 0.5, 0.75], "std": [0.125, 0.125, 0.5]});
        let transform = with_network_defaults(&by_args, &keys, "a ViT").unwrap();
        assert_eq!(transform.normalization.unwrap().value, Normalization::Fixed { mean: [0.5; 3], std: [0.25; 3] });
    }
}

//! PyTorch Lightning. It records its progress exactly, but leaves the data to the user's code, so the preprocessing is
//! known only as far as the hyperparameters have the usual names.

use anyhow::Result;
use dawnwatch_core::config::{Fit, Framing, Normalization, Sourced, WeightSet};
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::sidecar::values;
use dawnwatch_models::checkpoint::{architecture, folder_of};
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::interface::{
    Conventions, Epoch, Facts, Layout, Places, RecordedTransform, ReportedAccuracy, RunRecord, StartTrace, Trainer,
    TrainerMetrics,
};
use super::logs::{Logs, read_yaml};
use super::metrics::{accuracy_among, metrics_among};
use super::unsupported::{Setting, Unsupported};

const HPARAMS: &str = "hparams.yaml";
const METRICS: &str = "metrics.csv";
/// What `LightningCLI` saves.
const CONFIG: &str = "config.yaml";
const HYPERPARAMETERS: &str = "the hyperparameters";
const ARCHITECTURE_KEYS: [&str; 6] = ["arch", "architecture", "model_name", "backbone", "model", "network"];
/// A step's metrics are logged before the step is counted.
const LOG_LAG: u64 = 1;

pub struct Lightning;

/// The hyperparameters: the module's and the data module's, from the checkpoint and then from the logger's file.
struct Groups<'a>([&'a Value; 3]);

impl<'a> Groups<'a> {
    fn of(record: &'a Value, logged: &'a Value) -> Self {
        Self([&record["hyper_parameters"], &record["datamodule_hyper_parameters"], logged])
    }

    /// The user chose the names, so a value that cannot be read means something else.
    fn find<T>(&self, keys: &[&str], read: impl Fn(&'a Value) -> Option<T>) -> Option<Sourced<T>> {
        let mut values = keys.iter().flat_map(|key| self.0.map(|group| &group[key]));
        values.find_map(read).map(|value| Sourced::recorded(value, HYPERPARAMETERS))
    }

    fn text(&self, keys: &[&str]) -> Option<Sourced<String>> {
        self.find(keys, |value| value.as_str().map(String::from))
    }

    fn normalization(&self) -> Option<Sourced<Normalization>> {
        let of_group = |group: &Value| {
            let channels = |name| values::per_channel(group, name).ok().flatten();
            Normalization::checked(channels("mean")?, channels("std")?).ok()
        };
        self.0.into_iter().find_map(of_group).map(|value| Sourced::recorded(value, HYPERPARAMETERS))
    }

    fn transform(&self) -> RecordedTransform {
        let read = |value: &Value| values::image_size(value).ok().flatten();
        let size = self.find(&["val_crop_size", "crop_size", "image_size", "img_size", "input_size"], read);
        let by_resizing = self.find(&["val_resize_size", "resize_size", "resize"], |value| {
            let (resized, size) = read(value).zip(size.as_ref())?;
            let is_pair = value.as_array().is_some_and(|sides| sides.len() > 1);
            let are_square = resized.is_square() && size.value.is_square();
            let fit = if is_pair && !are_square { Fit::Squash } else { Fit::ShorterSide };
            Some(Framing::resize_and_crop(fit, resized, size.value))
        });
        let by_share = self.find(&["crop_pct"], |value| values::crop_pct(value).ok().flatten());
        RecordedTransform {
            size,
            framing: by_resizing.or(by_share.map(|share| share.map(|crop_pct| Framing::Centre { crop_pct }))),
            interpolation: self.find(&["interpolation"], |value| values::interpolation(value).ok().flatten()),
            normalization: self.normalization(),
            may_be_overridden: true,
            ..RecordedTransform::default()
        }
    }
}

/// The states of the callbacks of one class, each with its key, which also holds some of its settings.
fn callbacks<'a>(record: &'a Value, class: &'a str) -> impl Iterator<Item = (&'a String, &'a Value)> {
    record["callbacks"].as_object().into_iter().flatten().filter(move |(key, _)| key.starts_with(class))
}

/// The epochs done, and the optimiser's steps in each if they are known yet.
fn progress(record: &Value) -> Option<(Epoch, Option<f64>)> {
    let fit_loop = &record["loops"]["fit_loop"];
    let epochs = &fit_loop["epoch_progress"]["current"];
    let batches = &fit_loop["epoch_loop.batch_progress"];
    let started = epochs["started"].as_f64()?;
    let in_this_epoch = batches["current"]["processed"].as_f64()?;
    let in_earlier_epochs = batches["total"]["processed"].as_f64()? - in_this_epoch;
    let done = if batches["is_last_batch"] == true {
        started
    } else if started > 1.0 && in_earlier_epochs > 0.0 {
        let batches_per_epoch = in_earlier_epochs / (started - 1.0);
        started - 1.0 + (in_this_epoch / batches_per_epoch).min(1.0)
    } else if epochs["processed"] == epochs["started"] {
        started
    } else {
        return Some((Epoch::Unfinished, None));
    };
    Some((
        Epoch::Done(done),
        record["global_step"].as_f64().map(|steps| steps / done).filter(|steps| steps.is_normal()),
    ))
}

/// A monitoring callback lists each file that it keeps with its score. The run may have been moved since.
fn monitored(record: &Value, path: &str) -> Vec<(String, f64)> {
    callbacks(record, "ModelCheckpoint")
        .filter_map(|(_, state)| {
            let kept = state["best_k_models"].as_object()?;
            let only_ending_in = |end: &str| {
                let end = format!("/{end}");
                let mut found = kept.iter().filter(|(kept, _)| format!("/{}", kept.replace('\\', "/")).ends_with(&end));
                found.next().filter(|_| found.next().is_none())
            };
            // A metric's name with a slash leaves only a rounded value to the file's own name, which others may share.
            let (_, score) = only_ending_in(path).or_else(|| only_ending_in(&path[folder_of(path).len()..]))?;
            Some((state["monitor"].as_str()?.to_owned(), score.as_f64()?))
        })
        .collect()
}

/// Under `save_weights_only` no callback has a say in the file. It then has the raw weights, and no sign of an average.
fn has_only_weights(record: &Value) -> bool {
    record.get("loops").is_some() && record.get("callbacks").is_none()
}

fn configures_averaging(config: &Value) -> bool {
    let callbacks = &config["trainer"]["callbacks"];
    let listed = callbacks.as_array().map_or(std::slice::from_ref(callbacks), Vec::as_slice);
    let mut classes = listed.iter().filter_map(|callback| callback["class_path"].as_str()?.rsplit('.').next());
    classes.any(|class| ["WeightAveraging", "EMAWeightAveraging"].contains(&class))
}

impl Trainer for Lightning {
    fn name(&self) -> &'static str {
        "Lightning"
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    fn layout(&self) -> Layout {
        Layout {
            output_folder: Some("lightning_logs"),
            checkpoints_folder: Some("checkpoints"),
            own_extension: Some(".ckpt"),
            first_files: &[HPARAMS],
            progress_files: &[METRICS],
            ..Layout::default()
        }
    }

    fn checkpoint_names(&self, _extension: &str, _any_format: bool) -> Vec<String> {
        vec![r"[^/]*?epoch=(?<epoch0>\d+)(?:-step=(?<step>\d+))?[^/]*\.ckpt".into()]
    }

    fn recognises(&self, record: &Value) -> bool {
        record["pytorch-lightning_version"].is_string()
    }

    fn facts(&self, record: &Value, path: &str) -> Facts {
        let by_index = record["epoch"].as_f64().map(|index| (Epoch::Done(index + 1.0), None));
        let (epoch, steps_per_epoch) = progress(record).or(by_index).unzip();
        Facts {
            step: record["global_step"].as_u64().map(Step),
            epoch,
            steps_per_epoch: steps_per_epoch.flatten(),
            accuracy: monitored(record, path).chunks(1).find_map(accuracy_among),
            metrics: metrics_among(monitored(record, path)),
            ends_run: callbacks(record, "EarlyStopping").any(|(_, state)| state["stopped_epoch"].as_u64() > Some(0)),
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, Places { run, .. }: Places) -> Result<RunRecord> {
        let logged = if record["hyper_parameters"].is_null() { read_yaml(run, HPARAMS) } else { Value::Null };
        let groups = Groups::of(record, &logged);
        let config = read_yaml(run, CONFIG);
        let configured_epochs = config["trainer"]["max_epochs"].as_f64();
        let epochs = configured_epochs.or(groups.find(&["max_epochs"], Value::as_f64).map(|found| found.value));
        // Stochastic weight averaging adds an epoch, in which it only updates the batch norms.
        let added_epochs = callbacks(record, "StochasticWeightAveraging").count().min(1) as f64;
        let saves_each_epoch =
            callbacks(record, "ModelCheckpoint").any(|(key, _)| key.contains("'every_n_epochs': 1,"));
        let is_plain = |name: &Sourced<String>| {
            architecture::ArchitectureName::parse(&name.value).is_some_and(|name| name.is_plain_resnet())
        };
        let mut unsupported = Unsupported::default();
        if has_only_weights(record) && configures_averaging(&config) {
            let cause = "WeightAveraging in config.yaml: Lightning validates the average, and under save_weights_only \
                         saves only the raw weights";
            unsupported.add(cause, &[Setting::Weights]);
        }
        let mut hyperparameters = Hyperparameters::of_json(&config);
        if config.is_null() {
            groups.0.into_iter().for_each(|group| hyperparameters.add_json(group));
        }
        Ok(RunRecord {
            hyperparameters,
            architecture: groups.text(&ARCHITECTURE_KEYS).filter(is_plain),
            transform: groups.transform(),
            data: groups.text(&["data_dir", "data_path", "data_root"]),
            planned_epochs: epochs.filter(|&epochs| epochs > 0.0).map(|epochs| epochs + added_epochs),
            save_interval: saves_each_epoch.then_some(1.0),
            may_validate_other_weights: has_only_weights(record),
            unsupported,
            ..RunRecord::default()
        })
    }

    fn unsupported_feature(&self, record: &Value) -> Option<String> {
        let groups = Groups::of(record, &Value::Null);
        let found = groups.find(&ARCHITECTURE_KEYS, |name| architecture::unsupported_free_name(name.as_str()?));
        found.map(|found| found.value)
    }

    /// The `WeightAveraging` callback validates the average, and keeps the other weights under this key.
    fn validated_weights(&self, record: &Value) -> Option<WeightSet> {
        record.get("current_model_state").map(|_| WeightSet::Ema)
    }

    fn logged_accuracy(&self, facts: &Facts, run: &dyn Storage, logs: &mut Logs) -> Option<ReportedAccuracy> {
        let step = facts.step?.0.checked_sub(LOG_LAG)?;
        let accuracy = accuracy_among(&logs.numbers(run, METRICS, "step", step as f64));
        if accuracy.or(facts.accuracy).is_none() {
            logs.note_missing_accuracy(run, METRICS);
        }
        accuracy
    }

    fn logged_metrics(&self, facts: &Facts, run: &dyn Storage, logs: &mut Logs) -> TrainerMetrics {
        let step = facts.step.and_then(|step| step.0.checked_sub(LOG_LAG));
        metrics_among(step.into_iter().flat_map(|step| logs.numbers(run, METRICS, "step", step as f64)))
    }

    fn conventions(&self) -> Conventions {
        Conventions {
            event_lag: LOG_LAG,
            logs_accuracy_as_events: true,
            start: StartTrace::File(HPARAMS),
            ..Conventions::USUAL
        }
    }
}

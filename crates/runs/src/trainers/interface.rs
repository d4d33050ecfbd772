//! The questions that each trainer's module answers. Every answer is optional.

use dawnwatch_core::config::{Framing, Interpolation, Normalization, Origin, Preprocessing, Sourced, WeightSet};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::{NetworkRecipe, sidecar};
use dawnwatch_storage::Storage;
use serde_json::Value;

/// A `record` is what a checkpoint holds besides its weights, as JSON.
pub trait Trainer: Sync {
    /// For the log and the report.
    fn name(&self) -> &'static str;

    fn recognises(&self, record: &Value) -> bool;

    /// `file_name` is the checkpoint's, without its folder.
    fn facts(&self, record: &Value, file_name: &str) -> Facts;

    fn describe(&self, _record: &Value, _places: Places) -> Description {
        Description::default()
    }

    /// A way in which the network differs from a ResNet of the same tensors.
    fn unsupported_feature(&self, _record: &Value) -> Option<String> {
        None
    }

    /// Why the record cannot be followed, if it cannot.
    fn check(&self, _record: &Value) -> anyhow::Result<()> {
        Ok(())
    }

    /// The weights that it validates, if the checkpoint has several sets.
    fn validated_weights(&self, _record: &Value) -> Option<WeightSet> {
        None
    }

    /// What its log in the run's folder says of this checkpoint.
    fn logged_accuracy(&self, _facts: &Facts, _run: &dyn Storage) -> Option<Measured> {
        None
    }

    fn habits(&self) -> Habits {
        Habits::default()
    }
}

/// Where a run's records are.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    /// The run's folder.
    pub run: &'a dyn Storage,
    /// That again, or a copy that has only this checkpoint.
    pub files: &'a dyn Storage,
    /// The checkpoint's folder in `files`: empty, or ending in `/`.
    pub folder: &'a str,
}

/// What holds for every run of a trainer.
#[derive(Clone, Copy, Default)]
pub struct Habits {
    /// Whether it gives a name a new file, and never writes into the old one. A hard link then keeps the content.
    pub replaces_files: bool,
    /// How far the step of a checkpoint's TensorBoard events lags behind the checkpoint's own.
    pub event_lag: u64,
    /// Whether its accuracy is among those events.
    pub logs_accuracy_as_events: bool,
    pub start: StartTrace,
}

/// What shows when a run began.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum StartTrace {
    #[default]
    Nothing,
    /// It writes this file before the first step.
    File(&'static str),
    /// It makes the run's folder.
    Folder,
    /// It writes nothing, but runs in the run's folder.
    Process,
}

/// What one checkpoint says of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub step: Option<Step>,
    pub epoch: Option<Epoch>,
    pub steps_per_epoch: Option<f64>,
    pub saved_at: Option<WallTime>,
    /// The size to score it at, where that can change within a run.
    pub image_size: Option<usize>,
    pub measured: Option<Measured>,
    /// The highest top-1 up to this checkpoint, in percent.
    pub best_top1: Option<f64>,
    /// Whether the trainer stops after it.
    pub ends_run: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epoch {
    Done(f64),
    /// An epoch's number, which may be counted from zero or from one.
    Number(u64),
    /// It was saved before an epoch's length was known.
    Unfinished,
}

/// The trainer's own validation of a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Measured {
    /// In percent.
    pub top1: f64,
    pub loss: Option<f64>,
    /// Where it is written.
    pub place: String,
}

/// What a run says of its network, its data and its plan.
#[derive(Clone, Default)]
pub struct Description {
    pub architecture: Option<Sourced<String>>,
    pub recipe: Option<Sourced<NetworkRecipe>>,
    /// Whether the trainer writes a description of its network beside the checkpoints.
    pub is_described: bool,
    /// In label order.
    pub classes: Option<Vec<String>>,
    pub view: RecordedView,
    /// The data folder as the trainer was given it, so perhaps relative to its working directory.
    pub data: Option<Sourced<String>>,
    /// The names of the validation split's folder, in the order in which the trainer tries them.
    pub splits: Vec<String>,
    /// The path of a file that lists the classes, as the trainer was given it.
    pub class_map: Option<Sourced<String>>,
    /// How the trainer labels class folders, if that is known.
    pub folder_rule: Option<FolderRule>,
    /// Whether it leaves the last layer wider than the data needs.
    pub keeps_spare_outputs: bool,
    /// Whether the run goes on from one in another folder, whose time is not known.
    pub is_continuation: bool,
    pub planned_epochs: Option<f64>,
    /// The epochs from one checkpoint to the next.
    pub save_interval: Option<f64>,
}

/// How the trainer prepares a validation image.
#[derive(Clone, Default, PartialEq)]
pub struct RecordedView {
    pub size: Option<Sourced<usize>>,
    pub framing: Option<Sourced<Framing>>,
    pub interpolation: Option<Sourced<Interpolation>>,
    pub normalization: Option<Sourced<Normalization>>,
    /// The mean and the deviation, as far as they are recorded, while the rest of `normalization` is assumed.
    pub recorded_moments: [Option<[f32; 3]>; 2],
    pub exif_transpose: bool,
    pub blue_first: bool,
    /// Whether the user's own code comes between these values and the validation, and may do otherwise.
    pub is_only_likely: bool,
}

impl RecordedView {
    pub fn of(preprocessing: Preprocessing, size: Option<usize>, origin: &Origin) -> Self {
        fn sourced<T>(value: T, origin: &Origin) -> Option<Sourced<T>> {
            Some(Sourced { value, origin: origin.clone() })
        }
        Self {
            size: size.and_then(|size| sourced(size, origin)),
            framing: sourced(preprocessing.framing, origin),
            interpolation: sourced(preprocessing.interpolation, origin),
            normalization: sourced(preprocessing.normalization, origin),
            recorded_moments: [None; 2],
            exif_transpose: preprocessing.exif_transpose,
            blue_first: preprocessing.blue_first,
            is_only_likely: false,
        }
    }
}

impl RecordedView {
    /// Puts timm's `pretrained_cfg` for the network `name` in the place of the defaults that were assumed for it.
    pub fn correct_timm_defaults(&mut self, keys: &Value, name: &str) {
        fn correct<T>(part: &mut Option<Sourced<T>>, default: Option<Sourced<T>>) {
            if part.as_ref().is_some_and(|part| part.origin == Origin::Assumed) && default.is_some() {
                *part = default;
            }
        }
        let Ok(mut preprocessing) = sidecar::timm::preprocessing(keys) else { return };
        let Ok(size) = sidecar::timm::image_size(keys) else { return };
        let [mean, std] = self.recorded_moments;
        let Ok(normalization) = preprocessing.normalization.with_moments(mean, std) else { return };
        preprocessing.normalization = normalization;
        let defaults = Self::of(preprocessing, size, &Origin::Recorded(format!("the defaults for {name}")));
        correct(&mut self.size, defaults.size);
        correct(&mut self.framing, defaults.framing);
        correct(&mut self.interpolation, defaults.interpolation);
        correct(&mut self.normalization, defaults.normalization);
    }
}

//! What each trainer's module tells of it. Every answer is optional.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use dawnwatch_core::config::{
    Framing, ImageSize, Interpolation, Normalization, Origin, Preprocessing, Sourced, WeightSet,
};
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::{ClassList, FolderRule};
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_storage::{Entry, Storage};
use serde_json::Value;

use super::logs::Logs;
use super::unsupported::Unsupported;

/// A `record` is what a checkpoint holds besides its weights, as JSON.
pub trait Trainer: Sync {
    /// For the log and the report.
    fn name(&self) -> &'static str;

    fn layout(&self) -> Layout {
        Layout::default()
    }

    fn conventions(&self) -> Conventions {
        Conventions::USUAL
    }

    /// Whether its training loop is known, and never looks for `STOP`.
    fn ignores_stop(&self) -> bool {
        false
    }

    /// Regular expressions for its checkpoints' paths, with the groups of `--checkpoint_pattern`. With `any_format`
    /// the checkpoints are left to `--eval_command`. `extension` matches those that can be scored.
    fn checkpoint_names(&self, _extension: &str, _any_format: bool) -> Vec<String> {
        Vec::new()
    }

    /// For a trainer that keeps its record elsewhere than in the pickle of its weights.
    fn find_record(&self, _storage: &dyn Storage, _file: &Entry) -> Result<FoundRecord> {
        Ok(FoundRecord::NotItsFile)
    }

    /// Whether it wrote this pickle.
    fn recognises(&self, _record: &Value) -> bool {
        false
    }

    /// `path` is the checkpoint's, within the run.
    fn facts(&self, _record: &Value, _path: &str) -> Facts {
        Facts::default()
    }

    /// Fails if the record cannot be followed.
    fn describe(&self, _record: &Value, _places: Places) -> Result<RunRecord> {
        Ok(RunRecord::default())
    }

    /// A way in which the network differs from a ResNet of the same tensors.
    fn unsupported_feature(&self, _record: &Value) -> Option<String> {
        None
    }

    /// The weights that it validates, if the checkpoint has several sets.
    fn validated_weights(&self, _record: &Value) -> Option<WeightSet> {
        None
    }

    /// What its log in the run's folder says of this checkpoint.
    fn logged_accuracy(&self, _facts: &Facts, _run: &dyn Storage, _logs: &mut Logs) -> Option<ReportedAccuracy> {
        None
    }

    /// All the numbers that this log has for the checkpoint.
    fn logged_metrics(&self, _facts: &Facts, _run: &dyn Storage, _logs: &mut Logs) -> TrainerMetrics {
        TrainerMetrics::new()
    }

    /// Reads the file that [`RunRecord::class_map`] names.
    fn read_class_map(&self, _path: &Path) -> Result<ClassList> {
        bail!("{} has no class maps", self.name())
    }
}

pub enum FoundRecord {
    NotItsFile,
    /// Or damaged.
    Unfinished,
    /// The same, of a record in a file of its own. This names that file, and says what is wrong with it.
    Unusable(String),
    Whole(Value),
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

/// The files and folders that a trainer writes besides its checkpoints.
#[derive(Default)]
pub struct Layout {
    /// The folder that its runs go below by default.
    pub output_folder: Option<&'static str>,
    /// The folder within a run that holds its checkpoints.
    pub checkpoints_folder: Option<&'static str>,
    pub step_folders: Option<StepFolders>,
    /// A file with this extension is a checkpoint, however it is named.
    pub own_extension: Option<&'static str>,
    /// What it writes before its first checkpoint.
    pub first_files: &'static [&'static str],
    /// What shows that it is still at work.
    pub progress_files: &'static [&'static str],
    /// Words in the names of files that look like weights, and are never worth scoring.
    pub not_weights: &'static [&'static str],
}

/// Each checkpoint has a folder, named by its step.
#[derive(Clone, Copy)]
pub struct StepFolders {
    pub prefix: &'static str,
    /// Written with the weights, so it shows that a record is to come.
    pub marker: &'static str,
    /// How long that may take.
    pub record_delay: Duration,
}

/// What holds for every run of a trainer.
#[derive(Clone, Copy)]
pub struct Conventions {
    /// Whether its checkpoints are known by their records. Those then count for more than their names.
    pub signs_its_records: bool,
    /// Whether it gives a name a new file, and never writes into the old one. A hard link then keeps the content.
    pub replaces_files: bool,
    /// How far the step of a checkpoint's TensorBoard events lags behind the checkpoint's own.
    pub event_lag: u64,
    /// Whether its accuracy is among those events.
    pub logs_accuracy_as_events: bool,
    pub start: StartTrace,
    /// If it trains in steps on an endless stream of images: the epoch that its flags give by default.
    pub streamed_epoch: Option<EpochSize>,
}

impl Conventions {
    pub const USUAL: Self = Self {
        signs_its_records: true,
        replaces_files: false,
        event_lag: 0,
        logs_accuracy_as_events: false,
        start: StartTrace::Nothing,
        streamed_epoch: None,
    };
    pub const UNSIGNED: Self = Self { signs_its_records: false, ..Self::USUAL };
}

#[derive(Clone, Copy)]
pub struct EpochSize {
    pub images: u64,
    pub batch: u64,
}

/// What shows when a run began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StartTrace {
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
    pub image_size: Option<ImageSize>,
    pub accuracy: Option<ReportedAccuracy>,
    pub metrics: TrainerMetrics,
    /// Whether the accuracy in the trainer's log is not that of single validation images.
    pub has_incomparable_log: bool,
    /// The highest top-1 up to this checkpoint, in percent.
    pub best_top1: Option<f64>,
    /// Whether the trainer stops after it.
    pub ends_run: bool,
    /// Whether it records its network and its preprocessing itself. JSON files beside it are then someone else's.
    pub is_self_contained: bool,
    /// Why the file that should tell these facts does not, with its name.
    pub unusable_record: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epoch {
    Done(f64),
    /// An epoch's number, which may be counted from zero or from one.
    Number(u64),
    /// It was saved before an epoch's length was known.
    Unfinished,
    /// Nothing in the run tells it.
    Unknown,
}

/// The numbers that a trainer records for a checkpoint, under its own names.
pub type TrainerMetrics = BTreeMap<String, f64>;

/// The trainer's own validation of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReportedAccuracy {
    /// In percent.
    pub top1: f64,
    pub loss: Option<f64>,
}

/// What a run says of its network, its data and its plan.
#[derive(Clone, Default)]
pub struct RunRecord {
    /// If our own trainer wrote it.
    pub run_id: Option<String>,
    pub architecture: Option<Sourced<String>>,
    pub recipe: Option<Sourced<NetworkRecipe>>,
    /// Whether the trainer writes a description of its network beside the checkpoints.
    pub is_described: bool,
    /// The name of its model, if each checkpoint has that pickled and none is described.
    pub pickled_model: Option<Sourced<String>>,
    pub validation_set: Option<ValidationSet>,
    /// If the trainer's logits are stored: the `--eval_name` whose rows they give, which may be empty.
    pub logits_are_for: Option<String>,
    /// In label order.
    pub classes: Option<Vec<String>>,
    /// If it trains with several labels for an image: the probability from which it predicts a class.
    pub threshold: Option<f64>,
    pub transform: RecordedTransform,
    /// The parts of that which our export of the checkpoint had to assume.
    pub assumed: Vec<Topic>,
    /// The data folder as the trainer was given it, so perhaps relative to its working directory.
    pub data: Option<Sourced<String>>,
    /// Whether the trainer validates on all that it finds there, and never divides it itself.
    pub names_validation_data: bool,
    /// The names of the validation split's folder, in the order in which the trainer tries them.
    pub splits: Vec<String>,
    /// The folder beside those that it trains on.
    pub training_split: Option<String>,
    /// The path of a file that lists the classes, as the trainer was given it.
    pub class_map: Option<String>,
    /// How the trainer labels class folders, if that is known.
    pub folder_rule: Option<FolderRule>,
    /// Whether it leaves the last layer wider than the data needs.
    pub keeps_spare_outputs: bool,
    /// Whether the run goes on from one in another folder, whose time is not known.
    pub is_continuation: bool,
    pub planned_epochs: Option<f64>,
    /// The epochs from one checkpoint to the next.
    pub save_interval: Option<f64>,
    /// Whether it may validate weights that are not in the checkpoint's file, without the file showing that.
    pub may_validate_other_weights: bool,
    /// Whether its last checkpoint says so, though the epochs may not be planned.
    pub marks_its_end: bool,
    pub hyperparameters: Hyperparameters,
    pub unsupported: Unsupported,
}

/// How the trainer prepares a validation image. A part that is marked as assumed is only the trainer's usual one.
#[derive(Clone, Default, PartialEq)]
pub struct RecordedTransform {
    pub size: Option<Sourced<ImageSize>>,
    pub framing: Option<Sourced<Framing>>,
    pub interpolation: Option<Sourced<Interpolation>>,
    pub normalization: Option<Sourced<Normalization>>,
    /// The mean and the deviation, as far as they are recorded, while the rest of `normalization` is assumed.
    pub recorded_moments: [Option<[f32; 3]>; 2],
    /// Whether a network with one channel gets the average of the three means, and of the three deviations.
    pub averages_moments: bool,
    pub exif_transpose: bool,
    pub blue_first: bool,
    /// Whether the user's own code comes between these values and the validation, and may do otherwise.
    pub may_be_overridden: bool,
}

impl RecordedTransform {
    pub fn of(preprocessing: Preprocessing, size: Option<ImageSize>, origin: &Origin) -> Self {
        fn sourced<T>(value: T, origin: &Origin) -> Option<Sourced<T>> {
            Some(Sourced { value, origin: origin.clone() })
        }
        Self {
            size: size.and_then(|size| sourced(size, origin)),
            framing: sourced(preprocessing.framing, origin),
            interpolation: sourced(preprocessing.interpolation, origin),
            normalization: sourced(preprocessing.normalization, origin),
            exif_transpose: preprocessing.exif_transpose,
            blue_first: preprocessing.blue_first,
            ..Self::default()
        }
    }

    /// With what `other` has in the place of what this lacks. One that has its own way with images lacks nothing.
    pub fn or(self, other: impl FnOnce() -> Self) -> Self {
        if self.framing.is_some() && self.interpolation.is_some() && self.normalization.is_some() {
            return self;
        }
        let other = other();
        Self {
            size: self.size.or(other.size),
            framing: self.framing.or(other.framing),
            interpolation: self.interpolation.or(other.interpolation),
            normalization: self.normalization.or(other.normalization),
            exif_transpose: self.exif_transpose || other.exif_transpose,
            blue_first: self.blue_first || other.blue_first,
            may_be_overridden: self.may_be_overridden || other.may_be_overridden,
            ..self
        }
    }
}

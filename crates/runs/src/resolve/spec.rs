//! How a run is scored. It is settled once, and never changes.

use dawnwatch_core::config::{
    DataSource, Framing, ImageSize, Interpolation, Normalization, Origin, Preprocessing, Sourced, Tta,
};
use dawnwatch_core::run::basis::{Basis, Statement, Topic};
use dawnwatch_core::run::conditions::{Conditions, DataId, HoursFrom, Method, ScoredBy, SizeRule};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::units::WallTime;

use super::schedule::Schedule;
use crate::evidence::images::DataRequest;
use crate::watch::markers::StartFile;

pub struct RunSpec {
    pub transform: Transform,
    pub tta: Tta,
    /// If its records make the run multi-label: the probability from which a class counts as predicted.
    pub threshold: Option<f64>,
    pub data: DataSpec,
    /// The model's own class names, in label order.
    pub classes: Option<Vec<String>>,
    /// Why `--dtype` cannot be followed, if it cannot.
    pub fp32_because: Option<&'static str>,
    /// The network, the data and the transform in words, each with its origin.
    pub statements: Vec<Statement>,
    pub checks: Checks,
    /// What to try against the trainer's numbers. The first is `transform`, and the rest differ from it more and more.
    pub candidates: Vec<Candidate>,
    /// `None` for one checkpoint.
    pub table: Option<TableSpec>,
    /// Only for another trainer's run.
    pub timeline: Option<Timeline>,
    pub warnings: Vec<String>,
}

/// How a validation image is prepared for the network.
#[derive(Clone, Debug)]
pub struct Transform {
    /// For checkpoints that neither a phase nor they themselves give another.
    pub size: Sourced<ImageSize>,
    pub framing: Sourced<Framing>,
    pub interpolation: Sourced<Interpolation>,
    pub normalization: Sourced<Normalization>,
    pub exif_transpose: bool,
    pub blue_first: bool,
    /// Whether the trainer may have done otherwise than it recorded.
    pub may_be_overridden: bool,
    /// The parts that a flag sets to another value than the run records.
    pub overridden: Vec<Topic>,
    /// Whether only one of `--mean` and `--std` is given, and nothing records the other.
    pub is_half_normalized: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub preprocessing: Preprocessing,
    pub size: ImageSize,
    /// In how many ways it differs from the first.
    pub changes: usize,
}

/// What a score has to pass to be confirmed.
#[derive(Clone, Default)]
pub struct Checks {
    /// While there are any, no score is confirmed.
    pub doubts: Vec<Doubt>,
    /// Whether the scores should equal the trainer's own.
    pub is_comparable: bool,
    /// Whether the preprocessing is known from the trainer's own record, or from its numbers.
    pub is_recorded: bool,
    /// Whether the very tensors are the trainer's.
    pub has_trainers_inputs: bool,
    /// Where the order of the classes is from, if another may be the network's.
    pub label_order: Option<Origin>,
    /// What flags have set against the run's record.
    pub overridden: Vec<Topic>,
    /// What flags have set where the run records nothing.
    pub stated: Vec<Topic>,
}

/// Something that could change a score, and that nothing confirms.
#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    /// With the flags that state what is assumed.
    Assumed(Topic, String),
    /// The cause and the remedy, in sentences.
    Other(String),
}

pub enum DataSpec {
    /// An export needs none.
    Unused,
    /// What `--eval_command` is told.
    ForCommand(Option<DataSource>),
    /// The images that our trainer held out.
    OfOwnRun { run: Box<RunFile>, uses_small_copies: bool },
    /// What entered the trainer's own model. Each checkpoint names its snapshot.
    TrainersSet {
        set: ValidationSet,
        classes: Vec<String>,
        /// Whether the logits are the trainer's too.
        takes_logits: bool,
    },
    Images {
        request: DataRequest,
        /// With the largest size that they are used for.
        small_copies: Option<Box<(DataRequest, ImageSize)>>,
        /// Whether the last layer may be wider than the data needs.
        allows_spare_outputs: bool,
    },
}

/// What each score stores of how it was made, apart from what only the scorer knows.
pub struct TableSpec {
    pub run_id: String,
    pub size_rule: SizeRule,
    pub steps_per_epoch: Option<u64>,
    pub hours_from: Option<HoursFrom>,
    pub ema_weights: bool,
    pub network: Option<String>,
    /// `None` for our own run.
    pub basis: Option<Basis>,
    /// Why new rows cannot stand with the stored ones, where their conditions do not show it.
    pub misfit: Option<&'static str>,
}

/// The epochs and hours of another trainer's run.
#[derive(Clone)]
pub struct Timeline {
    pub schedule: Schedule,
    pub start: Start,
    pub start_file: Option<StartFile>,
    /// Why modification times cannot be used, if they cannot.
    pub untrusted_because: Option<&'static str>,
    /// Whether the directory has held another run.
    pub is_directory_reused: bool,
}

/// What hours count from.
#[derive(Clone)]
pub struct Start {
    pub time: WallTime,
    /// The time in words, with where it came from.
    pub explanation: Sourced<String>,
    /// False if it is only the time of the first checkpoint.
    pub is_known: bool,
}

impl Transform {
    pub fn preprocessing(&self) -> Preprocessing {
        Preprocessing {
            framing: self.framing.value,
            interpolation: self.interpolation.value,
            normalization: self.normalization.value,
            exif_transpose: self.exif_transpose,
            blue_first: self.blue_first,
        }
    }

    pub fn statements(&self) -> [Statement; 4] {
        [
            Statement::new(Topic::Size, self.size.clone().map(|pixels| format!("{pixels} pixels"))),
            Statement::new(Topic::Crop, self.framing.clone()),
            Statement::new(Topic::Interpolation, self.interpolation.clone().map(Interpolation::in_words)),
            Statement::new(Topic::Normalization, self.normalization.clone()),
        ]
    }
}

impl TableSpec {
    pub fn conditions(&self, data: DataId, scored_by: ScoredBy) -> Conditions {
        let method = Method {
            image_size: self.size_rule.clone(),
            scored_by,
            steps_per_epoch: self.steps_per_epoch,
            hours_from: self.hours_from,
            ema_weights: self.ema_weights,
            network: self.network.clone(),
        };
        Conditions { run_id: self.run_id.clone(), data, method: Some(method) }
    }
}

//! What `resolve` is given, and what it may ask for.

use std::cell::RefCell;

use dawnwatch_core::config::{Tta, WeightSet};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_models::checkpoint::NetworkRecipe;

use crate::evidence::images::DataRequest;
use crate::evidence::network::NamedBy;
use crate::evidence::records::Records;
use crate::evidence::stored::{StoredRows, StoredScores};
use crate::evidence::{Evidence, Subject};
use crate::flags::{Flags, Purpose};

#[derive(Debug)]
pub enum Unresolved {
    Needs(Need),
    Refused(anyhow::Error),
}

/// Each is answered by filling one field of the [`Evidence`].
#[derive(Debug, PartialEq)]
pub enum Need {
    FitsResnet,
    Network(NetworkSource),
    Images(DataRequest),
}

/// What turns a checkpoint into a network.
#[derive(Debug, PartialEq)]
pub enum NetworkSource {
    /// It is a ResNet of ours.
    BuiltIn,
    /// The file holds a whole graph.
    Graph,
    Command,
    /// The description that is stored with the scores.
    Stored,
    /// Each checkpoint names a pickle of a model with this name.
    Pickled(String),
    /// None is needed, since the trainer's own logits are stored.
    TrainersLogits,
    /// Python builds it. `overrides` is the network that the run names, if the flag is given in spite of that.
    Recipe {
        recipe: NetworkRecipe,
        named_by: NamedBy,
        overrides: Option<String>,
    },
    /// Python would have to build it, but nothing names it.
    Unnamed,
}

impl From<Need> for Unresolved {
    fn from(need: Need) -> Self {
        Self::Needs(need)
    }
}

impl From<anyhow::Error> for Unresolved {
    fn from(error: anyhow::Error) -> Self {
        Self::Refused(error)
    }
}

pub struct Inputs<'a> {
    pub flags: &'a Flags,
    pub evidence: &'a Evidence,
    pub records: &'a Records,
    pub stored: &'a StoredScores,
    pub warnings: RefCell<Vec<String>>,
}

impl<'a> Inputs<'a> {
    pub fn new(flags: &'a Flags, evidence: &'a Evidence, stored: &'a StoredScores) -> Self {
        Self { flags, evidence, records: &evidence.records, stored, warnings: RefCell::default() }
    }

    pub fn warn(&self, warning: impl Into<String>) {
        self.warnings.borrow_mut().push(warning.into());
    }

    pub fn is_own_run(&self) -> bool {
        matches!(self.evidence.subject, Subject::OwnRun(_))
    }

    /// Our run whose data and recipe are followed.
    pub fn own_run(&self) -> Option<&'a RunFile> {
        let is_followed = self.flags.has_command() || !self.flags.preprocessing.ignore_saved;
        match &self.evidence.subject {
            Subject::OwnRun(run) => Some(run),
            Subject::Checkpoint(run) => run.as_deref().filter(|_| is_followed),
            Subject::OtherRun(_) => None,
        }
    }

    /// The model's own class names, in label order.
    pub fn own_classes(&self) -> Option<&'a [String]> {
        self.records.run.classes.as_deref().or(self.records.sidecar.classes.as_deref())
    }

    /// The rows whose assumptions and matches are taken over. Another evaluation of the run, perhaps on other images,
    /// takes those of the first.
    pub fn precedent(&self) -> Option<&'a StoredRows> {
        let of_default_name = self.stored.of_default_name.as_ref().filter(|rows| rows.basis.is_some());
        self.stored.own.as_ref().filter(|_| !self.flags.rescore).or(of_default_name)
    }

    /// The trainer's own, if that is what is scored.
    pub fn validation_set(&self) -> Option<&'a ValidationSet> {
        let is_as_scored = matches!(self.flags.purpose, Purpose::Scoring | Purpose::Weights);
        let is_left_to_the_run = is_as_scored && self.flags.data.source.is_none();
        self.records.run.validation_set.as_ref().filter(|_| is_left_to_the_run)
    }

    /// Whether the rows come from the logits that `dawnwatch run` saw. Any flag that asks for more scores the weights.
    pub fn takes_trainers_logits(&self) -> bool {
        let flags = self.flags;
        let asks_for_more = flags.tta.unwrap_or_default() != Tta::None
            || flags.has_other_dtype
            || flags.wants_pytorch
            || flags.network.is_some()
            || flags.weight_set == Some(WeightSet::Ema);
        self.records.run.logits_are_for.as_ref() == Some(&flags.eval_name)
            && self.evidence.directory().is_some()
            && self.validation_set().is_some()
            && !asks_for_more
    }

    /// The weights that the trainer validates, if we choose between several sets.
    pub fn validated_weights(&self) -> Option<WeightSet> {
        self.records.validated_weights.filter(|_| !self.flags.has_command())
    }

    pub fn scores_the_validated_weights(&self) -> bool {
        self.flags.weight_set.is_none_or(|set| set == self.validated_weights().unwrap_or(WeightSet::Raw))
    }
}

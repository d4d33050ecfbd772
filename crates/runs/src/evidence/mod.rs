//! Reading what a run says, into plain values. A reader may rank its own files, but only `resolve` ranks the readers.

pub mod clock;
pub mod images;
pub mod network;
pub mod records;
pub mod stored;

use std::collections::BTreeMap;

use dawnwatch_core::config::{ImageSize, Preprocessing};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::Step;

use crate::watch::discovery::CheckpointFile;
use crate::watch::numbering::NumberedFile;
use clock::ClockEvidence;
use images::ImageFacts;
use network::{NetworkFacts, StoredNetwork};
use records::Records;

pub struct Evidence {
    pub subject: Subject,
    pub records: Records,
    /// The description of a network that is stored with the scores.
    pub stored_network: Option<StoredNetwork>,

    // The rest is costly, so each is `None` until `resolve` has asked for it.
    /// Whether the tensors are those of a ResNet that we run ourselves.
    pub fits_resnet: Option<bool>,
    pub network: Option<NetworkFacts>,
    pub images: Option<ImageFacts>,
    /// What trying a spec's candidates has found so far.
    pub matched: Option<Match>,
}

/// The candidate that is likeliest to be the trainer's, of those that its numbers have not ruled out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match {
    pub preprocessing: Preprocessing,
    pub size: ImageSize,
    /// Whether chance cannot explain it.
    pub is_sure: bool,
}

/// What is to be scored.
pub enum Subject {
    OwnRun(Box<RunFile>),
    OtherRun(Box<Directory>),
    /// `--checkpoint`, with our run that it is from if that is at hand.
    Checkpoint(Option<Box<RunFile>>),
}

/// Another trainer's directory.
pub struct Directory {
    /// Scores store it.
    pub run_id: String,
    /// What the first look found.
    pub files: Vec<CheckpointFile>,
    /// Those that are the run's, with any that are held.
    pub checkpoints: BTreeMap<Step, NumberedFile>,
    /// The first of those that is whole, or else the first, and its path.
    pub first: (NumberedFile, String),
    pub clock: ClockEvidence,
}

impl Evidence {
    pub fn new(subject: Subject, records: Records) -> Self {
        Self { subject, records, stored_network: None, fits_resnet: None, network: None, images: None, matched: None }
    }

    pub fn directory(&self) -> Option<&Directory> {
        match &self.subject {
            Subject::OtherRun(directory) => Some(directory),
            Subject::OwnRun(_) | Subject::Checkpoint(_) => None,
        }
    }
}

//! Builds what `resolve` is given, one source at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use dawnwatch_core::config::{DataSource, FloatType, Framing, ImageSize, Preprocessing};
use dawnwatch_core::run::conditions::{DataId, ScoredBy};
use dawnwatch_core::units::Step;
use dawnwatch_data::Format;
use dawnwatch_models::checkpoint::Kind;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_storage::{Entry, LocalDisk};
use serde_json::{Value, json};

use crate::checkpoint_names::CheckpointNames;
use crate::evidence::clock::ClockEvidence;
use crate::evidence::images::{ImageFacts, ImageSizes};
use crate::evidence::network::NetworkFacts;
use crate::evidence::records::Records;
use crate::evidence::stored::StoredRows;
use crate::evidence::{Directory, Match};
use crate::flags::DataSettings;
use crate::record::Record;
use crate::resolve::schedule::Schedule;
use crate::resolve::*;
use crate::trainers::interface::{Facts, Places, RecordedTransform};
use crate::trainers::tensorflow_tpu::TensorflowTpu;
use crate::watch::discovery::{CheckpointFile, State};

/// When the first checkpoint is saved, in seconds from 1970. The others follow each minute.
pub const FIRST_SAVE: u64 = 36_000;

/// All that `resolve` is given.
pub struct Case {
    pub flags: Flags,
    pub evidence: Evidence,
    pub stored: StoredScores,
    pub files: Vec<CheckpointFile>,
    pub clock: ClockEvidence,
}

pub fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

pub fn centre(crop_pct: f64) -> Preprocessing {
    Preprocessing { framing: Framing::Centre { crop_pct }, ..Preprocessing::TORCHVISION }
}

impl Case {
    /// A loop that records nothing, on photographs in `--data_dir`.
    pub fn new() -> Self {
        let data = DataSettings { source: Some(DataSource::Path("photos".into())), ..DataSettings::default() };
        let flags = Flags { data, ..Flags::default() };
        let records = Records {
            path: "run/first".into(),
            kind: Kind::Tensors,
            trainer: Record::EMPTY.trainer,
            run: Default::default(),
            sidecar: Sidecar::default(),
            own_size: None,
            validated_weights: None,
            accuracy: None,
            metrics: Default::default(),
        };
        let images = ImageFacts {
            source: dawnwatch_core::config::DataSource::Synthetic,
            description: "the photos".into(),
            format: Format::Folders,
            classes: names(&["cat", "dog"]),
            class_map: None,
            has_training_part: false,
            is_called_validation: true,
            ambiguity: None,
            sizes: ImageSizes::default(),
        };
        let evidence = Evidence {
            fits_resnet: Some(true),
            network: Some(NetworkFacts::default()),
            images: Some(images),
            ..Evidence::new(Subject::Checkpoint(None), records)
        };
        let mut case =
            Self { flags, evidence, stored: Default::default(), files: Vec::new(), clock: Default::default() };
        case.has_files(&["epoch_1.pt", "epoch_2.pt"]);
        case
    }

    pub fn has_files(&mut self, paths: &[&str]) {
        let file = |(index, path): (usize, &&str)| CheckpointFile {
            entry: Entry {
                name: path.to_string(),
                is_folder: false,
                size: 1000,
                modified: UNIX_EPOCH + Duration::from_secs(FIRST_SAVE + 60 * index as u64),
                version: index as u64,
            },
            parts: Vec::new(),
            name: CheckpointNames::usual(false).recognise(path).unwrap(),
            is_fresh: false,
            state: State::Whole,
            trainer: self.evidence.records.trainer,
            facts: Facts::default(),
        };
        self.files = paths.iter().enumerate().map(file).collect();
    }

    /// The trainer is the one that knows this pickle.
    pub fn has_pickle(&mut self, content: Value) {
        self.has_record(Record::of_pickle(content));
    }

    pub fn has_record(&mut self, Record { trainer, content }: Record) {
        let empty = &LocalDisk::new(PathBuf::from("no such folder"));
        let records = &mut self.evidence.records;
        records.trainer = trainer;
        records.run = trainer.describe(&content, Places { run: empty, files: empty, folder: "" }).unwrap();
        records.validated_weights = trainer.validated_weights(&content);
    }

    pub fn is_timm(&mut self, args: Value) {
        self.has_pickle(json!({"arch": "net", "epoch": 0, "version": 2, "args": args}));
    }

    pub fn is_tpu_script(&mut self) {
        self.has_record(Record { trainer: &TensorflowTpu, content: Value::Null });
        self.evidence.records.kind = Kind::TensorFlow;
        self.has_files(&["model.ckpt-1251.index"]);
    }

    pub fn is_native(&mut self) {
        self.evidence.records.run.run_id = Some("ours".into());
        self.evidence.records.run.transform =
            RecordedTransform::of(centre(0.6), None, &Origin::Recorded("ours".into()));
    }

    pub fn matches(&mut self, crop_pct: f64, is_sure: bool) {
        self.evidence.matched = Some(Match { preprocessing: centre(crop_pct), size: ImageSize::square(224), is_sure });
    }

    pub fn images(&mut self) -> &mut ImageFacts {
        self.evidence.images.as_mut().unwrap()
    }

    pub fn network(&mut self) -> &mut NetworkFacts {
        self.evidence.network.as_mut().unwrap()
    }

    /// Stores a row as the run would be scored now.
    pub fn store_rows(&mut self) -> &mut StoredRows {
        let spec = self.spec();
        let table = spec.table.unwrap();
        let scored_by =
            ScoredBy::BuiltIn { preprocessing: spec.transform.preprocessing(), tta: spec.tta, dtype: FloatType::Fp32 };
        self.evidence.matched = None;
        self.stored.own.insert(StoredRows {
            steps: [Step(1)].into(),
            epochs_without_basis: BTreeMap::new(),
            begins_at_zero_hours: false,
            conditions: table.conditions(
                DataId::Images { fingerprint: String::new(), small_copies: None, checksum: None },
                scored_by,
            ),
            basis: table.basis,
            step: Step(1),
            epoch: 1.0,
            image_size: spec.transform.size.value,
            started_at: Some(spec.timeline.unwrap().start.time),
            timed_version: None,
            outputs: 2,
            problem: Default::default(),
        })
    }

    pub fn resolve(&mut self) -> Result<RunSpec, Unresolved> {
        if !self.files.is_empty() {
            let numbering = Schedule::resolve(&self.flags, &self.files, &self.stored)?.numbering;
            let checkpoints = numbering.number(&self.files).checkpoints;
            let first = (checkpoints.values().next().unwrap().clone(), "run/first".to_owned());
            let (files, clock) = (self.files.clone(), self.clock);
            let directory = Directory { run_id: "without START".into(), files, checkpoints, first, clock };
            self.evidence.subject = Subject::OtherRun(Box::new(directory));
        }
        resolve(&self.flags, &self.evidence, &self.stored)
    }

    pub fn spec(&mut self) -> RunSpec {
        self.resolve().unwrap()
    }

    /// What `look` makes of the answer, or else what is needed or refused.
    pub fn answer(&mut self, look: impl Fn(RunSpec) -> String) -> String {
        match self.resolve() {
            Ok(spec) => look(spec),
            Err(Unresolved::Needs(Need::Network(NetworkSource::Recipe { recipe, named_by, overrides }))) => {
                format!("build {recipe} for {named_by:?}, over {overrides:?}")
            }
            Err(Unresolved::Needs(need)) => format!("{need:?}"),
            Err(Unresolved::Refused(error)) => format!("refused: {error:#}"),
        }
    }
}

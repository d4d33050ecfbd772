//! Opening a checkpoint. Our runs, other trainers' runs, `--checkpoint` and the exports all come through a [`Loader`].

use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use dawnwatch_core::config::{ImageSize, WeightSet};
use dawnwatch_core::run::JsonError;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::run::watched::{LOGITS_SUFFIX, RECORD_SUFFIX};
use dawnwatch_formats::tflite::Graph;
use dawnwatch_graph::tflite;
use dawnwatch_models::checkpoint::binding::BoundWeights;
use dawnwatch_models::checkpoint::logits::TrainerLogits;
use dawnwatch_models::checkpoint::native::Metadata;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::{self, StoredNetwork};
use dawnwatch_models::checkpoint::{FormatError, Kind, Location, MAX_BYTES};
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_runs::record::notes;
use dawnwatch_runs::trainers::python_run::OwnRecord;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::Xxh3;

use super::engines::described::{DescribedNetwork, OwnNetworks};
use super::engines::{Model, Onnx};

const HASH_CHUNK_BYTES: u64 = 8 << 20;
const MAX_FOLDER_DEPTH: usize = 8;

#[derive(Clone)]
pub struct Loader {
    pub expected: Expected,
    /// `--weights`.
    pub weight_set: Option<WeightSet>,
}

/// What a file is expected to hold.
#[derive(Clone)]
pub enum Expected {
    /// Our trainer's format. Anything else is damage.
    Native,
    /// Any format that we read.
    AnyFormat,
    /// The tensors of this network.
    Described(Arc<OwnNetworks>),
    /// The logits that the trainer computed, which lie beside it. Its tensors are of these networks, if Python is at hand.
    TrainersLogits(Option<Arc<OwnNetworks>>),
    /// Something that only `--eval_command` has to understand. It may be a folder.
    LeftToCommand,
}

pub struct Checkpoint {
    /// Its path or address.
    pub path: String,
    pub model: Model,
    /// Tells these weights from any others.
    pub hash: String,
    /// `None` where the file does not tell.
    pub weight_set: Option<WeightSet>,
    /// If our trainer wrote it.
    pub native: Option<Metadata>,
    /// If it names the trainer's own.
    pub validation_set: Option<ValidationSet>,
}

impl Checkpoint {
    /// The size that it was trained at, or the only one that it takes.
    pub fn own_image_size(&self) -> Option<ImageSize> {
        self.native.as_ref().map(|saved| saved.image_size).or(self.model.fixed_image_size())
    }
}

impl Loader {
    /// `sidecar` is the configuration that was found beside it.
    pub fn load(&self, storage: &dyn Storage, name: &str, sidecar: &Sidecar) -> Result<Checkpoint, CheckpointError> {
        let wanted = self.weight_set;
        let of = |model, hash, weight_set, native| Checkpoint {
            path: storage.locate(name),
            model,
            hash,
            weight_set,
            native,
            validation_set: None,
        };
        let of_resnet = |StoredNetwork { model: spec, weights, weight_set, hash, native }| {
            of(Model::Network { weights, spec }, hash, Some(weight_set), native)
        };
        Ok(match &self.expected {
            Expected::Native => of_resnet(weights::read_native(storage, name, wanted)?),
            Expected::AnyFormat if Kind::of(name).is_graph() => {
                let (model, hash) = read_graph(storage, name, wanted)?;
                of(model, hash, None, None)
            }
            Expected::AnyFormat => of_resnet(weights::read(storage, name, wanted, sidecar, notes)?),
            Expected::TrainersLogits(_) => {
                let own = record_beside(storage, name)?.ok_or(CheckpointError::Gone)?;
                let [record, logits] = [RECORD_SUFFIX, LOGITS_SUFFIX]
                    .map(|end| weights::read_file(storage, &format!("{name}{end}"), MAX_BYTES));
                let (record, logits) = (record?, logits?);
                let (model, hash) =
                    (Model::Validated(TrainerLogits::read(&logits)?), weights::hash_all([&record, &logits]));
                Checkpoint { validation_set: own.validation_set, ..of(model, hash, None, None) }
            }
            Expected::Described(networks) => {
                let beside = record_beside(storage, name)?;
                // Where the weights could not be saved, their file is empty.
                if let Some(cause) = beside.as_ref().and_then(|own| own.unscorable.clone()) {
                    return Err(CheckpointError::Unsuitable(cause));
                }
                let files = TensorFiles::read(storage, name)?;
                let own = beside.unwrap_or_else(|| OwnRecord::of(&files));
                let network = networks.of_checkpoint(&own)?;
                let (weights, hash) = bind_described(&files, sidecar, &network, wanted)?;
                let (weight_set, model) = (weights.weight_set, Model::Described { network, weights });
                Checkpoint { validation_set: own.validation_set, ..of(model, hash, Some(weight_set), None) }
            }
            Expected::LeftToCommand => of(Model::LeftToCommand, hash_files(storage, name)?, None, None),
        })
    }

    /// As [`Self::load`] and with the same hash, but with the weights in place of the trainer's logits.
    pub fn load_weights(
        &self,
        storage: &dyn Storage,
        name: &str,
        sidecar: &Sidecar,
    ) -> Result<Checkpoint, CheckpointError> {
        let checkpoint = self.load(storage, name, sidecar)?;
        let Expected::TrainersLogits(Some(networks)) = &self.expected else { return Ok(checkpoint) };
        let of_weights = Self { expected: Expected::Described(networks.clone()), weight_set: None };
        Ok(Checkpoint { hash: checkpoint.hash, ..of_weights.load(storage, name, sidecar)? })
    }
}

fn record_beside(storage: &dyn Storage, name: &str) -> Result<Option<OwnRecord>, CheckpointError> {
    OwnRecord::beside(storage, name).map_err(|error| match error.is::<JsonError>() {
        true => CheckpointError::Damaged(format!("its record, {name}{RECORD_SUFFIX}, is unusable: {error}")),
        false => CheckpointError::StorageFailed(error),
    })
}

/// For where there is no later attempt, so that every reason is final.
pub fn final_error(path: &str, error: CheckpointError) -> anyhow::Error {
    match error {
        CheckpointError::Damaged(cause)
        | CheckpointError::Unsuitable(cause)
        | CheckpointError::UnsuitableAlone(cause)
        | CheckpointError::CommandFailed(cause) => {
            anyhow!("cannot use {path}: {cause}")
        }
        CheckpointError::StorageFailed(error) | CheckpointError::Fatal(error) => error,
        CheckpointError::Gone | CheckpointError::ConfigPending => anyhow!("{path} is no longer there"),
    }
}

/// The weights of a network that Python has built, and their hash.
fn bind_described(
    files: &TensorFiles,
    sidecar: &Sidecar,
    network: &DescribedNetwork,
    wanted: Option<WeightSet>,
) -> Result<(BoundWeights, String), CheckpointError> {
    let misfit = |cause| CheckpointError::Unsuitable(format!("{cause}. It is read as {}", network.description.name));
    let wanted = wanted.or(notes(files).validated_weights);
    let tensors = files.tensors()?;
    network.slots().check_observers(&tensors).map_err(CheckpointError::UnsuitableAlone)?;
    let Some(folder) = &sidecar.base_model else {
        return Ok((network.slots().bind(&tensors, wanted).map_err(misfit)?, files.hash()));
    };
    let unusable = |error: &dyn Display| {
        CheckpointError::Unsuitable(format!("cannot use its base model in {}: {error}", folder.display()))
    };
    let base = Location::find(folder).map_err(|error| unusable(&error))?;
    let base_files = TensorFiles::read(&*base.storage, &base.name).map_err(|error| unusable(&error))?;
    let base_tensors = base_files.tensors().map_err(|error| unusable(&error))?;
    let tensors = network.slots().with_base(tensors, base_tensors).map_err(misfit)?;
    let hash = weights::hash_all(files.files.iter().chain(&base_files.files));
    Ok((network.slots().bind(&tensors, wanted).map_err(misfit)?, hash))
}

/// An ONNX or TFLite file, and its hash.
fn read_graph(
    storage: &dyn Storage,
    name: &str,
    weight_set: Option<WeightSet>,
) -> Result<(Model, String), CheckpointError> {
    if weight_set == Some(WeightSet::Ema) {
        return Err(CheckpointError::Unsuitable("it has one set of weights; leave out --weights".into()));
    }
    if Kind::of(name) == Kind::Onnx {
        let (onnx, hash) = Onnx::read(storage, name)?;
        return Ok((Model::Onnx(Box::new(onnx)), hash));
    }
    let bytes = weights::read_file(storage, name, MAX_BYTES)?;
    match Graph::read(&bytes).and_then(|graph| Ok(tflite::import(&graph)?)) {
        Ok(imported) => Ok((Model::Tflite(Box::new(imported)), weights::hash(&bytes))),
        Err(error) => Err(error.downcast().unwrap_or_else(|error| FormatError::Damaged(format!("{error:#}"))).into()),
    }
}

/// Hashes a file or a folder, together with ONNX's external data beside it.
fn hash_files(storage: &dyn Storage, name: &str) -> Result<String, CheckpointError> {
    if storage.stat(name).map_err(CheckpointError::StorageFailed)?.is_none() {
        return Err(CheckpointError::Gone);
    }
    let mut hash = Xxh3::new();
    for suffix in ["", ".data", "_data"] {
        add_to_hash(storage, &format!("{name}{suffix}"), 0, &mut hash).map_err(CheckpointError::StorageFailed)?;
    }
    Ok(format!("{:016x}", hash.digest()))
}

fn add_to_hash(storage: &dyn Storage, name: &str, depth: usize, hash: &mut Xxh3) -> Result<()> {
    if depth > MAX_FOLDER_DEPTH {
        return Ok(());
    }
    let Some(entry) = storage.stat(name)? else { return Ok(()) };
    if entry.is_folder {
        let mut names: Vec<_> = storage.list(name)?.unwrap_or_default().into_iter().map(|inner| inner.name).collect();
        names.sort_unstable();
        for inner in names {
            add_to_hash(storage, &format!("{name}/{inner}"), depth + 1, hash)?;
        }
    } else {
        for offset in (0..entry.size).step_by(HASH_CHUNK_BYTES as usize) {
            hash.update(&storage.read_range(name, offset, HASH_CHUNK_BYTES)?.unwrap_or_default());
        }
    }
    Ok(())
}

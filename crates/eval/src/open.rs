//! Opening a checkpoint. Our runs, other trainers' runs, `--checkpoint` and the exports all come through [`open`].

use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::WeightSet;
use dawnwatch_formats::tflite::Graph;
use dawnwatch_graph::tflite;
use dawnwatch_models::checkpoint::native::Metadata;
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::{self, StoredNetwork};
use dawnwatch_models::checkpoint::{FormatError, Kind, MAX_BYTES};
use dawnwatch_runs::trainers;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::Xxh3;

use super::engines::described::DescribedNetwork;
use super::engines::{Model, Onnx};
use super::error::CheckpointError;

/// The size that torchvision and TensorFlow score at.
pub const USUAL_IMAGE_SIZE: usize = 224;

const HASH_CHUNK_BYTES: u64 = 8 << 20;
const MAX_FOLDER_DEPTH: usize = 8;

/// What a file is expected to hold.
#[derive(Clone, Copy)]
pub enum Expected<'a> {
    /// Our trainer's format. Anything else is damage.
    Native,
    /// Any format that we read, with the configuration that was found beside it.
    AnyFormat(&'a Sidecar),
    /// The tensors of this network.
    Described(&'a Arc<DescribedNetwork>),
    /// Something that only `--eval_command` has to understand. It may be a folder.
    Opaque,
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
}

impl Checkpoint {
    /// The size that it was trained at, or the only one that it takes.
    pub fn own_image_size(&self) -> Option<usize> {
        self.native.as_ref().map(|saved| saved.image_size).or(self.model.fixed_image_size())
    }
}

pub fn open(
    storage: &dyn Storage,
    name: &str,
    expected: Expected,
    weight_set: Option<WeightSet>,
) -> Result<Checkpoint, CheckpointError> {
    let path = storage.locate(name);
    let network = match expected {
        Expected::Native => weights::read_native(storage, name, weight_set)?,
        Expected::AnyFormat(sidecar) if !Kind::of(name).is_graph() => {
            weights::read(storage, name, weight_set, sidecar, trainers::notes)?
        }
        Expected::AnyFormat(_) => {
            let (model, hash) = read_graph(storage, name, weight_set)?;
            return Ok(Checkpoint { path, model, hash, weight_set: None, native: None });
        }
        Expected::Described(network) => {
            let files = TensorFiles::read(storage, name)?;
            let bound =
                network.slots().bind(&files.tensors()?, weight_set.or(trainers::notes(&files).validated_weights));
            let misfit =
                |cause| CheckpointError::Unsuitable(format!("{cause}. It is read as {}", network.description.name));
            let bound = bound.map_err(misfit)?;
            let model = Model::Described { network: network.clone(), weights: bound.values };
            return Ok(Checkpoint {
                path,
                model,
                hash: files.hash(),
                weight_set: Some(bound.weight_set),
                native: None,
            });
        }
        Expected::Opaque => {
            let hash = hash_files(storage, name)?;
            return Ok(Checkpoint { path, model: Model::Opaque, hash, weight_set: None, native: None });
        }
    };
    let StoredNetwork { model: spec, weights, weight_set, hash, native } = network;
    Ok(Checkpoint { path, model: Model::Network { weights, spec }, hash, weight_set: Some(weight_set), native })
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

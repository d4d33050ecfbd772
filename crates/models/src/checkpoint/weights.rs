//! Reading any supported checkpoint into a network's weights.

use dawnwatch_core::config::{MAX_CLASSES, ModelSpec, WeightSet};
use dawnwatch_formats::tensorflow::bundle::{self, Index};
use dawnwatch_formats::{FormatError, StoredTensor, StoredTensors};
use dawnwatch_storage::Storage;
use rayon::prelude::*;

use super::files::MAX_BYTES;
pub use super::files::{ReadError, hash, hash_all, read_file, read_parts};
use super::kind::Kind;
use super::naming::prefixes::all_without_parallel;
use super::naming::{self, OTHER_NETWORKS, RecognisedNetwork, missing};
use super::native::{self, Metadata, NativeError};
use super::sidecar::Sidecar;
use super::tensors::TensorFiles;
use super::widening::Widening;
use crate::builtin::{Architecture, HostTensor, NamedTensors, Weights};

pub struct StoredNetwork {
    pub model: ModelSpec,
    pub weights: Weights,
    pub weight_set: WeightSet,
    /// Tells these weights from any others.
    pub hash: String,
    /// If our trainer wrote it.
    pub native: Option<Metadata>,
}

/// What the trainer wrote beside the tensors that bears on reading them.
pub struct TrainerNotes {
    /// The weights that it validates, if the checkpoint has several sets.
    pub validated_weights: Option<WeightSet>,
    /// A way in which the network differs from a ResNet of the same tensors.
    pub unsupported_feature: Option<String>,
}

/// `wanted` is `--weights`. Without it, the weights that the trainer validated are taken.
pub fn read(
    storage: &dyn Storage,
    name: &str,
    wanted: Option<WeightSet>,
    sidecar: &Sidecar,
    read_notes: fn(&TensorFiles) -> TrainerNotes,
) -> Result<StoredNetwork, ReadError> {
    if Kind::of(name) == Kind::TensorFlow {
        return read_bundle(storage, name, wanted);
    }
    let files = TensorFiles::read(storage, name)?;
    if let Some(bytes) = files.files.iter().find(|bytes| native::is_native(bytes)) {
        return decode_native(bytes, wanted);
    }
    let stored = files.tensors()?;
    let notes = read_notes(&files);
    let wanted = wanted.or(notes.validated_weights);
    let recognise = |tensors: &StoredTensors| {
        let shapes = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape.clone())).collect();
        naming::pytorch::recognise(&shapes, wanted, sidecar.strides)
    };
    let (network, mut tensors) = match recognise(&stored) {
        Ok(network) => (network, stored),
        Err(cause) => all_without_parallel(&stored)
            .and_then(|renamed| Some((recognise(&renamed).ok()?, renamed)))
            .ok_or(FormatError::Unsuitable(cause))?,
    };
    let by_config = sidecar.unsupported_feature.as_ref().map(|feature| format!("its config.json asks for {feature}"));
    if let Some(cause) = by_config.or(notes.unsupported_feature.map(|feature| format!("it was trained with {feature}")))
    {
        let cause = format!("{cause}, so it is not a plain ResNet. {OTHER_NETWORKS}");
        return Err(FormatError::Unsuitable(cause).into());
    }
    assemble(network, files.hash(), files.bytes(), |name| Ok(tensors.remove(name)))
}

/// As [`read`], but anything other than our trainer's format counts as damaged.
pub fn read_native(storage: &dyn Storage, name: &str, wanted: Option<WeightSet>) -> Result<StoredNetwork, ReadError> {
    decode_native(&read_file(storage, name, MAX_BYTES)?, wanted)
}

fn decode_native(bytes: &[u8], wanted: Option<WeightSet>) -> Result<StoredNetwork, ReadError> {
    let (tensors, metadata) = native::decode(bytes).map_err(|error| match error {
        NativeError::Newer(_) => FormatError::Unsuitable(error.to_string()),
        _ => FormatError::damaged(error),
    })?;
    if wanted == Some(WeightSet::Ema) {
        return Err(FormatError::Unsuitable(naming::no_such_weights(WeightSet::Ema)).into());
    }
    let weights = Weights::from_named(metadata.architecture(), tensors).map_err(FormatError::damaged)?;
    Ok(StoredNetwork {
        model: metadata.model.clone(),
        weights,
        weight_set: WeightSet::Raw,
        hash: hash(bytes),
        native: Some(metadata),
    })
}

/// Reads only the network's own variables: the optimiser's are as large again.
fn read_bundle(storage: &dyn Storage, name: &str, wanted: Option<WeightSet>) -> Result<StoredNetwork, ReadError> {
    let bytes = read_file(storage, name, bundle::MAX_INDEX_BYTES)?;
    let index = Index::parse(&bytes)?;
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let shapes = index.variables.iter().map(|(name, variable)| (name.clone(), variable.shape())).collect();
    let network = naming::tensorflow::recognise(&shapes, wanted).map_err(FormatError::Unsuitable)?;
    // The index holds every variable's checksum, so it stands for the weights.
    assemble(network, hash(&bytes), MAX_BYTES, |name| {
        let Some(variable) = index.variables.get(name) else { return Ok(None) };
        let shard = format!("{stem}{}", index.shard_suffix(variable.shard));
        // No element is wider than eight bytes, so a damaged size cannot make this read more.
        let widest = variable.shape().iter().fold(8u64, |bytes, &extent| bytes.saturating_mul(extent as u64));
        let data = storage.read_range(&shard, variable.offset, variable.size.min(widest).min(MAX_BYTES))?;
        let tensor = variable.tensor(name, data.ok_or_else(|| FormatError::Damaged(format!("{shard} is missing")))?)?;
        // Each permutation applies only to tensors of its rank: kernels, and the classifier's matrix.
        Ok(Some(tensor.permuted(&[3, 2, 0, 1]).permuted(&[1, 0])))
    })
}

/// `fetch` gives a tensor by the file's name for it, with PyTorch's order of axes.
fn assemble<'a>(
    network: RecognisedNetwork,
    hash: String,
    file_bytes: u64,
    mut fetch: impl FnMut(&str) -> Result<Option<StoredTensor<'a>>, ReadError>,
) -> Result<StoredNetwork, ReadError> {
    let RecognisedNetwork { layout, classes, weight_set, units, classifier } = network;
    let unsuitable = |cause: String| ReadError::from(FormatError::Unsuitable(cause));
    if !(1..=MAX_CLASSES).contains(&classes) {
        return Err(unsuitable(format!(
            "the tensor {} has {classes} classes; the limit is {MAX_CLASSES}",
            classifier[1]
        )));
    }
    let model = ModelSpec::of(layout);
    let has_one_logit = classes == 1;
    let architecture = Architecture::of(&model, if has_one_logit { 2 } else { classes });
    let parameters = units.iter().flat_map(|unit| &unit[..3]);
    let statistics = units.iter().flat_map(|unit| &unit[3..]);
    let slots = architecture.slots().into_iter();
    let mut stored = Vec::new();
    for (slot, name) in slots.zip(parameters.chain(&classifier).chain(statistics)) {
        let tensor = fetch(name)?.ok_or_else(|| unsuitable(missing(name)))?;
        let widening = if has_one_logit && classifier.contains(name) {
            Widening::OneLogit
        } else if stored.is_empty() && tensor.shape.get(1) == Some(&1) {
            Widening::OneChannel
        } else {
            Widening::None
        };
        let needed = widening.stored_shape(&slot.shape);
        if tensor.shape != needed {
            let shape = tensor.shape;
            return Err(unsuitable(format!(
                "the tensor {name} has shape {shape:?} where the network needs {needed:?}"
            )));
        }
        stored.push((slot, name, tensor, widening));
    }
    // Tensors may share their data, which would let a small file fill the memory.
    if architecture.parameter_count() as u64 > file_bytes {
        return Err(unsuitable("its tensors have more values than the file has bytes".into()));
    }
    let tensors = stored.into_par_iter().map(|(slot, name, tensor, widening)| {
        let values = tensor.values().map_err(|error| unsuitable(format!("the tensor {name} {error}")))?;
        Ok((slot.name, HostTensor { values: widening.apply(values, &slot.shape), shape: slot.shape }))
    });
    let weights = Weights::from_named(architecture, tensors.collect::<Result<NamedTensors, ReadError>>()?);
    Ok(StoredNetwork { model, weights: weights?, weight_set, hash, native: None })
}

//! From a checkpoint's file to a model, by whichever way suits it.

use anyhow::Result;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::Xxh3;

use super::Settings;
use super::classifier::Model;
use super::foreign::treatment::USUAL_SIZE;
use super::onnx::Onnx;
use super::source::LoadError;
use crate::checkpoint::foreign::{self, OpenError, Opened};
use crate::checkpoint::native::Metadata;
use crate::checkpoint::sidecar::Sidecar;
use crate::checkpoint::{FormatError, Kind, MAX_BYTES};
use crate::config::{ModelSpec, WeightSet, parse_image_size};
use crate::tflite::{Graph, Interpreter};

const CHUNK: u64 = 8 << 20;
const MAX_FOLDER_DEPTH: usize = 8;

pub struct Read {
    pub model: Model,
    /// Tells these weights from any others.
    pub hash: String,
    /// `None` where the file does not tell.
    pub weight_set: Option<WeightSet>,
    pub native: Option<Metadata>,
    /// Of a [`Model::Network`].
    pub spec: Option<ModelSpec>,
}

impl From<OpenError> for LoadError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Gone => Self::Gone,
            OpenError::Format(FormatError::Damaged(cause)) => Self::Damaged(cause),
            OpenError::Format(FormatError::Unsuitable(cause)) => Self::Unsuitable(cause),
            OpenError::Unreadable(error) => Self::Unreadable(error),
        }
    }
}

impl From<Opened> for Read {
    fn from(Opened { model, weights, hash, weight_set, native }: Opened) -> Self {
        Self { model: Model::Network(weights), hash, weight_set: Some(weight_set), native, spec: Some(model) }
    }
}

impl Read {
    pub fn from_file(
        storage: &dyn Storage,
        name: &str,
        sidecar: &Sidecar,
        settings: &Settings,
    ) -> Result<Self, LoadError> {
        let wanted = settings.told.weight_set;
        if settings.command.is_none() && !Kind::of(name).is_graph() {
            return Ok(foreign::open(storage, name, wanted, sidecar)?.into());
        }
        storage.stat(name).map_err(LoadError::Unreadable)?.ok_or(LoadError::Gone)?;
        let mut hash = Xxh3::new();
        for part in ["", ".data", "_data"] {
            digest(storage, &format!("{name}{part}"), 0, &mut hash).map_err(LoadError::Unreadable)?;
        }
        let model = match settings.command {
            Some(_) => Model::Unread,
            None if wanted == Some(WeightSet::Ema) => {
                return Err(LoadError::Unsuitable("it has one set of weights; leave out --weights".into()));
            }
            None if Kind::of(name) == Kind::Tflite => {
                let graph = Graph::read(&foreign::read_whole(storage, name, MAX_BYTES)?);
                Model::Tflite(Box::new(
                    graph.and_then(Interpreter::new).map_err(|error| LoadError::Damaged(format!("{error:#}")))?,
                ))
            }
            None => Model::Onnx(Box::new(Onnx::read(&storage.locate(name)).map_err(OpenError::from)?)),
        };
        Ok(Self { model, hash: format!("{:016x}", hash.digest()), weight_set: None, native: None, spec: None })
    }

    /// The size to score at when no flag gives one.
    pub fn own_size(&self, sidecar: &Sidecar) -> usize {
        let fixed = match &self.model {
            Model::Onnx(onnx) => onnx.fixed_size(),
            Model::Tflite(interpreter) => parse_image_size(&interpreter.size().to_string()).ok(),
            _ => None,
        };
        self.native.as_ref().map(|saved| saved.image_size).or(fixed).or(sidecar.image_size).unwrap_or(USUAL_SIZE)
    }
}

/// Takes in a file, or all that a folder holds.
fn digest(storage: &dyn Storage, name: &str, depth: usize, hash: &mut Xxh3) -> Result<()> {
    let Some(entry) = storage.stat(name)?.filter(|_| depth <= MAX_FOLDER_DEPTH) else { return Ok(()) };
    if entry.is_folder {
        let mut names: Vec<_> = storage.list(name)?.unwrap_or_default().into_iter().map(|inner| inner.name).collect();
        names.sort_unstable();
        return names.iter().try_for_each(|inner| digest(storage, &format!("{name}/{inner}"), depth + 1, hash));
    }
    for offset in (0..entry.size).step_by(CHUNK as usize) {
        hash.update(&storage.read_range(name, offset, CHUNK)?.unwrap_or_default());
    }
    Ok(())
}

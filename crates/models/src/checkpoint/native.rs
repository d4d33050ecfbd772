//! The trainer's own files: safetensors with a checksum over tensors and metadata alike.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::time::Duration;

use anyhow::Context;
use dawnwatch_core::config::{ImageSize, Layout, ModelSpec, Preprocessing};
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::{Entry, Storage};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3;

use crate::builtin::{Architecture, HostTensor, NamedTensors, TensorSpec};

const FORMAT_VERSION: u32 = 1;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file younger than this may not have its whole header yet.
const HEADER_DELAY: Duration = Duration::from_secs(2);

/// Enough to score a checkpoint without its run.
#[derive(Clone, Debug, PartialEq)]
pub struct Metadata {
    pub run_id: String,
    pub step: Step,
    pub epoch: f64,
    pub image_size: ImageSize,
    pub saved_at: WallTime,
    pub train_seconds: f64,
    pub model: ModelSpec,
    pub classes: Vec<String>,
    pub preprocessing: Preprocessing,
    /// The parts of the size and the preprocessing that an export had to assume.
    pub assumed: Vec<Topic>,
}

impl Metadata {
    pub fn train_hours(&self) -> f64 {
        self.train_seconds / 3600.0
    }

    pub fn architecture(&self) -> Architecture {
        Architecture::of(&self.model, self.classes.len())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NativeError {
    #[error("it is cut short, or not a safetensors file ({0})")]
    Malformed(#[from] SafeTensorError),
    #[error("its metadata lacks a valid `{0}`")]
    Field(&'static str),
    #[error("it fails its checksum")]
    Checksum,
    #[error("it has format version {0}, and this release reads up to {FORMAT_VERSION}; upgrade dawnwatch")]
    Newer(u32),
}

fn checksum(fields: &BTreeMap<String, String>, views: &BTreeMap<String, TensorView>) -> String {
    let mut hash = Xxh3::new();
    for (key, value) in fields {
        hash.update(format!("{key}={value}\n").as_bytes());
    }
    for (name, view) in views {
        let shape: Vec<String> = view.shape().iter().map(usize::to_string).collect();
        hash.update(format!("{name}:{}:{}\n", view.dtype(), shape.join(",")).as_bytes());
        hash.update(view.data());
    }
    format!("xxh3:{:016x}", hash.digest())
}

fn header_fields(metadata: &Metadata) -> anyhow::Result<BTreeMap<String, String>> {
    let fields = [
        ("format", "pt".to_owned()),
        ("format_version", FORMAT_VERSION.to_string()),
        ("run_id", metadata.run_id.clone()),
        ("step", metadata.step.to_string()),
        ("epoch", metadata.epoch.to_string()),
        ("image_size", metadata.image_size.to_string()),
        ("saved_at", metadata.saved_at.to_string()),
        ("train_seconds", metadata.train_seconds.to_string()),
        (
            "model",
            match &metadata.model {
                ModelSpec::Named(name) => name.to_string(),
                ModelSpec::Described(layout) => serde_json::to_string(layout)?,
            },
        ),
        ("classes", serde_json::to_string(&metadata.classes)?),
        ("preprocessing", serde_json::to_string(&metadata.preprocessing)?),
    ];
    let assumed = ("assumed", serde_json::to_string(&metadata.assumed)?);
    let fields = fields.into_iter().chain((!metadata.assumed.is_empty()).then_some(assumed));
    Ok(fields.map(|(key, value)| (key.to_owned(), value)).collect())
}

/// `values` gives each slot's values in the kernels' layout. They go straight into the file's
/// bytes, so that saving takes no more memory than the file.
pub fn encode(
    slots: &[TensorSpec],
    values: impl Fn(usize) -> anyhow::Result<Vec<f32>>,
    metadata: &Metadata,
) -> anyhow::Result<Vec<u8>> {
    const BLANK: &str = "xxh3:0000000000000000";
    // The file is first laid out with zeros for the values and the checksum, which are then filled in.
    let steps = metadata.step.0.to_le_bytes();
    let zeros = vec![0; slots.iter().map(TensorSpec::len).max().unwrap_or(0) * size_of::<f32>()];
    let mut views = BTreeMap::new();
    for slot in slots {
        let data = &zeros[..slot.len() * size_of::<f32>()];
        views.insert(slot.name.clone(), TensorView::new(Dtype::F32, slot.shape.clone(), data)?);
        if let Some(norm) = slot.name.strip_suffix(".running_var") {
            views.insert(format!("{norm}.num_batches_tracked"), TensorView::new(Dtype::I64, vec![], &steps)?);
        }
    }
    let fields = header_fields(metadata)?;
    let with_blank = fields.clone().into_iter().chain([("checksum".to_owned(), BLANK.to_owned())]);
    let mut bytes = safetensors::serialize(views, Some(with_blank.collect()))?;

    let (header_len, header) = SafeTensors::read_metadata(&bytes)?;
    for (index, slot) in slots.iter().enumerate() {
        let (start, end) = header.info(&slot.name).context("a tensor has no place in the file")?.data_offsets;
        bytes[8 + header_len..][start..end].copy_from_slice(bytemuck::cast_slice(&slot.to_pytorch(&values(index)?)));
    }
    let checksum = checksum(&fields, &SafeTensors::deserialize(&bytes)?.tensors().into_iter().collect());
    let field = format!(r#""checksum":"{BLANK}"#);
    let end =
        memchr::memmem::find(&bytes, field.as_bytes()).context("the checksum has no place in the file")? + field.len();
    bytes[end - BLANK.len()..end].copy_from_slice(checksum.as_bytes());
    Ok(bytes)
}

/// Whether a safetensors file claims to be ours.
pub fn is_native(bytes: &[u8]) -> bool {
    let has_our_fields = |fields: &HashMap<String, String>| {
        ["run_id", "checksum", "format_version"].iter().all(|key| fields.contains_key(*key))
    };
    SafeTensors::read_metadata(bytes).is_ok_and(|(_, header)| header.metadata().as_ref().is_some_and(has_our_fields))
}

/// Whether a file is ours, or so fresh and short that it cannot be told yet.
pub fn may_be_ours(storage: &dyn Storage, file: &Entry) -> anyhow::Result<bool> {
    if file.is_folder || !file.name.ends_with(".safetensors") {
        return Ok(false);
    }
    let length =
        storage.read_range(&file.name, 0, 8)?.and_then(|bytes| Some(u64::from_le_bytes(*bytes.first_chunk()?)));
    let header = storage.read_range(&file.name, 8, length.unwrap_or(0).min(MAX_HEADER_BYTES))?.unwrap_or_default();
    let has_our_checksum = memchr::memmem::find(&header, br#""checksum":"xxh3:"#).is_some();
    let is_being_written =
        length != Some(header.len() as u64) && WallTime::from(file.modified).elapsed() < HEADER_DELAY;
    Ok(has_our_checksum || is_being_written)
}

/// `None` unless the file is ours and intact.
pub fn metadata(storage: &dyn Storage, name: &str) -> anyhow::Result<Option<Metadata>> {
    let Some(file) = storage.stat(name)? else { return Ok(None) };
    if !may_be_ours(storage, &file)? {
        return Ok(None);
    }
    let Some(bytes) = storage.read(name, super::files::MAX_BYTES)? else { return Ok(None) };
    Ok(decode(&bytes).ok().map(|(_, metadata)| metadata))
}

pub fn decode(bytes: &[u8]) -> Result<(NamedTensors, Metadata), NativeError> {
    fn field<T: FromStr>(fields: &BTreeMap<String, String>, key: &'static str) -> Result<T, NativeError> {
        fields.get(key).and_then(|value| value.parse().ok()).ok_or(NativeError::Field(key))
    }

    fn json<T: DeserializeOwned>(fields: &BTreeMap<String, String>, key: &'static str) -> Result<T, NativeError> {
        fields.get(key).and_then(|value| serde_json::from_str(value).ok()).ok_or(NativeError::Field(key))
    }

    let header = SafeTensors::read_metadata(bytes)?.1;
    let mut fields: BTreeMap<_, _> = header.metadata().clone().unwrap_or_default().into_iter().collect();
    let views: BTreeMap<_, _> = SafeTensors::deserialize(bytes)?.tensors().into_iter().collect();
    let stored = fields.remove("checksum").ok_or(NativeError::Field("checksum"))?;
    if stored != checksum(&fields, &views) {
        return Err(NativeError::Checksum);
    }
    if let version @ 2.. = field(&fields, "format_version")? {
        return Err(NativeError::Newer(version));
    }
    let metadata = Metadata {
        run_id: field(&fields, "run_id")?,
        step: field(&fields, "step")?,
        epoch: field(&fields, "epoch")?,
        image_size: field(&fields, "image_size")?,
        saved_at: field(&fields, "saved_at")?,
        train_seconds: field(&fields, "train_seconds")?,
        model: match field(&fields, "model") {
            Ok(name) => ModelSpec::Named(name),
            Err(error) => ModelSpec::Described(json(&fields, "model").ok().filter(Layout::is_sound).ok_or(error)?),
        },
        classes: json(&fields, "classes")?,
        preprocessing: json(&fields, "preprocessing")?,
        assumed: if fields.contains_key("assumed") { json(&fields, "assumed")? } else { Vec::new() },
    };
    let floats = views.into_iter().filter(|(_, view)| view.dtype() == Dtype::F32).map(|(name, view)| {
        (name, HostTensor { shape: view.shape().to_vec(), values: bytemuck::pod_collect_to_vec(view.data()) })
    });
    Ok((floats.collect(), metadata))
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::builtin::Role;

    fn sample() -> (NamedTensors, Metadata) {
        let tensor = HostTensor { shape: vec![2, 2], values: vec![1.0, -2.5, 0.0, 1e-30] };
        let metadata = Metadata {
            run_id: "run".into(),
            step: Step(7),
            epoch: 0.7,
            image_size: ImageSize::square(16),
            saved_at: WallTime::from_unix_seconds(1_800_000_000.123_456),
            train_seconds: 3.25,
            model: ModelSpec::Described(Layout::tpu(18)),
            classes: vec!["cat".into(), "dog".into()],
            preprocessing: Preprocessing::TORCHVISION,
            assumed: vec![Topic::Crop],
        };
        ([("bn1.running_var".into(), tensor)].into(), metadata)
    }

    fn encoded() -> Vec<u8> {
        let slot = TensorSpec { name: "bn1.running_var".into(), shape: vec![2, 2], role: Role::Variance };
        encode(&[slot], |_| Ok(vec![1.0, 0.0, -2.5, 1e-30]), &sample().1).unwrap()
    }

    #[test]
    fn what_is_written_is_read() {
        assert_eq!(decode(&encoded()).unwrap(), sample());
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn damage_is_never_read_as_other_values(bytes in damaged(encoded())) {
            if let Ok(read) = decode(&bytes) {
                prop_assert_eq!(read, sample());
            }
        }
    }
}

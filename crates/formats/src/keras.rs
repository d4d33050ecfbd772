//! Keras 3's files: `.weights.h5`, and `.keras`, which is a zip archive of such a file and the model's configuration.
//!
//! A tensor's name is its path in the HDF5 file, with dots for slashes: `layers.conv2d.vars.0`.

use std::fmt::Display;
use std::io::{Cursor, Read};

use hdf5_pure::{DType, Dataset, Datatype, DatatypeByteOrder, File, FloatingPointType, Group};
use zip::ZipArchive;

use crate::error::FormatError;
use crate::tensor::{Element, StoredTensor, StoredTensors};

const MAX_CONFIG_BYTES: u64 = 64 << 20;
const MAX_NESTING: usize = 64;
/// Links let a small file stand for an enormous tree.
const MAX_GROUPS: usize = 200_000;
/// Weights hardly shrink when they are compressed.
const MAX_EXPANSION: u64 = 8;
/// What a compiled model saves besides its layers.
const NOT_WEIGHTS: [&str; 2] = ["optimizer", "metrics"];

fn damaged(cause: impl Display) -> FormatError {
    FormatError::Damaged(format!("it is cut short, or not a file from Keras 3 ({cause})"))
}

fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK")
}

fn member(archive: &[u8], name: &str, limit: u64) -> Result<Vec<u8>, FormatError> {
    let mut archive = ZipArchive::new(Cursor::new(archive)).map_err(damaged)?;
    let mut content = Vec::new();
    archive.by_name(name).map_err(damaged)?.take(limit + 1).read_to_end(&mut content).map_err(damaged)?;
    if content.len() as u64 > limit {
        return Err(FormatError::Unsuitable(format!("its {name} unpacks to more than {} MiB", limit >> 20)));
    }
    Ok(content)
}

/// The JSON that describes the model's layers. `None` for a file of weights alone.
pub fn config(bytes: &[u8]) -> Result<Option<Vec<u8>>, FormatError> {
    is_archive(bytes).then(|| member(bytes, "config.json", MAX_CONFIG_BYTES)).transpose()
}

/// The library behind this may panic on a damaged file.
pub fn read(bytes: &[u8]) -> Result<StoredTensors<'static>, FormatError> {
    let limit = MAX_EXPANSION * bytes.len() as u64;
    let hdf5 = if is_archive(bytes) { member(bytes, "model.weights.h5", limit)? } else { bytes.to_vec() };
    let mut collector = Collector { tensors: StoredTensors::new(), groups: 0, values_left: hdf5.len() as u64 };
    collector.visit(&File::from_bytes(hdf5).map_err(damaged)?.root(), "")?;
    Ok(collector.tensors)
}

/// The library is built without optimisation, so it converts only what is not little-endian f32 already.
fn f32_bytes(dataset: &Dataset) -> Result<Vec<u8>, hdf5_pure::Error> {
    let usual = Datatype::FloatingPoint(FloatingPointType::ieee754_binary32(DatatypeByteOrder::LittleEndian));
    if dataset.datatype()? == usual {
        dataset.read_raw()
    } else {
        Ok(bytemuck::pod_collect_to_vec(&dataset.read_f32()?))
    }
}

struct Collector {
    tensors: StoredTensors<'static>,
    groups: usize,
    values_left: u64,
}

impl Collector {
    /// `prefix` is empty, or ends in a dot.
    fn visit(&mut self, group: &Group, prefix: &str) -> Result<(), FormatError> {
        self.groups += 1;
        if self.groups > MAX_GROUPS || prefix.matches('.').count() > MAX_NESTING {
            return Err(FormatError::Unsuitable(format!(
                "it has more than {MAX_GROUPS} groups, or more than {MAX_NESTING} levels of them"
            )));
        }
        for name in group.datasets().map_err(damaged)? {
            let dataset = group.dataset(&name).map_err(damaged)?;
            if !matches!(dataset.dtype().map_err(damaged)?, DType::F32 | DType::F64) {
                continue;
            }
            let shape = dataset.shape().map_err(damaged)?;
            let count = shape.iter().fold(1u64, |count, &extent| count.saturating_mul(extent));
            let values_left = self.values_left.checked_sub(count);
            self.values_left = values_left.ok_or_else(|| damaged("its tensors are larger than the file"))?;
            let bytes = f32_bytes(&dataset).map_err(damaged)?;
            let shape = shape.into_iter().map(|extent| extent as usize).collect();
            let tensor = StoredTensor { shape, strides: None, element: Element::F32, bytes: bytes.into() };
            self.tensors.insert(format!("{prefix}{name}"), tensor);
        }
        for name in group.groups().map_err(damaged)? {
            if !(prefix.is_empty() && NOT_WEIGHTS.iter().any(|start| name.starts_with(start))) {
                self.visit(&group.group(&name).map_err(damaged)?, &format!("{prefix}{name}."))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn single_and_double_precision_give_the_same_values() {
        let mut file = hdf5_pure::FileBuilder::new();
        file.create_dataset("single").with_f32_data(&[1.5, -2.0]);
        file.create_dataset("double").with_f64_data(&[1.5, -2.0]);
        let tensors = read(&file.finish().unwrap()).unwrap();
        assert_eq!(["single", "double"].map(|name| tensors[name].values().unwrap()), [[1.5, -2.0]; 2]);
    }
}

//! The parts of `tf.train.Example` that hold a labelled image.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
struct Example {
    #[prost(message, optional, tag = "1")]
    features: Option<Features>,
}

#[derive(Message)]
struct Features {
    #[prost(btree_map = "string, message", tag = "1")]
    feature: BTreeMap<String, Feature>,
}

#[derive(PartialEq, Message)]
struct Feature {
    #[prost(message, optional, tag = "1")]
    bytes: Option<BytesList>,
    #[prost(message, optional, tag = "3")]
    integers: Option<Int64List>,
}

#[derive(PartialEq, Message)]
struct BytesList {
    #[prost(bytes = "vec", repeated, tag = "1")]
    value: Vec<Vec<u8>>,
}

#[derive(PartialEq, Message)]
struct Int64List {
    #[prost(int64, repeated, tag = "1")]
    value: Vec<i64>,
}

const IMAGE: &str = "image/encoded";
const LABEL: &str = "image/class/label";

#[derive(Debug, thiserror::Error)]
pub enum ExampleError {
    #[error("a record is not a tf.train.Example")]
    NotAnExample(#[from] prost::DecodeError),
    #[error("a record lacks the feature {0}")]
    Missing(&'static str),
}

pub struct LabelledImage {
    /// The content of an image file.
    pub image: Vec<u8>,
    /// As it is stored, which for ImageNet counts from 1.
    pub label: i64,
}

pub fn labelled_image(payload: &[u8]) -> Result<LabelledImage, ExampleError> {
    let mut features = Example::decode(payload)?.features.unwrap_or_default().feature;
    let image = features.remove(IMAGE).and_then(|feature| feature.bytes?.value.into_iter().next());
    let label = features.remove(LABEL).and_then(|feature| feature.integers?.value.first().copied());
    Ok(LabelledImage {
        image: image.ok_or(ExampleError::Missing(IMAGE))?,
        label: label.ok_or(ExampleError::Missing(LABEL))?,
    })
}

/// The payload that [`labelled_image`] reads.
pub fn encode(image: Vec<u8>, label: i64) -> Vec<u8> {
    let image = Feature { bytes: Some(BytesList { value: vec![image] }), integers: None };
    let label = Feature { bytes: None, integers: Some(Int64List { value: vec![label] }) };
    let feature = [(IMAGE.into(), image), (LABEL.into(), label)].into();
    Example { features: Some(Features { feature }) }.encode_to_vec()
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn a_damaged_example_is_refused_or_no_larger(bytes in damaged(encode(vec![7; 20], 3))) {
            prop_assert!(labelled_image(&bytes).map_or(true, |example| example.image.len() < bytes.len()));
        }
    }
}

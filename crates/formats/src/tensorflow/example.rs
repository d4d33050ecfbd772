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

/// The encoded image, and the label as stored.
pub fn labelled_image(payload: &[u8]) -> Result<(Vec<u8>, i64), ExampleError> {
    let mut features = Example::decode(payload)?.features.unwrap_or_default().feature;
    let image = features.remove(IMAGE).and_then(|feature| feature.bytes?.value.into_iter().next());
    let label = features.remove(LABEL).and_then(|feature| feature.integers?.value.first().copied());
    Ok((image.ok_or(ExampleError::Missing(IMAGE))?, label.ok_or(ExampleError::Missing(LABEL))?))
}

pub fn encode(image: Vec<u8>, label: i64) -> Vec<u8> {
    let image = Feature { bytes: Some(BytesList { value: vec![image] }), integers: None };
    let label = Feature { bytes: None, integers: Some(Int64List { value: vec![label] }) };
    let feature = [(IMAGE.into(), image), (LABEL.into(), label)].into();
    Example { features: Some(Features { feature }) }.encode_to_vec()
}

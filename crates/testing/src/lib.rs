//! Shared by the unit tests.

mod random_onnx;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
pub use random_onnx::{RandomModel, random_onnx};

/// A fixed seed, so that a failure repeats. `PROPTEST_CASES` raises the number of cases.
pub fn seeded(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").ok().and_then(|text| text.parse().ok()).unwrap_or(cases);
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

/// `original` with a few bits flipped, and often cut short.
pub fn damaged(original: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let len = original.len();
    // Headers are where the lengths are, so half the flips go near the start.
    let position = prop_oneof![0..len, 0..len.min(64)];
    let flips = proptest::collection::vec((position, 0..8u8), 0..4);
    (flips, prop_oneof![Just(len), 0..len]).prop_map(move |(flips, keep)| {
        let mut bytes = original.clone();
        for (position, bit) in flips {
            bytes[position] ^= 1 << bit;
        }
        bytes.truncate(keep);
        bytes
    })
}

/// `tolerance` is a share of the largest expected value, or of 1 if that is larger.
#[track_caller]
pub fn assert_near(what: &str, actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len(), "the length of {what}");
    let scale = expected.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance * scale, "{what} at {index}: {actual} against {expected}");
    }
}

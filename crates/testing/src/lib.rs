//! Shared by the unit tests.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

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

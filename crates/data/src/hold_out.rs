//! Setting images apart for validation, where the data has no such part.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::classes::canonical;
use super::request::Request;

/// The share of each class that the trainer holds out unless it is told another.
pub const DEFAULT_VAL_SPLIT: f64 = 0.1;

/// `None` if every image is to be scored.
pub(super) fn share_to_hold_out(request: &Request) -> Option<f64> {
    request.val_split.or(request.is_for_training().then_some(DEFAULT_VAL_SPLIT))
}

/// Removes and returns `share` of each class: the images whose names hash lowest. A class keeps at least one image,
/// and gives at least one if it has two. `images` has one class after another.
pub(super) fn hold_out<T: Clone>(
    images: &mut Vec<T>,
    label: impl Fn(&T) -> usize,
    name: impl Fn(&T) -> String,
    share: f64,
    seed: u64,
) -> Vec<T> {
    let mut kept = Vec::new();
    let mut held_out = Vec::new();
    for class in images.chunk_by(|a, b| label(a) == label(b)) {
        let mut by_hash: Vec<usize> = (0..class.len()).collect();
        by_hash.sort_by_cached_key(|&index| xxh3_64_with_seed(canonical(&name(&class[index])).as_bytes(), seed));
        let count = ((share * class.len() as f64).round() as usize).max(1).min(class.len() - 1);
        let (lowest, rest) = by_hash.split_at_mut(count);
        lowest.sort_unstable();
        rest.sort_unstable();
        held_out.extend(lowest.iter().map(|&index| class[index].clone()));
        kept.extend(rest.iter().map(|&index| class[index].clone()));
    }
    *images = kept;
    held_out
}

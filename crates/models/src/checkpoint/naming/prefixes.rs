//! Which of the networks in one PyTorch file to take. Each is known by what its tensors' names begin with.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::config::WeightSet;
use dawnwatch_formats::{StoredTensor, StoredTensors};

use super::recognised::no_such_weights;

/// The most networks looked at in one file.
const MAX_NETWORKS: usize = 16;
/// What `torch.compile`, activation checkpointing and FSDP put into the names of any block that they wrap.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// Tensors that count batches, averages or a profiler's operations.
const COUNTERS: [&str; 4] = ["num_batches_tracked", "n_averaged", "total_ops", "total_params"];

/// The tensors under the names that the unwrapped network gives them.
pub fn without_wrappers<T>(tensors: BTreeMap<String, T>) -> BTreeMap<String, T> {
    let unwrapped = |name: &str| name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".");
    let names: BTreeSet<String> = tensors.keys().map(|name| unwrapped(name)).collect();
    if names.len() < tensors.len() {
        // Only their wrappers tell two networks apart.
        return tensors;
    }
    tensors.into_iter().map(|(name, tensor)| (unwrapped(&name), tensor)).collect()
}

/// A name without what the data-parallel wrappers put into it, wherever they are.
pub fn without_parallel(name: &str) -> String {
    name.split('.').filter(|&part| part != "module").collect::<Vec<_>>().join(".")
}

/// The tensors under such names, if they stay distinct. `module` is also an ordinary name, and may be all that sets a
/// network apart from its optimiser, so this is for where the names do not fit as they are.
pub fn all_without_parallel<'a>(tensors: &'a StoredTensors) -> Option<StoredTensors<'a>> {
    let lent = |tensor: &'a StoredTensor| StoredTensor {
        shape: tensor.shape.clone(),
        strides: tensor.strides.clone(),
        element: tensor.element,
        bytes: tensor.bytes[..].into(),
    };
    let renamed: StoredTensors = tensors.iter().map(|(name, tensor)| (without_parallel(name), lent(tensor))).collect();
    (renamed.len() == tensors.len()).then_some(renamed)
}

/// What comes before `ending` in each of the `names` that have it. Each is empty, or ends in a dot.
pub fn before<'a>(ending: &str, names: impl Iterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    let prefixes = names.filter_map(move |name| name.strip_suffix(ending));
    prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')).take(MAX_NETWORKS)
}

/// If `wanted` is `None`, the raw weights are taken where there are any.
pub fn choose<'a>(prefixes: &BTreeSet<&'a str>, wanted: Option<WeightSet>) -> Result<(&'a str, WeightSet), String> {
    let has_raw = prefixes.iter().any(|prefix| weight_set(prefix, prefixes) == WeightSet::Raw);
    let wanted = wanted.unwrap_or(if has_raw { WeightSet::Raw } else { WeightSet::Ema });
    let mut matching: Vec<_> = prefixes.iter().filter(|prefix| weight_set(prefix, prefixes) == wanted).collect();
    if matching.iter().any(|prefix| !is_side_copy(prefix)) {
        matching.retain(|prefix| !is_side_copy(prefix));
    }
    match matching[..] {
        [] => Err(no_such_weights(wanted)),
        [prefix] => Ok((prefix, wanted)),
        [first, second, ..] => Err(format!(
            "it holds several networks, under `{first}` and `{second}`; save the one to score alone, or use --eval_command"
        )),
    }
}

/// Whether a tensor is one of the weights of the network under `prefix`.
pub fn is_weight_of(prefix: &str, name: &str, all: &BTreeSet<&str>) -> bool {
    // One network may be nested in another's prefix, and then sorts after it.
    all.iter().rfind(|other| name.starts_with(**other)) == Some(&prefix)
        && !COUNTERS.iter().any(|counter| name.ends_with(counter))
}

/// Lightning also pickles a network that the module was constructed with, and a callback's unfinished average.
fn is_side_copy(prefix: &str) -> bool {
    ["hyper_parameters.", "callbacks."].iter().any(|key| prefix.starts_with(key))
}

fn weight_set(prefix: &str, all: &BTreeSet<&str>) -> WeightSet {
    // With weight averaging, Lightning puts the average where the model would be, and the model here.
    let is_lightning_raw = |prefix: &str| prefix.starts_with("current_model_state.");
    let is_average = if all.iter().any(|other| is_lightning_raw(other)) {
        !is_lightning_raw(prefix)
    } else {
        prefix.split(['.', '_', '-']).any(|word| word.eq_ignore_ascii_case("ema"))
    };
    if is_average { WeightSet::Ema } else { WeightSet::Raw }
}

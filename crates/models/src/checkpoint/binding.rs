//! Giving a checkpoint's tensors to a network that Python has described, by their names.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use dawnwatch_core::config::WeightSet;
use dawnwatch_formats::{PlainTensor, StoredTensors};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::naming::{QUANTIZER, fake_quantized, missing, prefixes};
use super::recipe::entries;

/// How many of a network's tensors, from each end, are looked for to find its prefix.
const ANCHORS: usize = 4;

/// A tensor that each checkpoint supplies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// Tied weights have several, and a checkpoint needs only one of them.
    pub names: Vec<String>,
    pub shape: Vec<usize>,
}

/// The tensors of a described network. The serialised names are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slots {
    pub slots: Vec<Slot>,
    /// Names that a checkpoint may also have.
    pub unbound: HashSet<String>,
    /// The name, length and CRC-32 of each table of whole numbers, which the network holds as a constant.
    pub integers: Vec<(String, usize, u32)>,
}

/// One checkpoint's tensors for a described network.
#[derive(Clone)]
pub struct BoundWeights {
    /// For each slot.
    pub values: Vec<Vec<f32>>,
    /// The rest of its state dict, such as counters and tables of whole numbers. Only an export needs them.
    pub unbound: BTreeMap<String, PlainTensor>,
    pub weight_set: WeightSet,
}

impl Slot {
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// Its name in `tensors`.
    fn find(&self, prefix: &str, tensors: &StoredTensors) -> Option<String> {
        self.names.iter().map(|name| format!("{prefix}{name}")).find(|name| tensors.contains_key(name))
    }
}

impl Slots {
    pub fn count(&self) -> usize {
        self.slots.iter().fold(0, |count, slot| count.saturating_add(slot.count()))
    }

    /// Whether a checkpoint has one of these only in other shapes, under any prefix. `shapes` are those of its tensors.
    pub fn are_contradicted_by(&self, shapes: &Value) -> bool {
        let mut by_ending: HashMap<&str, Vec<&Value>> = HashMap::new();
        for (name, shape) in entries(shapes) {
            let endings = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]).chain([name]);
            endings.for_each(|ending| by_ending.entry(ending).or_default().push(shape));
        }
        self.slots.iter().any(|slot| {
            let stored = Vec::from_iter(slot.names.iter().filter_map(|name| by_ending.get(name.as_str())).flatten());
            !stored.is_empty() && !stored.contains(&&&Value::from(&slot.shape[..]))
        })
    }

    /// The prefixes under which `tensors` has the most of this network.
    fn prefixes<'a>(&self, tensors: &'a StoredTensors) -> BTreeSet<&'a str> {
        let anchors = self.slots.iter().take(ANCHORS).chain(self.slots.iter().rev().take(ANCHORS));
        let names = anchors.flat_map(|slot| &slot.names);
        let mut found: BTreeSet<&str> = names.flat_map(|name| prefixes::before(name, tensors.keys())).collect();
        let matches = |prefix: &str| self.slots.iter().filter(|slot| slot.find(prefix, tensors).is_some()).count();
        let most = found.iter().map(|prefix| matches(prefix)).max().unwrap_or(0);
        // A short name such as `0.weight` is also the end of others in the same network.
        let whole: Vec<&str> = found.iter().copied().filter(|prefix| matches(prefix) == most).collect();
        let is_inside_whole = |prefix: &str| whole.iter().any(|outer| prefix.starts_with(outer));
        found.retain(|prefix| whole.contains(prefix) || (2 * matches(prefix) > most && !is_inside_whole(prefix)));
        // Where a slot is named both with and without a wrapper, two prefixes lead to the same tensors.
        let mut seen = HashSet::new();
        found.retain(|prefix| seen.insert(Vec::from_iter(self.slots.iter().map(|slot| slot.find(prefix, tensors)))));
        found
    }

    /// An adapter's tensors, and those that the network needs of its base model. The rest of that, such as an old
    /// head, is left out.
    pub fn with_base<'a>(
        &self,
        mut adapter: StoredTensors<'a>,
        mut base: StoredTensors<'a>,
    ) -> Result<StoredTensors<'a>, String> {
        const REMEDY: &str = "train with its layer in `modules_to_save`";
        for slot in &self.slots {
            let Some(name) = slot.names.first().filter(|_| slot.find("", &adapter).is_none()) else { continue };
            if name.ends_with(".running_mean") {
                return Err(format!("{name} changes in training, but the adapter does not hold it; {REMEDY}"));
            }
            let tensor = slot.find("", &base).and_then(|name| base.remove(&name));
            let tensor = tensor.filter(|tensor| tensor.shape == slot.shape).ok_or_else(|| {
                format!("neither the adapter nor its base model has {name} in the shape {:?}; {REMEDY}", slot.shape)
            })?;
            adapter.insert(name.clone(), tensor);
        }
        Ok(adapter)
    }

    /// An error is the cause, for a message about the checkpoint.
    pub fn bind(&self, tensors: &StoredTensors, wanted: Option<WeightSet>) -> Result<BoundWeights, String> {
        self.bind_exactly(tensors, wanted).or_else(|cause| {
            let renamed = self.without_parallel().zip(prefixes::all_without_parallel(tensors));
            renamed.and_then(|(slots, tensors)| slots.bind_exactly(&tensors, wanted).ok()).ok_or_else(|| {
                let unexpected = tensors.keys().find(|name| name.ends_with(QUANTIZER)).filter(|_| !self.is_quantized());
                unexpected.map_or(cause, |name| fake_quantized(name))
            })
        })
    }

    fn is_quantized(&self) -> bool {
        self.unbound.iter().any(|name| name.ends_with(QUANTIZER))
    }

    /// Quantisation-aware training usually turns its observers off after the first epochs. Until then each batch of the
    /// trainer's validation moves their ranges, so no score is the trainer's.
    pub fn check_observers(&self, tensors: &StoredTensors) -> Result<(), String> {
        let is_on = |name: &str| tensors.get(name).map(|switch| switch.bytes.first().is_some_and(|&byte| byte != 0));
        let quantizers = tensors.keys().filter_map(|name| name.strip_suffix(QUANTIZER));
        // A quantiser that learns its range has a switch of its own.
        let mut observing = quantizers.filter(|layer| {
            is_on(&format!("{layer}.static_enabled")).or(is_on(&format!("{layer}.observer_enabled"))) == Some(true)
        });
        match observing.next().filter(|_| self.is_quantized()) {
            Some(layer) => Err(format!(
                "its observers are on, as in {layer}, so the trainer's validation moves their ranges with each batch. \
                 Apply torch.ao.quantization.disable_observer to the model before validating and saving it"
            )),
            None => Ok(()),
        }
    }

    /// `None` if two slots would then have one name.
    fn without_parallel(&self) -> Option<Self> {
        let mut renamed = self.clone();
        let names = renamed.slots.iter_mut().flat_map(|slot| &mut slot.names);
        for name in names.chain(renamed.integers.iter_mut().map(|(name, ..)| name)) {
            *name = prefixes::without_parallel(name);
        }
        renamed.unbound = self.unbound.iter().map(|name| prefixes::without_parallel(name)).collect();
        let first_names: HashSet<_> = renamed.slots.iter().map(|slot| slot.names.first()).collect();
        (first_names.len() == self.slots.len()).then_some(renamed)
    }

    fn bind_exactly(&self, tensors: &StoredTensors, wanted: Option<WeightSet>) -> Result<BoundWeights, String> {
        let all = self.prefixes(tensors);
        if all.is_empty() {
            let expected = self.slots.first().and_then(|slot| slot.names.first()).map_or("", String::as_str);
            let seen = tensors.keys().next().map_or("it has no tensors".into(), |first| format!("it has {first}"));
            return Err(format!("{}, like the network's others ({seen})", missing(expected)));
        }
        let (prefix, weight_set) = prefixes::choose(&all, wanted)?;
        let mut stored = Vec::new();
        for slot in &self.slots {
            let name = slot.find(prefix, tensors);
            let name =
                name.ok_or_else(|| missing(&format!("{prefix}{}", slot.names.first().map_or("", String::as_str))))?;
            let (shape, needed) = (&tensors[&name].shape, &slot.shape);
            if shape != needed {
                return Err(format!("the tensor {name} has shape {shape:?} where the network needs {needed:?}"));
            }
            stored.push(name);
        }
        self.check_no_extras(tensors, prefix, &all)?;
        self.check_integers(tensors, prefix)?;
        let values_of = |name: &String| tensors[name].values().map_err(|error| format!("the tensor {name} {error}"));
        let values: Vec<_> = stored.par_iter().map(values_of).collect();
        let bound: HashSet<&String> = self.slots.iter().flat_map(|slot| &slot.names).collect();
        let plain = |name: &String| Some((name.clone(), tensors.get(&format!("{prefix}{name}"))?.to_plain()?));
        let unbound = self.unbound.iter().filter(|name| !bound.contains(name)).filter_map(plain).collect();
        Ok(BoundWeights { values: values.into_iter().collect::<Result<_, _>>()?, unbound, weight_set })
    }

    fn check_no_extras(&self, tensors: &StoredTensors, prefix: &str, all: &BTreeSet<&str>) -> Result<(), String> {
        let known: HashSet<&str> = self.slots.iter().flat_map(|slot| &slot.names).map(String::as_str).collect();
        let floats = tensors.iter().filter(|(_, tensor)| tensor.element.is_float());
        let mut own = floats.map(|(name, _)| name).filter(|name| prefixes::is_weight_of(prefix, name, all));
        match own.find(|name| !known.contains(&name[prefix.len()..]) && !self.unbound.contains(&name[prefix.len()..])) {
            Some(extra) => Err(format!("the tensor {extra} is not part of the network")),
            None => Ok(()),
        }
    }

    /// A network that draws such a table at random is another one each time that it is built.
    fn check_integers(&self, tensors: &StoredTensors, prefix: &str) -> Result<(), String> {
        for (name, len, expected) in &self.integers {
            let name = format!("{prefix}{name}");
            let Some(tensor) = tensors.get(&name) else { continue };
            let mut checksum = flate2::Crc::new();
            checksum.update(tensor.bytes.get(..*len).unwrap_or_default());
            if checksum.sum() != *expected {
                return Err(format!(
                    "the tensor {name} holds other whole numbers than the network has when it is built, and only floats \
                     are taken from a checkpoint"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_formats::{Element, StoredTensor};

    use super::*;

    /// `0.weight`, `1.0.weight`, and a head that is tied to the first.
    fn network() -> Slots {
        let slot = |names: &str| Slot { names: names.split(' ').map(String::from).collect(), shape: vec![1] };
        let slots = vec![slot("0.weight head.weight"), slot("1.0.weight"), slot("1.0.bias")];
        Slots { slots, unbound: ["mask".to_owned()].into(), integers: vec![("order".into(), 1, 0xd202_ef8d)] }
    }

    /// Each tensor's value is its place among `names`. One that ends in `!` has two values.
    fn bind(names: &str, wanted: Option<WeightSet>) -> Result<Vec<f32>, String> {
        let tensor = |(place, name): (usize, &str)| {
            let values = vec![place as f32; if name.ends_with('!') { 2 } else { 1 }];
            let element = if name.ends_with("order") { Element::Other } else { Element::F32 };
            let bytes =
                if element == Element::Other { vec![place as u8] } else { bytemuck::cast_slice(&values).to_vec() };
            (
                name.replace('!', ""),
                StoredTensor { shape: vec![values.len()], strides: None, element, bytes: bytes.into() },
            )
        };
        let bound = network().bind(&names.split(' ').enumerate().map(tensor).collect(), wanted)?;
        Ok(bound.values.concat())
    }

    #[test]
    fn tensors_are_found_under_any_prefix_and_either_tied_name() {
        assert_eq!(bind("order 1.0.bias 1.0.weight head.weight mask", None).unwrap(), [3.0, 2.0, 1.0]);
        let both = "model.0.weight model.1.0.weight model.1.0.bias ema.module.0.weight ema.module.1.0.weight \
                    ema.module.1.0.bias optimizer.step";
        assert_eq!(bind(both, None).unwrap(), [0.0, 1.0, 2.0]);
        assert_eq!(bind(both, Some(WeightSet::Ema)).unwrap(), [3.0, 4.0, 5.0]);
    }

    #[test]
    fn only_another_shape_of_one_of_its_tensors_contradicts_a_network() {
        let is_contradicted = |shapes| network().are_contradicted_by(&shapes);
        assert!(is_contradicted(serde_json::json!({"net.0.weight": [1], "net.1.0.bias": [2]})));
        assert!(!is_contradicted(serde_json::json!({"net.0.weight": [1], "net.2.0.weight": [2], "other": [3]})));
    }

    #[test]
    fn a_part_may_have_been_wrapped_in_data_parallel() {
        assert_eq!(bind("net.1.module.0.bias net.1.module.0.weight net.0.weight", None).unwrap(), [2.0, 1.0, 0.0]);
        assert_eq!(bind("module.0.weight module.1.0.weight module.1.0.bias scale", None).unwrap(), [0.0, 1.0, 2.0]);
    }

    #[test]
    fn a_tensor_that_does_not_fit_is_named() {
        for (names, cause) in [
            ("net.0.weight net.1.0.weight", "net.1.0.bias is missing"),
            ("0.weight 1.0.weight! 1.0.bias", "1.0.weight has shape [2] where the network needs [1]"),
            ("0.weight 1.0.weight 1.0.bias 2.weight", "2.weight is not part"),
            ("0.weight 1.0.weight 1.0.bias order", "order holds other whole numbers"),
            ("conv.kernel", "(it has conv.kernel)"),
            ("a.0.weight a.1.0.weight a.1.0.bias b.0.weight b.1.0.weight b.1.0.bias", "several networks"),
        ] {
            let message = bind(names, None).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}

//! JSON as Python writes it, read within a memory budget.
//!
//! `NaN` and `Infinity` become null, and `32.0` becomes 32.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 64;
/// The memory for one document's values. The names of the most classes that a model may have need a third of it.
const BUDGET_BYTES: usize = 64 << 20;
/// What a value and an object take besides their text.
const VALUE_BYTES: usize = 2 * size_of::<Value>();
const OBJECT_BYTES: usize = 640;
/// Hugging Face's log grows with the run, and only its end concerns a checkpoint.
const LOG_KEY: &str = "log_history";
const LOG_ENTRIES_KEPT: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

pub struct Document {
    pub value: Value,
    /// The first key at the top whose value was left out, because it did not fit in the budget.
    pub oversized_key: Option<String>,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        json5::from_str(text).map_err(|error| SyntaxError(error.to_string()))
    }

    /// Whatever follows the first value is ignored.
    pub fn parse_beginning(text: &str) -> Result<Self, SyntaxError> {
        Self::deserialize(&mut json5::Deserializer::from_str(text)).map_err(|error| SyntaxError(error.to_string()))
    }
}

/// For a text whose every key is needed.
pub fn parse(text: &str) -> Result<Value, SyntaxError> {
    let Document { value, oversized_key } = Document::parse(text)?;
    match oversized_key {
        None => Ok(value),
        Some(key) => Err(SyntaxError(format!("`{key}` takes more than the limit of {} MiB", BUDGET_BYTES >> 20))),
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let budget = Budget { left: Cell::new(Some(BUDGET_BYTES)), oversized_key: Cell::new(None) };
        let value = ValueReader { budget: &budget, depth: 0, is_log: false }.deserialize(deserializer)?;
        if budget.left.get().is_none() {
            return Err(de::Error::custom(format!(
                "its values take more than the limit of {} MiB",
                BUDGET_BYTES >> 20
            )));
        }
        Ok(Self { value, oversized_key: budget.oversized_key.take() })
    }
}

struct Budget {
    /// `None` once it is spent. Values are then read, but not kept.
    left: Cell<Option<usize>>,
    oversized_key: Cell<Option<String>>,
}

impl Budget {
    fn spend(&self, bytes: usize) -> bool {
        self.left.set(self.left.get().and_then(|left| left.checked_sub(bytes)));
        self.left.get().is_some()
    }
}

#[derive(Clone, Copy)]
struct ValueReader<'a> {
    budget: &'a Budget,
    depth: usize,
    is_log: bool,
}

impl ValueReader<'_> {
    fn inner<E: de::Error>(self) -> Result<Self, E> {
        if self.depth >= MAX_DEPTH {
            return Err(E::custom(format!("it is nested deeper than the limit of {MAX_DEPTH} levels")));
        }
        Ok(Self { depth: self.depth + 1, is_log: false, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for ValueReader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueReader<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_u128<E>(self, number: u128) -> Result<Value, E> {
        Ok((number as f64).into())
    }

    fn visit_i128<E>(self, number: i128) -> Result<Value, E> {
        Ok((number as f64).into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        let is_whole = number.fract() == 0.0 && number.abs() < 2f64.powi(53);
        Ok(if is_whole { (number as i64).into() } else { number.into() })
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(if self.budget.spend(text.len()) { text.into() } else { Value::Null })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let inner = self.inner()?;
        let mut items = VecDeque::new();
        let mut left_before = self.budget.left.get();
        while let Some(item) = list.next_element_seed(inner)? {
            if self.budget.spend(VALUE_BYTES) {
                let cost = left_before.zip(self.budget.left.get()).map_or(0, |(before, after)| before - after);
                items.push_back((item, cost));
            }
            if self.is_log && items.len() > LOG_ENTRIES_KEPT {
                let refund = items.pop_front().map_or(0, |(_, cost)| cost);
                self.budget.left.set(self.budget.left.get().map(|left| left + refund));
            }
            left_before = self.budget.left.get();
        }
        Ok(if left_before.is_some() { items.into_iter().map(|(item, _)| item).collect() } else { Value::Null })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let inner = self.inner()?;
        let mut object = Map::new();
        self.budget.spend(OBJECT_BYTES);
        while let Some(key) = entries.next_key::<String>()? {
            self.budget.spend(2 * VALUE_BYTES + key.len());
            let left_before = self.budget.left.get();
            let value = entries.next_value_seed(ValueReader { is_log: self.depth == 0 && key == LOG_KEY, ..inner })?;
            if self.budget.left.get().is_some() {
                object.insert(key, value);
            } else if self.depth == 0 && left_before.is_some() {
                self.budget.left.set(left_before);
                self.budget.oversized_key.set(self.budget.oversized_key.take().or(Some(key)));
            }
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn pythons_numbers_are_read_and_text_is_left_alone() {
        let text = r#"{"NaN bread": [NaN, Infinity, -Infinity, 32.0, 0.5, -3, 1e400], "b": "Infinity pool"}"#;
        let expected = json!({"NaN bread": [null, null, null, 32, 0.5, -3, null], "b": "Infinity pool"});
        assert_eq!(Document::parse(text).unwrap().value, expected);
    }

    #[test]
    fn an_oversized_entry_costs_only_itself_and_a_log_keeps_its_end() {
        let zeros = "0,".repeat(BUDGET_BYTES / VALUE_BYTES);
        let text = format!(r#"{{"before": 1, "weights": [{zeros}0], "log_history": [{zeros}7], "after": 2}}"#);
        let Document { value, oversized_key } = Document::parse(&text).unwrap();
        assert_eq!(oversized_key.as_deref(), Some("weights"));
        assert_eq!([&value["before"], &value["after"], &value[LOG_KEY][LOG_ENTRIES_KEPT - 1]], [1, 2, 7]);
        assert!(Document::parse(&format!("[{zeros}0]")).is_err_and(|error| error.0.contains("limit of 64 MiB")));
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert!(Document::parse(&"[".repeat(1_000_000)).is_err_and(|error| error.0.contains("64 levels")));
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let fraction = any::<f64>().prop_filter("whole", |number| number.fract() != 0.0);
        let leaf = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            fraction.prop_map(Value::from),
            any::<String>().prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 20, 4, |inner| {
            prop_oneof![
                proptest::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                proptest::collection::vec((any::<String>(), inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn plain_json_is_read_as_it_was_written(value in any_value()) {
            prop_assert_eq!(Document::parse(&value.to_string()).unwrap().value, value);
        }
    }
}

//! JSON as Python writes it, read by `jiter`. `NaN` and `Infinity` become null, and `32.0` becomes 32.
//!
//! What goes back to a Python library is read *as written*, since transformers refuses `4` where it wrote `4.0`.
//!
//! Values can take 80 times the memory of their text, and no parser limits that. So text is measured before it is parsed.

use std::collections::VecDeque;

use jiter::serde::{Error, JiterDeserializer};
use jiter::{Jiter, JiterError, JsonErrorType, JsonValue, Peek};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 64;
/// The memory for one document's values. The names of the most classes that a model may have need a third of it.
const BUDGET_BYTES: usize = 64 << 20;
/// What a value and an object take besides their text.
const VALUE_BYTES: usize = 2 * size_of::<Value>();
const OBJECT_BYTES: usize = 640;
const LOG_ENTRIES_KEPT: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

impl From<JiterError> for SyntaxError {
    fn from(error: JiterError) -> Self {
        Self(error.to_string())
    }
}

pub struct Document {
    pub value: Value,
    /// The first key at the top whose value was left out, because it did not fit in the budget.
    pub oversized_key: Option<String>,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        Self::parse_as_written(text, None).map(|it| Self { value: with_whole_numbers(it.value), ..it })
    }

    /// Whatever follows the first value is ignored.
    pub fn parse_beginning(text: &str) -> Result<Self, SyntaxError> {
        let first = next_text(&mut Jiter::new(text.as_bytes()).with_allow_inf_nan())?;
        Self::parse(&text[..first.len()])
    }

    /// `log_key` names a list at the top that grows without bound. Only its last entries are kept.
    pub fn parse_as_written(text: &str, log_key: Option<&str>) -> Result<Self, SyntaxError> {
        let mut reader = Jiter::new(text.as_bytes()).with_allow_inf_nan();
        if !matches!(reader.peek(), Ok(Peek::Object)) {
            return Ok(Self { value: parse_as_written(text)?, oversized_key: None });
        }
        check(text)?;
        let mut object = Map::new();
        let mut oversized_key = None;
        let mut budget = BUDGET_BYTES;
        let mut next_key = reader.known_object()?.map(String::from);
        while let Some(key) = next_key {
            let is_log = log_key == Some(&key) && reader.peek()? == Peek::Array;
            let entry = if is_log { &last_entries(&mut reader)? } else { next_text(&mut reader)? };
            match budget.checked_sub(2 * VALUE_BYTES + key.len() + memory_needed(entry)) {
                Some(left) => {
                    budget = left;
                    object.insert(key, to_value(entry)?);
                }
                None => oversized_key = oversized_key.or(Some(key)),
            }
            next_key = reader.next_key()?.map(String::from);
        }
        Ok(Self { value: object.into(), oversized_key })
    }
}

/// For a text whose every key is needed.
pub fn parse(text: &str) -> Result<Value, SyntaxError> {
    parse_as_written(text).map(with_whole_numbers)
}

pub fn with_whole_numbers(mut value: Value) -> Value {
    fn change(value: &mut Value) {
        let is_whole = |number: &f64| value.is_f64() && number.fract() == 0.0 && number.abs() < 2f64.powi(53);
        match (value.as_f64().filter(is_whole), value) {
            (Some(number), value) => *value = (number as i64).into(),
            (None, Value::Array(items)) => items.iter_mut().for_each(change),
            (None, Value::Object(entries)) => entries.values_mut().for_each(change),
            (None, _) => {}
        }
    }

    change(&mut value);
    value
}

pub fn parse_as_written(text: &str) -> Result<Value, SyntaxError> {
    check(text)?;
    if memory_needed(text.as_bytes()) > BUDGET_BYTES {
        return Err(SyntaxError(format!("its values take more than the limit of {} MiB", BUDGET_BYTES >> 20)));
    }
    to_value(text.as_bytes())
}

/// Checks the syntax and the nesting, and keeps nothing.
fn check(text: &str) -> Result<(), SyntaxError> {
    let mut reader = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan().with_recursion_limit(MAX_DEPTH);
    IgnoredAny::deserialize(&mut reader).and_then(|_| reader.finish()).map_err(|error| match error {
        Error::Syntax(error) if error.error_type == JsonErrorType::RecursionLimitExceeded => {
            SyntaxError(format!("it is nested deeper than the limit of {MAX_DEPTH} levels"))
        }
        error => SyntaxError(error.description(text.as_bytes())),
    })
}

/// An estimate, which errs upwards where strings hold punctuation.
fn memory_needed(text: &[u8]) -> usize {
    let bytes_for = |byte: &u8| match byte {
        b'{' => OBJECT_BYTES,
        b'[' | b',' | b':' => VALUE_BYTES,
        _ => 1,
    };
    text.iter().map(bytes_for).sum()
}

/// The text of the next value.
fn next_text<'a>(reader: &mut Jiter<'a>) -> Result<&'a [u8], JiterError> {
    let start = reader.current_index();
    reader.next_skip()?;
    Ok(reader.slice_to_current(start))
}

/// The text of the next list, without all but its last entries.
fn last_entries(reader: &mut Jiter) -> Result<Vec<u8>, JiterError> {
    let mut entries = VecDeque::new();
    let mut next = reader.next_array()?;
    while next.is_some() {
        if entries.len() == LOG_ENTRIES_KEPT {
            entries.pop_front();
        }
        entries.push_back(next_text(reader)?);
        next = reader.array_step()?;
    }
    Ok([b"[", &entries.make_contiguous().join(&b',')[..], b"]"].concat())
}

/// `jiter`'s own way to a [`Value`] would turn `NaN` into text, which may also be the name of a class.
fn to_value(text: &[u8]) -> Result<Value, SyntaxError> {
    fn convert(value: &JsonValue) -> Value {
        match value {
            JsonValue::Null => Value::Null,
            JsonValue::Bool(value) => (*value).into(),
            JsonValue::Int(number) => (*number).into(),
            JsonValue::BigInt(number) => number.to_string().parse().unwrap_or_default(),
            JsonValue::Float(number) => (*number).into(),
            JsonValue::Str(text) => text.as_ref().into(),
            JsonValue::Array(items) => items.iter().map(convert).collect(),
            JsonValue::Object(entries) => entries.iter().map(|(key, value)| (key.as_ref(), convert(value))).collect(),
        }
    }

    let allow_inf_nan = true;
    Ok(convert(&JsonValue::parse(text, allow_inf_nan).map_err(|error| SyntaxError(error.to_string()))?))
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::config::MAX_CLASSES;

    #[test]
    fn pythons_numbers_are_read_and_text_is_left_alone() {
        let text = r#"{"NaN bread": [NaN, Infinity, -Infinity, 32.0, 0.5, -3, 1e400], "b": "Infinity pool"}"#;
        let expected = json!({"NaN bread": [null, null, null, 32, 0.5, -3, null], "b": "Infinity pool"});
        assert_eq!(Document::parse(text).unwrap().value, expected);
        assert_eq!(parse_as_written("[4.0, 4]").unwrap().to_string(), "[4.0,4]");
    }

    #[test]
    fn an_oversized_entry_costs_only_itself_and_a_log_keeps_its_end() {
        let zeros = "0,".repeat(BUDGET_BYTES / VALUE_BYTES);
        let text = format!(r#"{{"before": 1, "weights": [{zeros}0], "log": [{zeros}7], "after": 2}}"#);
        let Document { value, oversized_key } = Document::parse_as_written(&text, Some("log")).unwrap();
        assert_eq!(oversized_key.as_deref(), Some("weights"));
        assert_eq!([&value["before"], &value["after"], &value["log"][LOG_ENTRIES_KEPT - 1]], [1, 2, 7]);
        assert!(Document::parse(&format!("[{zeros}0]")).is_err_and(|error| error.0.contains("limit of 64 MiB")));
    }

    #[test]
    fn integers_of_any_length_are_read() {
        let expected = json!([u64::MAX, i64::MIN, 1e30]);
        assert_eq!(parse(&format!("[{}, {}, 1{}]", u64::MAX, i64::MIN, "0".repeat(30))).unwrap(), expected);
    }

    #[test]
    fn the_names_of_the_most_classes_fit() {
        let names = (0..MAX_CLASSES).map(|label| (label.to_string(), format!("tench, Tinca tinca {label}")));
        let reversed = names.clone().map(|(label, name)| (name, label));
        let config = json!({"id2label": Value::from_iter(names), "label2id": Value::from_iter(reversed)});
        assert_eq!(Document::parse(&format!("{config:#}")).unwrap().value, config);
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        assert!(
            Document::parse("{\n  \"a\": 1,\n}").is_err_and(|error| error.0 == "trailing comma at line 3 column 1")
        );
    }

    #[test]
    fn deep_nesting_is_refused() {
        let nested = |depth| format!("{}0{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
        assert!(Document::parse(&nested(MAX_DEPTH)).is_ok() && Document::parse(&nested(MAX_DEPTH + 1)).is_err());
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

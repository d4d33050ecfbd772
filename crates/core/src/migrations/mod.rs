//! All that is known of what earlier releases stored. Files are brought to today's form here, as JSON, so that no
//! other type needs a default or a case for them. The files themselves are never rewritten.

mod release_1;

use std::path::PathBuf;

use dawnwatch_metrics::Estimates;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::cache_folder;
use crate::run::versioned::{JsonError, parse_versioned};

/// A score, or a file that has a score's fields among its own, as an export's `metrics.json` does.
pub fn parse_score<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, JsonError> {
    let mut score: Value = parse_versioned(bytes)?;
    add_missing(&mut score, [("tta", json!("none")), ("confusions", json!([])), ("slices", json!([]))]);
    add_metrics(&mut score);
    score.get_mut("slices").and_then(Value::as_array_mut).into_iter().flatten().for_each(add_metrics);
    if let (Value::Null, Value::String(data), Value::String(method)) =
        (&score["conditions"], &score["data"], &score["preprocessing"])
    {
        score["conditions"] = json!({"data": release_1::parse_data(data), "method": release_1::parse_method(method)});
    }
    // Release 1 has no `dtype`. It stored the flag even for an ONNX or TFLite file, which has no set of weights and ran
    // in fp32.
    if score["dtype"].is_null()
        && score["weight_set"].is_null()
        && let Some(dtype) = score.pointer_mut("/conditions/method/scored_by/dtype")
    {
        *dtype = json!("fp32");
    }
    Ok(serde_json::from_value(score)?)
}

/// Releases 1 and 2 have only counts and the loss, for a score and for each of its slices.
fn add_metrics(counted: &mut Value) {
    let [images, top1, top5] = ["images", "top1_correct", "top5_correct"].map(|key| counted[key].as_u64().unwrap_or(0));
    let metrics = Estimates::of_counts(images, [top1, top5], counted["loss"].as_f64());
    add_missing(counted, [("metrics", json!(metrics))]);
}

/// `run.json`.
pub(crate) fn parse_run_file<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, JsonError> {
    let mut run: Value = parse_versioned(bytes)?;
    if let Some(config) = run.get_mut("config") {
        add_missing(config, [("optimizer", json!("sgd"))]);
    }
    Ok(serde_json::from_value(run)?)
}

/// Where a model from Hugging Face's hub was kept before we shared Python's cache.
pub fn old_hub_copy(owner: &str, name: &str, revision: &str) -> Option<PathBuf> {
    Some(cache_folder().ok()?.join(format!("models/{owner}/{name}@{revision}")))
}

fn add_missing<const N: usize>(object: &mut Value, fields: [(&str, Value); N]) {
    let Some(object) = object.as_object_mut() else { return };
    for (key, value) in fields {
        object.entry(key).or_insert(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::FloatType;
    use crate::run::conditions::{Conditions, ScoredBy};

    fn dtype(fields: &Value) -> Option<FloatType> {
        match parse_score::<Conditions>(fields.to_string().as_bytes()).unwrap().method?.scored_by {
            ScoredBy::BuiltIn { dtype, .. } => Some(dtype),
            _ => None,
        }
    }

    #[test]
    fn only_a_checkpoint_with_a_set_of_weights_ran_in_its_stored_dtype() {
        let mut fields = json!({
            "format_version": 1, "run_id": "r", "data": "ab", "weight_set": "raw",
            "preprocessing": "32 pixels, centre crop of 1, bilinear resize, each image standardised, EXIF rotation \
                              applied, computed in bf16",
        });
        assert_eq!(dtype(&fields), Some(FloatType::Bf16));
        fields["weight_set"] = Value::Null;
        assert_eq!(dtype(&fields), Some(FloatType::Fp32));
        // Later scores say what they ran in.
        fields["dtype"] = "bf16".into();
        assert_eq!(dtype(&fields), Some(FloatType::Bf16));
    }

    #[test]
    fn a_run_that_names_no_optimizer_used_sgd() {
        let optimizer = |config: Value| {
            let run = json!({"format_version": 1, "config": config}).to_string();
            parse_run_file::<Value>(run.as_bytes()).unwrap()["config"]["optimizer"].take()
        };
        assert_eq!([optimizer(json!({})), optimizer(json!({"optimizer": "muon"}))], ["sgd", "muon"]);
    }
}

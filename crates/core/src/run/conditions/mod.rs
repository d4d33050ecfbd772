//! What scores must have in common to stand in one table.

mod method;

use serde::{Deserialize, Serialize};

pub use method::{DataId, HoursFrom, Method, ScoredBy, SizeRule};

use crate::config::{Preprocessing, Tta};

/// Which run was scored, on what, and how. Conditions are compared as values, never as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredFields", into = "StoredFields")]
pub struct Conditions {
    pub run_id: String,
    pub data: DataId,
    /// `None` only for a migrated score whose description had been edited.
    pub method: Option<Method>,
}

impl Conditions {
    pub fn tta(&self) -> Tta {
        match self.method {
            Some(Method { scored_by: ScoredBy::BuiltIn { tta, .. } | ScoredBy::Snapshot { tta, .. }, .. }) => tta,
            _ => Tta::None,
        }
    }

    /// `None` unless we prepared the images.
    pub fn preprocessing(&self) -> Option<Preprocessing> {
        match self.method {
            Some(Method { scored_by: ScoredBy::BuiltIn { preprocessing, .. }, .. }) => Some(preprocessing),
            _ => None,
        }
    }

    pub fn describe_method(&self) -> String {
        match &self.method {
            Some(method) => method.to_string(),
            None => "not known, because a score's `preprocessing` has been edited".to_owned(),
        }
    }
}

/// The fields of a score's file that hold its conditions.
#[derive(Serialize, Deserialize)]
struct StoredFields {
    run_id: String,
    /// This and `preprocessing` are for people.
    data: String,
    preprocessing: String,
    conditions: StoredConditions,
}

#[derive(Serialize, Deserialize)]
struct StoredConditions {
    data: DataId,
    method: Option<Method>,
}

impl From<Conditions> for StoredFields {
    fn from(conditions: Conditions) -> Self {
        Self {
            data: conditions.data.clone().without_checksum().to_string(),
            preprocessing: conditions.describe_method(),
            run_id: conditions.run_id,
            conditions: StoredConditions { data: conditions.data, method: conditions.method },
        }
    }
}

impl From<StoredFields> for Conditions {
    fn from(fields: StoredFields) -> Self {
        Self { run_id: fields.run_id, data: fields.conditions.data, method: fields.conditions.method }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of_release_1() -> Conditions {
        let fields = json!({
            "format_version": 1,
            "run_id": "START 1798249313.2830098",
            "data": "db686ca217c4d0f1",
            "preprocessing": "6 steps an epoch, 32 pixels, centre crop of 0.9, bicubic resize, mean [0.485, 0.456, \
                              0.406], std [0.229, 0.224, 0.225], EXIF rotation ignored, hours from START",
        });
        crate::migrations::parse_score(fields.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn rewording_the_descriptions_changes_no_conditions() {
        let conditions = of_release_1();
        assert!(conditions.method.is_some());
        let mut stored = serde_json::to_value(&conditions).unwrap();
        stored["data"] = "other words".into();
        stored["preprocessing"] = "other words".into();
        assert_eq!(serde_json::from_str::<Conditions>(&stored.to_string()).unwrap(), conditions);
    }

    /// Renaming a field or a variant would make every stored score unreadable.
    #[test]
    fn the_stored_form_stays_readable() {
        let stored = r#"{"run_id": "START 1798249313.2830098", "data": "", "preprocessing": "", "conditions": {
            "data": {"kind": "images", "fingerprint": "db686ca217c4d0f1", "small_copies": null},
            "method": {
                "image_size": {"kind": "fixed", "pixels": 32},
                "scored_by": {"kind": "built_in", "tta": "none", "dtype": "fp32", "preprocessing": {
                    "framing": {"kind": "centre", "crop_pct": 0.9}, "interpolation": "bicubic", "upright": false,
                    "normalization": {"kind": "fixed", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}},
                "steps_per_epoch": 6, "hours_from": "start_file", "ema_weights": false}}}"#;
        assert_eq!(serde_json::from_str::<Conditions>(stored).unwrap(), of_release_1());
    }
}

//! The classes that a checkpoint of any trainer lists under one of the usual keys.

use anyhow::{Result, ensure};
use dawnwatch_core::config::MAX_CLASSES;
use serde_json::Value;

/// Tables come before lists, since they state each label.
const LABEL_BY_NAME: [&str; 4] = ["class_to_idx", "class2idx", "label_to_idx", "label2id"];
const NAME_BY_LABEL: [&str; 4] = ["idx_to_class", "idx2class", "idx_to_label", "id2label"];
const NAMES: [&str; 3] = ["classes", "class_names", "label_names"];
/// Where they are looked for, as JSON pointers. The last two are OpenMMLab's.
const PLACES: [&str; 9] = [
    "",
    "/hyper_parameters",
    "/datamodule_hyper_parameters",
    "/model",
    "/config",
    "/cfg",
    "/args",
    "/meta",
    "/meta/dataset_meta",
];

/// Labels with their names, in any order.
type Classes = Vec<(usize, String)>;

/// In label order. Fails if several names share a label.
pub fn listed_in(record: &Value) -> Result<Option<Vec<String>>> {
    let mut places = PLACES.into_iter().filter_map(|place| record.pointer(place));
    let found = places.find_map(|place| {
        let under = |keys: &[&'static str], read: fn(&Value) -> Option<Classes>| {
            keys.iter().find_map(|key| Some((*key, read(&place[key]).filter(|classes| classes.len() > 1)?)))
        };
        let by_name = under(&LABEL_BY_NAME, labels_by_name);
        // Where two classes have one name, a table by name has lost one of them.
        let by_label = under(&NAME_BY_LABEL, names_by_label);
        let table = by_label.into_iter().chain(by_name).max_by_key(|(_, classes)| classes.len());
        table.or_else(|| under(&NAMES, names_by_label)).or_else(|| under(&NAMES, permutation))
    });
    found.map(|(key, classes)| in_label_order(key, classes)).transpose()
}

/// Hugging Face's examples write labels as text.
fn label(value: &Value) -> Option<usize> {
    let number = value.as_u64().or_else(|| value.as_str()?.parse().ok())?;
    usize::try_from(number).ok().filter(|&label| label < MAX_CLASSES)
}

fn labels_by_name(table: &Value) -> Option<Classes> {
    table.as_object()?.iter().map(|(name, value)| Some((label(value)?, name.clone()))).collect()
}

/// Under a key that does not say so, a table by name may hold something else, such as counts.
fn permutation(table: &Value) -> Option<Classes> {
    let mut classes = labels_by_name(table)?;
    classes.sort();
    classes.iter().enumerate().all(|(index, (label, _))| index == *label).then_some(classes)
}

/// From a list, or a table by label. `None` also if it only counts from zero, which names nothing.
fn names_by_label(names: &Value) -> Option<Classes> {
    let entries: Vec<(usize, &Value)> = match names {
        Value::Array(list) if list.len() <= MAX_CLASSES => list.iter().enumerate().collect(),
        table => {
            let entry = |(key, name): (&String, _)| Some((label(&key.as_str().into())?, name));
            table.as_object()?.iter().map(entry).collect::<Option<_>>()?
        }
    };
    let only_counts = entries.iter().all(|&(label, name)| *name == label);
    let name = |name: &Value| name.as_str().map(String::from).or_else(|| Some(name.as_i64()?.to_string()));
    entries
        .into_iter()
        .map(|(label, value)| Some((label, name(value)?)))
        .collect::<Option<_>>()
        .filter(|_| !only_counts)
}

/// A label that no class has is named as Hugging Face would.
fn in_label_order(key: &str, classes: Classes) -> Result<Vec<String>> {
    let mut names = vec![None; classes.iter().map(|(label, _)| label + 1).max().unwrap_or(0)];
    for (label, name) in classes {
        let earlier = names[label].replace(name);
        ensure!(earlier.is_none(), "`{key}` gives several classes the label {label}, so merge their folders");
    }
    Ok(names.into_iter().enumerate().map(|(label, name)| name.unwrap_or_else(|| format!("LABEL_{label}"))).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_list_of_classes_is_taken_for_one() {
        for (record, expected) in [
            (json!({"classes": ["b", "a"], "class_to_idx": {"a": 0, "b": 1}}), "a b"),
            (json!({"config": {"label2id": {"a": 0, "b": 2}, "id2label": {"0": "a", "1": "b", "2": "b"}}}), "a b b"),
            (json!({"class_to_idx": {"a": 2, "b": 0}}), "b LABEL_1 a"),
            (json!({"classes": {"a": 1, "b": 0}}), "b a"),
            (json!({"classes": [7, 3]}), "7 3"),
            (json!({"classes": {"a": 40, "b": 12}}), ""),
            (json!({"classes": [0, 1, 2], "class_names": "names.txt", "args": {"classes": 10}}), ""),
            (json!({"class_to_idx": {"a": 0, "b": u64::MAX}}), ""),
        ] {
            assert_eq!(listed_in(&record).unwrap().unwrap_or_default().join(" "), expected, "{record}");
        }
    }
}

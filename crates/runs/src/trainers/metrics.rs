//! Finding the trainer's validation accuracy and loss among the numbers that it records.

use dawnwatch_core::run::metrics_table::MAX_TRAINER_METRICS;
use serde_json::Value;

use super::interface::{ReportedAccuracy, TrainerMetrics};
use super::metric_names::{is_accuracy, is_bookkeeping, is_loss, may_hold_metrics};

/// As deep as `{"metrics": {"val": {"acc": 0.9}}}`.
const MAX_NESTING: usize = 3;
const MAX_NAME_BYTES: usize = 200;

/// Those of `numbers` that are worth a column. Of two with one name, the first counts.
pub fn metrics_among(numbers: impl IntoIterator<Item = (String, f64)>) -> TrainerMetrics {
    let mut metrics = TrainerMetrics::new();
    for (name, number) in numbers {
        let has_room = metrics.len() < MAX_TRAINER_METRICS && name.len() <= MAX_NAME_BYTES;
        if has_room && number.is_finite() && !is_bookkeeping(&name) {
            metrics.entry(name).or_insert(number);
        }
    }
    metrics
}

/// From the first accuracy and the first loss among `numbers`. An accuracy up to one is taken for a fraction.
pub fn accuracy_among<Name: AsRef<str>>(numbers: &[(Name, f64)]) -> Option<ReportedAccuracy> {
    let find = |is_wanted: fn(&str) -> bool| numbers.iter().find(|(name, _)| is_wanted(name.as_ref()));
    let (_, accuracy) = find(is_accuracy).filter(|(_, accuracy)| (0.0..=100.0).contains(accuracy))?;
    Some(ReportedAccuracy {
        top1: if *accuracy <= 1.0 { 100.0 * accuracy } else { *accuracy },
        loss: find(is_loss).map(|&(_, loss)| loss).filter(|loss| loss.is_finite()),
    })
}

/// The numbers in a JSON object and in the objects within it, the outer first. Their names are their keys, joined by `/`.
pub fn numbers_in(object: &Value) -> Vec<(String, f64)> {
    let mut numbers = Vec::new();
    let mut objects = vec![(String::new(), object)];
    for _ in 0..MAX_NESTING {
        for (prefix, object) in std::mem::take(&mut objects) {
            for (key, value) in object.as_object().into_iter().flatten() {
                match value.as_f64() {
                    Some(number) => numbers.push((format!("{prefix}{key}"), number)),
                    None if value.is_object() && may_hold_metrics(key) => {
                        objects.push((format!("{prefix}{key}/"), value))
                    }
                    None => {}
                }
            }
        }
    }
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_validation_top_1_is_taken() {
        for name in [
            "val_acc",
            "val/Acc@1",
            "eval_accuracy",
            "Accuracy/validation",
            "val_acc_epoch",
            "valid-top-1",
            "valAcc",
            "val_accuracy_top1",
        ] {
            assert_eq!(accuracy_among(&[(name, 0.25)]).map(|found| found.top1), Some(25.0), "{name}");
        }
        for name in ["acc", "train_acc", "val_acc5", "val_acc_step", "val/acc_best", "test_acc", "val_balanced_acc"] {
            assert_eq!(accuracy_among(&[(name, 0.25)]), None, "{name}");
        }
    }

    #[test]
    fn only_tables_of_metrics_are_looked_into() {
        let top1 = |record| accuracy_among(&numbers_in(&record)).map(|found| found.top1);
        let others = serde_json::json!({"best": {"val_acc": 9}, "args": {"val_acc": 8}, "train": {"acc": 7}});
        assert_eq!(top1(others), None);
        assert_eq!(top1(serde_json::json!({"metrics": {"val_acc": 9}, "val_acc": 5})), Some(5.0));
    }
}

//! Telling a validation accuracy or loss from other logged numbers, by its name.

use super::interface::ReportedAccuracy;

const SPLITS: [&str; 4] = ["val", "valid", "validation", "eval"];
/// Lightning adds this to the name of a metric that is also logged at each step.
const FILLER: &str = "epoch";
const ACCURACIES: [&str; 8] =
    ["acc", "accuracy", "top1", "acc1", "acctop1", "top1acc", "top1accuracy", "multiclassaccuracy"];

/// `acc1` for `val/Acc@1_epoch`. `None` unless the name has a word for the validation split.
fn measure(name: &str) -> Option<String> {
    let lower = name.to_lowercase();
    let (splits, others): (Vec<_>, Vec<_>) =
        lower.split(|c: char| !c.is_alphanumeric()).partition(|word| SPLITS.contains(word));
    (!splits.is_empty()).then(|| others.into_iter().filter(|word| *word != FILLER).collect())
}

fn is_accuracy(name: &str) -> bool {
    measure(name).is_some_and(|measure| ACCURACIES.contains(&measure.as_str()))
}

fn is_loss(name: &str) -> bool {
    measure(name).is_some_and(|measure| measure == "loss")
}

pub fn is_validation_metric(name: &str) -> bool {
    is_accuracy(name) || is_loss(name)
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

/// The numbers in a JSON object, under their keys.
pub fn numbers_in(object: &serde_json::Value) -> Vec<(&String, f64)> {
    object.as_object().into_iter().flatten().filter_map(|(key, value)| Some((key, value.as_f64()?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_validation_top_1_is_taken() {
        for name in ["val_acc", "val/Acc@1", "eval_accuracy", "Accuracy/validation", "val_acc_epoch", "valid-top-1"] {
            assert_eq!(accuracy_among(&[(name, 0.25)]).map(|found| found.top1), Some(25.0), "{name}");
        }
        for name in ["acc", "train_acc", "val_acc5", "val_acc_step", "val/acc_best", "test_acc", "val_balanced_acc"] {
            assert_eq!(accuracy_among(&[(name, 0.25)]), None, "{name}");
        }
    }
}

//! Telling a validation accuracy or loss from other logged numbers, by its name.

use dawnwatch_core::table::key;
use dawnwatch_metrics::Metric;

const SPLITS: [&str; 4] = ["val", "valid", "validation", "eval"];
/// Lightning adds the first to the name of a metric that is also logged at each step. The rest name tables of metrics.
const FILLERS: [&str; 7] = ["epoch", "metric", "metrics", "stats", "results", "scores", "logs"];
const ACCURACIES: [&str; 10] = [
    "accuracytop1",
    "accuracy1",
    "acc",
    "accuracy",
    "top1",
    "acc1",
    "acctop1",
    "top1acc",
    "top1accuracy",
    "multiclassaccuracy",
];

/// `acc1` for `val/Acc@1_epoch`. `None` unless the name has a word for the validation split.
fn measure(name: &str) -> Option<String> {
    // `valAcc` has two words.
    let spaced = name.replace("Acc", "_Acc").replace("Loss", "_Loss").replace("Top", "_Top");
    let lower = spaced.to_lowercase();
    let (splits, others): (Vec<_>, Vec<_>) =
        lower.split(|c: char| !c.is_alphanumeric()).partition(|word| SPLITS.contains(word));
    (!splits.is_empty()).then(|| others.into_iter().filter(|word| !FILLERS.contains(word)).collect())
}

pub fn is_accuracy(name: &str) -> bool {
    measure(name).is_some_and(|measure| ACCURACIES.contains(&measure.as_str()))
}

pub fn is_loss(name: &str) -> bool {
    measure(name).is_some_and(|measure| measure == "loss")
}

/// Which of our metrics a validation number is, if its name says so.
pub fn metric_called(name: &str) -> Option<Metric> {
    measure(name)?.trim_start_matches("multilabel").parse().ok()
}

pub fn is_of_validation(name: &str) -> bool {
    measure(name).is_some()
}

/// Whether a number says where the training is, or how fast it goes.
pub fn is_bookkeeping(name: &str) -> bool {
    const COUNTERS: [&str; 8] = ["", "epoch", "step", "globalstep", "iteration", "iter", "version", "totalflos"];
    let key = key(name);
    COUNTERS.contains(&key.as_str()) || ["runtime", "persecond", "preparationtime"].iter().any(|end| key.ends_with(end))
}

pub fn is_validation_metric(name: &str) -> bool {
    is_accuracy(name) || is_loss(name)
}

/// Judged by its key. Others may be large, as a table of classes is.
pub fn may_hold_metrics(key: &str) -> bool {
    let lower = key.to_lowercase();
    let is_known = |word| [&SPLITS[..], &FILLERS, &ACCURACIES, &["loss"]].iter().any(|words| words.contains(&word));
    lower.split(|c: char| !c.is_alphanumeric()).all(is_known)
}

/// Hugging Face's is only called `loss`, but so are many validations'.
pub fn is_training_loss(name: &str) -> bool {
    ["trainloss", "trainingloss", "losstrain", "trainlossepoch"].contains(&key(name).as_str())
}

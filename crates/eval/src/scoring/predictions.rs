//! What a network said of each image, and the counts that follow.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::score::{Confusion, PerClass, Tally};

const TOP: usize = 5;
const MAX_CONFUSIONS: usize = 12;

#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// Which validation image.
    pub index: usize,
    pub label: usize,
    /// Classes and logits, best first; empty if any logit is not finite.
    top: Vec<(usize, f32)>,
    pub loss: f64,
    /// The mean of the losses that it would have with each label, which label smoothing mixes in.
    pub uniform_loss: f64,
    /// By how much the label's logit leads the best of the others. It is negative if the image is missed.
    pub margin: f64,
    /// The probability of the first of `top`.
    pub confidence: f64,
}

impl Prediction {
    /// Equal logits rank by class, so a dead network scores chance.
    pub fn new(index: usize, label: usize, logits: &[f32]) -> Self {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Self {
                index,
                label,
                top: Vec::new(),
                loss: f64::NAN,
                uniform_loss: f64::NAN,
                margin: f64::NEG_INFINITY,
                confidence: 0.0,
            };
        }
        let mut top: Vec<(usize, f32)> = Vec::with_capacity(TOP + 1);
        for (class, &logit) in logits.iter().enumerate() {
            top.insert(top.partition_point(|&(_, above)| above >= logit), (class, logit));
            top.truncate(TOP);
        }
        let highest = top[0].1;
        let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let log_total = total.ln() + f64::from(highest);
        let rival = top.iter().find(|&&(class, _)| class != label).map_or(f32::NEG_INFINITY, |&(_, logit)| logit);
        Self {
            index,
            label,
            top,
            loss: log_total - f64::from(logits[label]),
            uniform_loss: log_total - logits.iter().copied().map(f64::from).sum::<f64>() / logits.len() as f64,
            margin: f64::from(logits[label] - rival),
            confidence: 1.0 / total,
        }
    }

    pub fn predicted(&self) -> Option<usize> {
        self.top.first().map(|&(class, _)| class)
    }

    /// The largest magnitude among the leading logits. Rounding errors grow with it.
    pub fn scale(&self) -> f64 {
        self.top.iter().map(|&(_, logit)| f64::from(logit.abs())).fold(0.0, f64::max)
    }

    /// 1 or 0 for whether the label is first, and the same for whether it is among the first five.
    pub fn hits(&self) -> [u64; 2] {
        let rank = self.top.iter().position(|&(class, _)| class == self.label);
        [rank == Some(0), rank.is_some()].map(u64::from)
    }
}

/// The most frequent mistakes.
fn confusions(predictions: &[Prediction]) -> Vec<Confusion> {
    let mut counts = BTreeMap::new();
    for prediction in predictions {
        if let Some(predicted) = prediction.predicted()
            && predicted != prediction.label
        {
            *counts.entry((prediction.label, predicted)).or_insert(0) += 1;
        }
    }
    let mut pairs: Vec<_> =
        counts.into_iter().map(|((label, predicted), images)| Confusion { label, predicted, images }).collect();
    pairs.sort_by_key(|pair| Reverse(pair.images));
    pairs.into_iter().take(MAX_CONFUSIONS).collect()
}

pub fn tally(predictions: &[Prediction], classes: usize) -> Tally {
    let mut per_class =
        PerClass { images: vec![0; classes], top1_correct: vec![0; classes], top5_correct: vec![0; classes] };
    for prediction in predictions {
        let label = prediction.label;
        let [top1, top5] = prediction.hits();
        per_class.images[label] += 1;
        per_class.top1_correct[label] += top1;
        per_class.top5_correct[label] += top5;
    }
    let loss = predictions.iter().map(|prediction| prediction.loss).sum::<f64>() / predictions.len() as f64;
    Tally {
        images: predictions.len() as u64,
        top1_correct: per_class.top1_correct.iter().sum(),
        top5_correct: per_class.top5_correct.iter().sum(),
        loss: Some(loss).filter(|loss| loss.is_finite()),
        per_class,
        confusions: confusions(predictions),
        ..Tally::default()
    }
}

/// The content of a predictions file.
pub fn table(predictions: &[Prediction], name_of: impl Fn(usize) -> String) -> Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().delimiter(b'\t').from_writer(Vec::new());
    writer.write_record(["image", "label", "top5", "top5_logits"])?;
    for Prediction { index, label, top, .. } in predictions {
        let mut name = name_of(*index);
        // A spreadsheet would run these as formulas; as a path, `./` changes nothing.
        if name.trim_start().starts_with(['=', '+', '-', '@']) {
            name.insert_str(0, "./");
        }
        let (classes, logits): (Vec<_>, Vec<_>) =
            top.iter().map(|(class, logit)| (class.to_string(), logit.to_string())).unzip();
        writer.write_record([name, label.to_string(), classes.join(","), logits.join(",")])?;
    }
    Ok(writer.into_inner()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn each_label(logits: [f32; 10]) -> Tally {
        tally(&(0..10).map(|label| Prediction::new(label, label, &logits)).collect::<Vec<_>>(), 10)
    }

    #[test]
    fn a_dead_network_scores_chance() {
        let tally = each_label([0.0; 10]);
        assert_eq!(tally.accuracies(), [10.0, 50.0]);
        assert!((tally.loss.unwrap() - 10f64.ln()).abs() < 1e-12);
        assert_eq!(tally.per_class.top5_correct, [1, 1, 1, 1, 1, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn non_finite_logits_miss() {
        for bad in [f32::NAN, f32::INFINITY] {
            let tally = each_label([bad, 9.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
            assert_eq!((tally.accuracies(), tally.loss), ([0.0, 0.0], None));
        }
    }

    #[test]
    fn names_stay_one_cell_of_text() {
        let table = table(&[Prediction::new(0, 1, &[0.5, 2.0])], |_| "=1+1/a\tb.png".into()).unwrap();
        assert_eq!(String::from_utf8(table).unwrap().lines().nth(1), Some("\"./=1+1/a\tb.png\"\t1\t1,0\t2,0.5"));
    }
}

//! What a network said of each image, and the counts that follow.

use anyhow::Result;

use crate::run::score::{PerClass, Tally};

const TOP: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    pub index: usize,
    pub label: usize,
    /// Classes and logits, best first; empty if any logit is not finite.
    top: Vec<(usize, f32)>,
    loss: f64,
}

impl Prediction {
    /// Equal logits rank by class, so a dead network scores chance.
    pub fn new(index: usize, label: usize, logits: &[f32]) -> Self {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Self { index, label, top: Vec::new(), loss: f64::NAN };
        }
        let mut top: Vec<(usize, f32)> = Vec::with_capacity(TOP + 1);
        for (class, &logit) in logits.iter().enumerate() {
            top.insert(top.partition_point(|&(_, above)| above >= logit), (class, logit));
            top.truncate(TOP);
        }
        let highest = top[0].1;
        let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        Self { index, label, top, loss: total.ln() + f64::from(highest) - f64::from(logits[label]) }
    }
}

pub fn tally(predictions: &[Prediction], classes: usize) -> Tally {
    let mut per_class =
        PerClass { images: vec![0; classes], top1_correct: vec![0; classes], top5_correct: vec![0; classes] };
    for &Prediction { label, ref top, .. } in predictions {
        let rank = top.iter().position(|&(class, _)| class == label);
        per_class.images[label] += 1;
        per_class.top1_correct[label] += u64::from(rank == Some(0));
        per_class.top5_correct[label] += u64::from(rank.is_some());
    }
    let loss = predictions.iter().map(|prediction| prediction.loss).sum::<f64>() / predictions.len() as f64;
    Tally {
        images: predictions.len() as u64,
        top1_correct: per_class.top1_correct.iter().sum(),
        top5_correct: per_class.top5_correct.iter().sum(),
        loss: Some(loss).filter(|loss| loss.is_finite()),
        per_class,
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

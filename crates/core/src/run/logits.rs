//! One checkpoint's logits, as an archive that NumPy opens. `docs/model-directory.md` lists its arrays, whose names are a
//! stored format.

use anyhow::{Context, Result, ensure};
use dawnwatch_metrics::{Answer, Answers, Label, Marking, Prediction, TOP};
use dawnwatch_storage::Storage;

use super::npz::{Reader, Writer};
use super::score::Score;
use crate::config::MAX_CLASSES;

const FORMAT_VERSION: u32 = 1;
/// 12 MB. With more, each image keeps only its highest logits and what its own metrics need.
const MOST_KEPT_WHOLE: usize = 3_000_000;
const MAX_BYTES: u64 = 1 << 30;
const MISFIT: &str = "its arrays do not fit each other";

#[derive(Clone)]
pub struct StoredLogits {
    pub answers: Answers,
    /// As in a predictions file, and one for each answer.
    pub images: Vec<String>,
}

/// As `numpy.packbits` has them.
fn packed(classes: &[u32], count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count.div_ceil(8)];
    classes.iter().for_each(|&class| bytes[class as usize / 8] |= 0x80 >> (class % 8));
    bytes
}

fn unpacked(bytes: &[u8], count: usize) -> impl Iterator<Item = usize> {
    (0..count).filter(move |class| bytes[class / 8] & (0x80 >> (class % 8)) != 0)
}

/// `weights` is the checkpoint's hash.
pub fn to_bytes(answers: &Answers, images: &[String], weights: &str) -> Result<Vec<u8>> {
    let Answers { classes, ref predictions, ref markings, .. } = *answers;
    let (mut file, count) = (Writer::new(), answers.len());
    let add_bits = |file: &mut Writer, name, of: fn(&Marking) -> &[u32]| {
        file.add(name, &[count, classes.div_ceil(8)], markings.iter().flat_map(|it| packed(of(it), classes)))
    };
    file.add("format_version", &[], [FORMAT_VERSION].into_iter())?;
    file.add("class_count", &[], [classes as u32].into_iter())?;
    file.add_texts("weights", &[weights.to_owned()])?;
    file.add_texts("images", images)?;
    file.add("indices", &[count], (0..count).map(|row| answers.index(row) as u32))?;
    if markings.is_empty() {
        file.add("labels", &[count], predictions.iter().map(|it| it.label as i32))?;
    } else {
        add_bits(&mut file, "label_bits", |it| &it.labels)?;
    }
    if let Some(logits) = answers.logits.as_ref().filter(|logits| logits.len() <= MOST_KEPT_WHOLE) {
        file.add("logits", &[count, classes], logits.iter().copied())?;
        return file.finish();
    }
    let top = || (0..count).flat_map(|row| (0..TOP).map(move |rank| answers.top(row).get(rank).copied()));
    file.add("top_classes", &[count, TOP], top().map(|it| it.map_or(-1, |(class, _)| class as i32)))?;
    file.add("top_logits", &[count, TOP], top().map(|it| it.map_or(f32::NAN, |(_, logit)| logit)))?;
    file.add("losses", &[count], (0..count).map(|row| answers.loss(row)))?;
    if markings.is_empty() {
        file.add("label_logits", &[count], predictions.iter().map(|it| it.label_logit))?;
    } else {
        add_bits(&mut file, "predicted_bits", |it| &it.predicted)?;
    }
    file.finish()
}

/// `len` of them, in rows of `width`.
fn array<T: npyz::Deserialize>(file: &mut Reader, name: &str, [len, width]: [usize; 2]) -> Result<Vec<T>> {
    Some(file.values(name)?).filter(|values| values.len() == len * width).context(MISFIT)
}

fn read_labels(file: &mut Reader, count: usize, classes: usize) -> Result<Vec<Label>> {
    if file.has("label_bits") {
        let bits = array(file, "label_bits", [count, classes.div_ceil(8)])?;
        return Ok(bits
            .chunks(classes.div_ceil(8))
            .map(|row| Label::Several(unpacked(row, classes).collect()))
            .collect());
    }
    let class = |number: i32| usize::try_from(number).ok().filter(|&class| class < classes).map(Label::One);
    array(file, "labels", [count, 1])?.into_iter().map(class).collect::<Option<_>>().context(MISFIT)
}

fn read_without_logits(file: &mut Reader, indices: &[u32], labels: &[Label], classes: usize) -> Result<Vec<Answer>> {
    let (count, width) = (labels.len(), classes.div_ceil(8));
    let top_classes: Vec<i32> = array(file, "top_classes", [count, TOP])?;
    let (top_logits, losses) =
        (array::<f32>(file, "top_logits", [count, TOP])?, array::<f64>(file, "losses", [count, 1])?);
    let (label_logits, bits) = match file.has("label_bits") {
        true => (Vec::new(), array(file, "predicted_bits", [count, width])?),
        false => (array::<f32>(file, "label_logits", [count, 1])?, Vec::new()),
    };
    let answer = |(row, label): (usize, &Label)| {
        let ranked = (row * TOP..(row + 1) * TOP).map(|at| (top_classes[at] as usize, top_logits[at]));
        let top: Vec<_> = ranked.filter(|&(class, _)| class < classes).collect();
        let (index, loss) = (indices[row] as usize, losses[row]);
        match *label {
            Label::One(label) => {
                let label_logit = label_logits[row];
                let least_loss = top.first().map_or(f64::NAN, |it| loss - (f64::from(it.1) - f64::from(label_logit)));
                Answer::One(Prediction { index, label, top, least_loss, label_logit, mean_logit: f64::NAN })
            }
            Label::Several(ref labels) => {
                let predicted = unpacked(&bits[row * width..], classes).map(|class| class as u32).collect();
                let labels = labels.iter().map(|&class| class as u32).collect();
                Answer::Several(Marking { index, labels, predicted, top, loss })
            }
        }
    };
    Ok(labels.iter().enumerate().map(answer).collect())
}

impl StoredLogits {
    /// `None` if they were not kept, or have been deleted.
    pub fn read(storage: &dyn Storage, score: &Score) -> Result<Option<Self>> {
        let Some(name) = score.logits() else { return Ok(None) };
        let Some(bytes) = storage.read(&name, MAX_BYTES)? else { return Ok(None) };
        let parsed = Self::parse(&bytes, score.weights.as_deref().unwrap_or_default(), score.tally.threshold);
        parsed.map(Some).with_context(|| format!("cannot use {}", storage.locate(&name)))
    }

    fn parse(bytes: &[u8], weights: &str, threshold: Option<f64>) -> Result<Self> {
        let file = &mut Reader::new(bytes)?;
        ensure!(file.values::<u32>("format_version")? == [FORMAT_VERSION], "it has a later format; upgrade dawnwatch");
        ensure!(file.texts("weights")? == [weights], "it is of other weights than its score");
        let (images, classes) = (file.texts("images")?, array::<u32>(file, "class_count", [1, 1])?[0] as usize);
        ensure!((1..=MAX_CLASSES).contains(&classes) && file.has("label_bits") == threshold.is_some(), MISFIT);
        let count = images.len();
        let (indices, labels) = (array::<u32>(file, "indices", [count, 1])?, read_labels(file, count, classes)?);
        if !file.has("logits") {
            let each = read_without_logits(file, &indices, &labels, classes)?;
            return Ok(Self { answers: Answers::new(classes, each, None), images });
        }
        let logits = array(file, "logits", [count, classes])?;
        let rows = indices.iter().zip(&labels).zip(logits.chunks(classes));
        let each =
            rows.map(|((&index, label), row)| Answer::new(index as usize, label, row, threshold.unwrap_or_default()));
        Ok(Self { answers: Answers::new(classes, each.collect(), Some(logits)), images })
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_metrics::{Estimates, Sample};
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn answers(is_multi_label: bool) -> Answers {
        let label = |row: usize| {
            if is_multi_label { Label::Several((row % 3..9).step_by(4).collect()) } else { Label::One(row % 9) }
        };
        let logits = (0..20 * 9).map(|at| ((at * at % 23) as f32 - 11.0) / 4.0).collect();
        Answers::of_logits(&Vec::from_iter((0..20).map(label)), 9, logits, 0.3)
    }

    fn file(answers: &Answers) -> Vec<u8> {
        to_bytes(answers, &Vec::from_iter((0..20).map(|row| format!("é/{row}.png"))), "w").unwrap()
    }

    #[test]
    fn without_all_the_logits_only_the_metrics_of_ranking_are_lost() {
        for (whole, threshold) in [(answers(false), None), (answers(true), Some(0.3))] {
            let read = StoredLogits::parse(&file(&whole), "w", threshold).unwrap();
            assert_eq!((&read.answers, &read.images[12][..]), (&whole, "é/12.png"));
            let part = StoredLogits::parse(&file(&Answers { logits: None, ..whole.clone() }), "w", threshold).unwrap();
            let kept = Estimates::of(&Sample::whole(&part.answers));
            for (metric, estimate) in Estimates::of(&Sample::whole(&whole)).iter() {
                let is_same = kept.value(metric).map(|value| (value - estimate.value).abs() < 1e-9);
                assert_eq!(is_same, (!["auroc", "map"].contains(&metric.name())).then_some(true), "{metric}");
            }
        }
        assert!(StoredLogits::parse(&file(&answers(false)), "other", None).is_err());
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_damaged_file_is_refused_or_the_same(bytes in damaged(file(&answers(false)))) {
            prop_assert!(StoredLogits::parse(&bytes, "w", None).ok().is_none_or(|read| read.answers == answers(false)));
        }
    }
}
